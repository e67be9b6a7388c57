"""`stackproof report`."""

from typing import Annotated

import typer

from stackproof.cli.options import AsJson
from stackproof.options.commands import ReportOptions


def report(
    *,
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="An id or a folder. Default: the latest.")] = None,
    options: ReportOptions,
    as_json: AsJson = False,
) -> None:
    """Judge and render a stored run again."""
    from stackproof.app import stored
    from stackproof.cli.ending import finish

    finish(stored.report(run, options), as_json)
