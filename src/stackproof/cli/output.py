"""How a command ends: the report, summary.json, the closing table and the exit code."""

import json
from pathlib import Path
from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from stackproof.judge import summary as summary_json
from stackproof.judge.verdicts import FINDINGS, Judgement, judge
from stackproof.progress import Progress, plain
from stackproof.runtimes.choose import Choice
from stackproof.stacks.select import Selection
from stackproof.store import Json, Run

REASONS_SHOWN = 4


def say_selection(selection: Selection, choice: Choice, progress: Progress) -> None:
    progress.say(choice.why)
    for name, reason in selection.left_out.items():
        progress.say(f"Left out: {name}. {reason}")
    for note in selection.notes:
        progress.say(note)


def _print_verdicts(console: Console, judgement: Judgement, summary: Json) -> None:
    from stackproof.report.html import verdict_label

    console.print()
    if summary["warning"]:
        console.print(plain(summary["warning"], "bold yellow"), soft_wrap=True)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Stack", "Verdict", "torch", "NCCL loaded", "Checks run"):
        table.add_column(title, overflow="fold", no_wrap=title == "Verdict")
    for stack, entry in zip(judgement.stacks, summary["stacks"], strict=True):
        passed = "green" if summary["gpu_tested"] else ""
        style = "bold red" if stack.verdict in FINDINGS else passed if stack.verdict == "pass" else "yellow"
        versions = [plain(entry["observed"][key] or "-") for key in ("torch", "nccl_loaded")]
        ran = f"{len(stack.checks) - len(stack.skipped)} of {len(stack.checks)}"
        table.add_row(
            plain(stack.name + " (baseline)" * stack.baseline),
            plain(verdict_label(judgement, stack), style),
            *versions,
            ran,
        )
    console.print(table)
    for stack in judgement.stacks:
        lines = [reason.text for reason in stack.reasons[:REASONS_SHOWN]]
        if len(stack.reasons) > REASONS_SHOWN:
            lines.append(f"And {len(stack.reasons) - REASONS_SHOWN} more in the report.")
        if stack.known_hazards:
            known = (f"{check.check.removeprefix('hazard/')} ({check.worst})" for check in stack.known_hazards)
            lines.append(f"Known hazards: {', '.join(known)}.")
        for line in [stack.name, *(f"  {line}" for line in lines)] if lines else []:
            console.print(plain(line), soft_wrap=True)
    for row in summary["published"]:
        text = f"{row['stack']}: {row['busbw_gb_s']:.1f} GB/s bus bandwidth; published for {row['system']}: "
        console.print(plain(f"{text}{row['published_busbw_gb_s']} GB/s ({row['source']})"), soft_wrap=True)


def finish(run: Run, reports: Path, as_json: bool, last_words: str = "") -> NoReturn:
    from stackproof.report import html  # matplotlib is slow to import, and bad input should fail fast

    judgement = judge(run)
    page = reports.absolute() / run.folder.name / "index.html"
    summary = summary_json.summarise(judgement, page)
    document = json.dumps(summary, indent=1, allow_nan=False) + "\n"
    page.parent.mkdir(parents=True, exist_ok=True)
    page.with_name("summary.json").write_text(document, encoding="utf-8")
    if run.fresh:
        (run.folder / "summary.json").write_text(document, encoding="utf-8")
    page.write_text(html.render(judgement, summary), encoding="utf-8", errors="replace")
    console = Console(stderr=as_json, highlight=False)
    _print_verdicts(console, judgement, summary)
    console.print(plain(f"\nReport: {page}" + (f"\n\n{last_words}" if last_words else "")), soft_wrap=True)
    if as_json:
        print(document, end="")
    raise typer.Exit(judgement.exit_code)
