"""`stackproof publish`."""

import json
from typing import Annotated

import typer

from stackproof.cli.options import AsJson
from stackproof.options.commands import PublishOptions


def publish(
    *,
    destination: Annotated[
        str, typer.Argument(metavar="DEST", help="A folder, or a git remote: a name, a URL, or either with #BRANCH.")
    ],
    runs: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Default: the latest.")] = None,
    options: PublishOptions,
    as_json: AsJson = False,
) -> None:
    """Add runs to a static site with an index and trends."""
    from stackproof.app import publish as app
    from stackproof.system.progress import Progress

    published = app.run(destination, runs or [], options)
    progress = Progress()
    if published.changed:
        progress.say(f"Published {', '.join(published.runs)} to {published.site}.")
    else:
        progress.say(f"Nothing changed: {published.site} has it already.")
    if as_json:
        site = progress.redactor.text(published.site)
        print(json.dumps({"schema": 1, "runs": published.runs, "changed": published.changed, "site": site}, indent=1))
