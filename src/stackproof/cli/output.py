"""How a command ends: the report, summary.json, the closing table and the exit code."""

import json
import shlex
from datetime import date
from pathlib import Path
from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from stackproof import report
from stackproof.judge import rates
from stackproof.judge.explanation import Explanation
from stackproof.judge.verdicts import FINDINGS, Judgement, judge
from stackproof.nccl_tests import published
from stackproof.report import summary as summary_json
from stackproof.report import words
from stackproof.runtimes.choose import RuntimeSelection
from stackproof.stacks.select import Selection
from stackproof.store import Json, Run
from stackproof.system.progress import Progress, plain

REASONS_SHOWN = 4


def say_selection(selection: Selection, choice: RuntimeSelection, progress: Progress) -> None:
    progress.say(choice.why)
    for name, reason in selection.left_out.items():
        progress.say(f"Left out: {name}. {reason}")
    for note in selection.notes:
        progress.say(note)


def print_doctor(console: Console, lines: list[Json]) -> None:
    for line in lines:
        style = {"failure": "red", "warning": "yellow", "ok": "green"}.get(line["status"], "dim")
        about = " ".join(filter(None, (line["check"], line["stack"] and f"({line['stack']})")))
        fix = f"\n{'':17}Fix: {line['fix']}" if line["fix"] and line["status"] != "could not check" else ""
        advice = f" {line['fix']}" if line["status"] == "could not check" else fix
        console.print(plain(f"{line['status']:<17}", style) + plain(f"{about}: {line['text']}{advice}"), soft_wrap=True)


def cause_lines(cause: Json) -> list[str]:
    if not cause["confidence"]:
        return [f"Cause: unknown. {cause['explanation']}"]
    lines = [f"Cause: {cause['id']} ({cause['confidence']}). {cause['explanation']}"]
    lines += [*(f"  > {line}" for line in cause["evidence"]), f"Remedy: {cause['remedy']}"]
    return lines + [f"To confirm it: {cause['experiment']}"] * (cause["confidence"] == "likely")


def _why_lines(why: Explanation) -> list[str]:
    lines = cause_lines(why.cause.as_json())
    lines += filter(None, (why.pointer.text if why.pointer else None, why.pairs_text))
    if cure := why.remedy:
        lines.append(f"{'Verified' if cure.verified else 'Not proven'}: with {cure.change.label}, {cure.text}.")
    elif why.experiments:
        lines.append(f"Tried without success: {', '.join(each.change.label for each in why.experiments)}.")
    if why.differences:
        lines.append(f"Differs from the baseline in {'; '.join(map(str, why.differences[:6]))}.")
    return lines + [f"Reproduce: {why.reproduce}"] * bool(why.reproduce)


def _reason_lines(findings: list[Json]) -> list[str]:
    lines = []
    for reason in findings[:REASONS_SHOWN]:
        lines.append(" ".join(filter(None, (reason["text"], reason["accepted"]))))
        if reason["settle"]:
            lines.append(f"To settle it: {reason['settle']}")
    if len(findings) > REASONS_SHOWN:
        lines.append(f"And {len(findings) - REASONS_SHOWN} more in the report.")
    return lines


def _starts_cell(starts: Json) -> str:
    return rates.describe(starts["failures"], starts["trials"]) if starts["trials"] else "-"


def _print_verdicts(console: Console, judgement: Judgement, summary: Json) -> None:
    console.print()
    lapsed = [note for note in summary["notes"] if note.startswith("An acceptance expired")]
    for text in filter(None, (summary["warning"], *summary["caveats"], *lapsed)):
        console.print(plain(text, "bold yellow"), soft_wrap=True)
    if not console.is_terminal:  # a name must stay on one line for grep
        console.width = 1000
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False)
    for title in ("Stack", "Verdict", "torch", "NCCL loaded", "Checks run", "Failed starts"):
        table.add_column(title, overflow="fold", no_wrap=title == "Verdict")
    for stack, entry in zip(judgement.stacks, summary["stacks"], strict=True):
        passed = "green" if summary["gpu_tested"] else ""
        style = "bold red" if stack.verdict in FINDINGS else passed if stack.verdict == "pass" else "yellow"
        versions = [plain(entry["observed"][key] or "-") for key in ("torch", "nccl_loaded")]
        ran = f"{len(stack.checks) - len(stack.skipped)} of {len(stack.checks)}"
        table.add_row(
            plain(stack.name + " (baseline)" * stack.baseline),
            plain(words.verdict_label(summary, stack.verdict) + ", accepted" * stack.accepted, style),
            *versions,
            ran,
            _starts_cell(entry["starts"]),
        )
    console.print(table)
    if not console.is_terminal:
        console.print()
    for stack, entry in zip(judgement.stacks, summary["stacks"], strict=True):
        lines = _reason_lines(entry["findings"])
        if stack.findings and len(lines) > 1 and not stack.broken_why:
            lines.append(f"More on {stack.findings[0].check}:")
        lines += _why_lines(stack.why) if stack.why else []
        if stack.known_hazards:
            known = (
                f"{check.check.removeprefix('hazard/')} ({rates.tally(check.trials)})" for check in stack.known_hazards
            )
            lines.append(f"Known hazards: {', '.join(known)}.")
        for line in [entry["decision"], *(f"  {line}" for line in lines)]:
            console.print(plain(line), soft_wrap=True)
    for row in summary["published"]:
        console.print(plain(published.in_words(row)), soft_wrap=True)


def write(judgement: Judgement, reports: Path) -> Json:
    """Write the report, and return the summary."""
    run = judgement.run
    page = reports.absolute() / run.folder.name / "index.html"
    summary = summary_json.summarise(judgement, page)
    page.parent.mkdir(parents=True, exist_ok=True)
    files = report.files(judgement, summary)
    if run.fresh and run.end:
        (run.folder / "summary.json").write_text(files["summary.json"], encoding="utf-8")
    for name, text in files.items():
        page.with_name(name).write_text(text, encoding="utf-8", errors="replace")
    return summary


def _show(console: Console, judgement: Judgement, reports: Path) -> Json:
    summary = write(judgement, reports)
    _print_verdicts(console, judgement, summary)
    console.print(plain(f"\nReport: {summary['report']}"), soft_wrap=True)
    return summary


def interim(run: Run, reports: Path, progress: Progress) -> None:
    _show(progress.console, judge(run), reports)


def finish(run: Run, reports: Path, as_json: bool, last_words: str = "", today: date | None = None) -> NoReturn:
    judgement, console = judge(run, today), Console(stderr=as_json, highlight=False)
    summary = _show(console, judgement, reports)
    if run.manifest.order and not run.manifest.compared and run.unfinished and judgement.exit_code != 0:
        last_words = f"To finish it: stackproof matrix --resume {shlex.quote(str(run.folder))}"
        if enough_s := summary["enough_budget_s"]:
            last_words += f" --budget {enough_s / 60:.0f}m"
    if last_words:
        console.print(plain(f"\n{last_words}"), soft_wrap=True)
    if as_json:
        print(json.dumps(summary, indent=1))
    raise typer.Exit(judgement.exit_code)
