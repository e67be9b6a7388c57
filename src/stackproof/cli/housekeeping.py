"""`stackproof init` and `stackproof clean`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from stackproof.cli import options
from stackproof.errors import UsageError


def init(file: Annotated[Path, typer.Argument(metavar="[FILE]")] = Path("stackproof.toml")) -> None:
    """Write a commented config file."""
    from stackproof.system import paths

    try:
        with open(file, "x", encoding="utf-8") as stream:
            stream.write((paths.IMAGES / "matrix.toml").read_text(encoding="utf-8"))
    except OSError as error:
        raise UsageError(f"{file} cannot be written: {error.strerror}. Name another file.") from None
    print(f"Wrote {file}. Edit it, then run: stackproof matrix --config {file}")


def clean(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """List and remove stackproof's own images, environments and containers. Never results."""
    from stackproof.app import clean
    from stackproof.system import units

    with clean.found(only_looking=dry_run) as found:
        listed = []
        for each in found:
            state = "would be removed" if dry_run else each.remove() or "removed"
            listed.append({"kind": each.kind, "name": each.name, "bytes": each.size, "state": state})
            if not as_json:
                print(f"{each.kind:<12}{units.show_gb(each.size):>9}  {each.name}: {state}", flush=True)
    if as_json:
        print(json.dumps({"schema": 1, "items": listed}, indent=1))
    elif not listed:
        print("There is nothing of stackproof's to remove.")
    elif any(item["kind"] == "environment" for item in listed):
        print("Environments share their files with uv's cache. `uv cache prune` or `uv cache clean` frees that.")
