"""`stackproof clean`."""

import json
from typing import Annotated

import typer

from stackproof.cli.options import AsJson
from stackproof.options.commands import CleanOptions


def clean(
    options: CleanOptions,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be removed, and stop.")] = False,
    as_json: AsJson = False,
) -> None:
    """List and remove stackproof's own images, environments, containers and Jobs. Results are never removed."""
    from stackproof.app import clean
    from stackproof.system import units

    with clean.leftovers(options, only_looking=dry_run) as leftovers:
        listed = []
        for leftover in leftovers:
            state = "would be removed" if dry_run else leftover.remove() or "removed"
            listed.append({"kind": leftover.kind, "name": leftover.name, "bytes": leftover.size, "state": state})
            if not as_json:
                print(f"{leftover.kind:<12}{units.show_gb(leftover.size):>9}  {leftover.name}: {state}", flush=True)
    if as_json:
        print(json.dumps({"schema": 1, "items": listed}, indent=1))
    elif not listed:
        print("There is nothing of stackproof's to remove.")
    elif any(item["kind"] == "environment" for item in listed):
        print("Environments share their files with uv's cache. `uv cache prune` or `uv cache clean` frees that.")
