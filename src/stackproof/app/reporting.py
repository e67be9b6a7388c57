"""The last step of every command that ends in a report, and the provisional report of a run that is going."""

import contextlib
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from stackproof import report
from stackproof.errors import Halted
from stackproof.judge.verdicts import Judgement, judge
from stackproof.report.render import terminal
from stackproof.report.summary import Summary
from stackproof.store import Run
from stackproof.system import invocation
from stackproof.system.progress import Progress


@dataclass(frozen=True)
class Reported:
    judgement: Judgement
    summary: Summary
    remark: str = ""  # for the end of the output


def judge_and_report(run: Run, reports: Path, today: date | None = None) -> Reported:
    try:
        judgement = judge(run, today)
        return Reported(judgement, report.write(judgement, reports))
    except (KeyboardInterrupt, Halted) as stop:
        why = str(stop) or "it was interrupted before its report was written"
        again = invocation.as_called("report", str(run.folder), "--reports", str(reports))
        raise Halted(f"{why}. The run is stored. To write its report: {again}") from None


class Provisional:
    """Writes the report of a run that is still going, and the first time prints its table too."""

    def __init__(self, reports: Path, progress: Progress) -> None:
        self._reports = reports
        self._progress = progress
        self._has_printed = False

    def show(self, run: Run) -> None:
        # The run must not end for want of a page that it will write again. The last attempt says what went wrong.
        with contextlib.suppress(Halted, OSError):
            summary = report.write(judge(run), self._reports)
            if not self._has_printed:
                self._has_printed = True
                terminal.print_provisional(self._progress.console, summary)
