"""`stackproof compare`."""

from typing import Annotated

import typer

from stackproof.cli.options import AsJson
from stackproof.options.commands import ReportOptions


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN RUN...", help="The ids or folders of the runs. The first run is the baseline."),
    ],
    options: ReportOptions,
    as_json: AsJson = False,
) -> None:
    """Compare stored runs, such as those before and after a driver upgrade."""
    from stackproof.app import stored
    from stackproof.cli.ending import finish

    finish(stored.compare(runs, options), as_json)
