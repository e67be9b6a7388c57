"""How a command that has written a report ends."""

from typing import NoReturn

import typer

from stackproof.app.reporting import Reported
from stackproof.report import terminal


def finish(reported: Reported, as_json: bool, advice: str = "") -> NoReturn:
    """Print the verdicts, and exit with the run's code."""
    terminal.print_ending(reported.judgement, reported.summary, as_json, reported.remark or advice)
    raise typer.Exit(int(reported.summary.exit_code))
