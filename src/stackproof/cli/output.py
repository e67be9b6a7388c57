"""How a command ends: the report, the closing table and the exit code."""

from datetime import date
from pathlib import Path
from typing import NoReturn

import typer

from stackproof import report
from stackproof.judge.verdicts import Judgement, judge
from stackproof.report import terminal
from stackproof.report.terminal import cause_lines as cause_lines
from stackproof.report.terminal import print_doctor as print_doctor
from stackproof.report.terminal import say_selection as say_selection
from stackproof.store import Json, Run
from stackproof.system.progress import Progress


def write(judgement: Judgement, reports: Path) -> Json:
    """Write the report, and return the summary in its JSON form."""
    return report.write(judgement, reports).model_dump(mode="json", by_alias=True)


def interim(run: Run, reports: Path, progress: Progress) -> None:
    """Report on a run that is still going."""
    judgement = judge(run)
    terminal.print_verdicts(progress.console, judgement, report.write(judgement, reports))


def finish(run: Run, reports: Path, as_json: bool, last_words: str = "", today: date | None = None) -> NoReturn:
    """Judge the run, write and print its report, and exit with its code."""
    judgement = judge(run, today)
    summary = report.write(judgement, reports)
    terminal.print_ending(judgement, summary, as_json, last_words)
    raise typer.Exit(int(summary.exit_code))
