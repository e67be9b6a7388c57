"""`stackproof publish`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from stackproof.cli import options
from stackproof.errors import UsageError


def publish(
    destination: Annotated[
        str, typer.Argument(metavar="DEST", help="A folder, or a git remote: a name, a URL, or either with #BRANCH.")
    ],
    runs: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Default: the latest.")] = None,
    branch: Annotated[str | None, typer.Option(metavar="NAME", help="Of the remote. Default: gh-pages.")] = None,
    folder: Annotated[Path, typer.Option(metavar="NAME", help="Put the site in this folder of DEST.")] = Path(),
    redact: Annotated[bool, typer.Option("--redact", help="Remove host names, users, addresses and paths.")] = False,
    results: options.Results = Path("results"),
    as_json: options.AsJson = False,
) -> None:
    """Add runs to a static site with an index and trends."""
    from stackproof import store
    from stackproof.publish import destinations, site
    from stackproof.system.progress import Progress

    if folder.is_absolute() or {"..", ".git"} & set(folder.parts):
        raise UsageError(f"--folder {folder} must lie inside the destination, like reports/gpu.")
    stored = [store.load(store.find(results, wanted)) for wanted in runs or [""]]
    remote = destinations.remote_of(destination, branch)
    pages = [site.page(run, redact) for run in stored]
    progress = Progress()
    if remote:
        changed, where = destinations.to_branch(*remote, folder, pages), f"the branch {remote[1]} of {remote[0]}"
    else:
        root = Path(destination).expanduser().absolute() / folder
        changed, where = destinations.to_folder(root, pages), str(root / "index.html")
    ids = [page.id for page in pages]
    progress.say(f"Published {', '.join(ids)} to {where}." if changed else f"Nothing changed: {where} has it already.")
    if as_json:
        print(
            json.dumps({"schema": 1, "runs": ids, "changed": changed, "site": progress.redactor.text(where)}, indent=1)
        )
