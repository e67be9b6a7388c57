"""`stackproof attach`."""

from typing import Annotated

import typer

from stackproof.cli.options import AsJson
from stackproof.options.commands import AttachOptions


def attach(
    *,
    pid: Annotated[
        int | None,
        typer.Argument(metavar="[PID]", help="The process id of the job's launcher, or of any of its ranks.", min=1),
    ] = None,
    options: AttachOptions,
    as_json: AsJson = False,
) -> None:
    """Say why a job that is already running hangs. The job is only read."""
    from stackproof.app import attach as app
    from stackproof.cli.ending import finish

    finish(app.run(pid, options), as_json)
