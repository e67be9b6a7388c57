"""`stackproof compare`."""

from typing import Annotated

import typer

from stackproof.app.options import ReportOptions
from stackproof.cli.options import AsJson


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="Ids or folders. The first is the baseline.")],
    options: ReportOptions,
    as_json: AsJson = False,
) -> None:
    """Compare stored runs, such as those before and after a driver upgrade."""
    from stackproof.app import stored
    from stackproof.cli.ending import finish

    finish(stored.compare(runs, options), as_json)
