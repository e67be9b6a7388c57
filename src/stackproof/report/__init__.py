"""Turns a judged run into its summary, and the summary into the files of a report."""

import contextlib
from pathlib import Path

from stackproof.errors import Halted
from stackproof.judge.verdicts import Judgement
from stackproof.report.summarise import summarise
from stackproof.report.summary import Summary
from stackproof.report.words import evidence
from stackproof.system.files import write_text


def files(judgement: Judgement, summary: Summary) -> dict[str, str]:
    """Return the text of each file of a report, by name."""
    from stackproof.report.render import html, junit, markdown, spreadsheets

    for_people = summary.with_short_names()
    csv = spreadsheets.measurements(summary)
    texts = {
        "summary.json": summary.to_json(),
        "report.md": markdown.render(for_people),
        "junit.xml": junit.render(summary),
        "measurements.csv": csv,
    }
    if summary.workloads:
        texts["workloads.csv"] = spreadsheets.workloads(summary)
    texts["index.html"] = html.render(for_people, judgement.run, evidence.shown(judgement), csv)
    return texts


def write(judgement: Judgement, reports: Path) -> Summary:
    """Write the run's report below `reports`. A run that this process has just ended also gets its summary.json."""
    run = judgement.run
    page = reports.absolute() / run.folder.name / "index.html"
    summary = summarise(judgement, page)
    texts = files(judgement, summary)
    if run.fresh and run.end:
        with contextlib.suppress(Halted):  # on a full disk, the report's own copy must do
            write_text(run.folder / "summary.json", texts["summary.json"])
    for name, text in texts.items():
        write_text(page.with_name(name), text)
    return summary
