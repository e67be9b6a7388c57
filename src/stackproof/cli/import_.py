"""`stackproof import`."""

from pathlib import Path
from typing import Annotated

import typer

from stackproof.cli.options import AsJson
from stackproof.options.commands import ImportOptions


def import_logs(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Text or JSON. The first is the baseline.")],
    options: ImportOptions,
    as_json: AsJson = False,
) -> None:
    """Store nccl-tests output as a run, with one stack per log."""
    from stackproof.app import stored
    from stackproof.cli.ending import finish

    finish(stored.import_logs(logs, options), as_json)
