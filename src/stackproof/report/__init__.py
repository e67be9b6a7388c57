"""Everything that is rendered from a judged run."""

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stackproof.judge.verdicts import Judgement
    from stackproof.store import Json


def files(judgement: "Judgement", summary: "Json") -> dict[str, str]:
    from stackproof.report import exports, html

    csv = exports.csv(summary)
    return {
        "summary.json": json.dumps(summary, indent=1, allow_nan=False) + "\n",
        "report.md": exports.markdown(summary),
        "junit.xml": exports.junit(summary),
        "measurements.csv": csv,
        "index.html": html.render(judgement, summary, csv),
    }
