"""Everything that is worded and rendered from a judged run."""

import contextlib
from pathlib import Path

from stackproof.errors import Halted
from stackproof.judge.verdicts import Judgement
from stackproof.report.summarise import summarise
from stackproof.report.summary import Summary
from stackproof.system.files import write_text


def files(judgement: Judgement, summary: Summary) -> dict[str, str]:
    """The text of each file of a report, by name."""
    from stackproof.report import exports, html
    from stackproof.report.merge import with_short_names

    csv = exports.csv(summary)
    return {
        "summary.json": summary.to_json(),
        "report.md": with_short_names(exports.markdown(summary), judgement.run.manifest),
        "junit.xml": exports.junit(summary),
        "measurements.csv": csv,
        **({"workloads.csv": exports.workloads_csv(summary)} if summary.workloads else {}),
        "index.html": with_short_names(html.render(judgement, summary, csv), judgement.run.manifest),
    }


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
