"""How a command that has written a report ends."""

from typing import NoReturn

import typer
from rich.console import Console

from stackproof.app.reporting import Reported
from stackproof.judge.enums import ExitCode
from stackproof.report.render import terminal
from stackproof.report.summary import Summary
from stackproof.store import Run
from stackproof.system import invocation
from stackproof.system.progress import plain


def _resume_advice(run: Run, summary: Summary) -> str | None:
    """Return the command that would finish the run, if resuming it can change its exit code."""
    if not (run.manifest.resumable and run.unfinished) or summary.exit_code is ExitCode.OK:
        return None
    budget = ["--budget", f"{summary.enough_budget_s / 60:.0f}m"] if summary.enough_budget_s else []
    return f"To finish it: {invocation.as_called('matrix', '--resume', str(run.folder), *budget)}"


def finish(reported: Reported, as_json: bool, advice: str = "") -> NoReturn:
    """Print the verdicts, and exit with the run's code. With `as_json`, stdout has the summary and nothing else."""
    summary = reported.summary
    console = Console(stderr=as_json, highlight=False)
    terminal.print_verdicts(console, summary)
    if last_line := _resume_advice(reported.judgement.run, summary) or reported.remark or advice:
        console.print(plain(f"\n{last_line}"), soft_wrap=True)
    if as_json:
        print(summary.to_json(), end="")
    raise typer.Exit(int(summary.exit_code))
