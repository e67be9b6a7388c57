"""Markdown for a pull request, JUnit XML for CI, and CSV of the measurements. All are made from the summary."""

import re
from collections import defaultdict
from xml.etree import ElementTree

import pandas as pd

from stackproof.report import words
from stackproof.store import Json

COLUMNS = [
    "stack",
    "check",
    "collective",
    "bytes",
    "ranks",
    "nodes",
    "dtype",
    "mode",
    "time_us",
    "algbw_gb_s",
    "busbw_gb_s",
]
EXTRA_COLUMNS = ["launches", "fastest_us", "slowest_us", "p50_us", "p99_us"]
MOST_DETAILED = 10  # a pull request's comment holds 65,000 characters
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _text(text: str) -> str:
    """No markup, link, mention or line break survives."""
    escaped = re.sub(r"([\\`*_\[\]<>|#~&$!])", r"\\\1", " ".join(text.split()))
    return re.sub(r"@|:(?=//)|(?<=www)\.", lambda found: found[0] + "\u2060", escaped)


def _block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _explained(stack: Json) -> list[str]:
    lines = [f"### {_text(stack['name'])}", "\n".join(f"- {_text(reason[:400])}" for reason in stack["reasons"][:4])]
    cause, cure = stack["diagnosis"], stack["remedy"]
    if cause["confidence"]:
        lines.append(
            f"**Cause: {cause['id']}** ({cause['confidence']}). {_text(cause['explanation'] + ' ' + cause['remedy'])}"
        )
    if cure and cure["verified"]:
        lines.append(f"**Verified:** with {_text(cure['setting'])}, {_text(cure['text'])}.")
    return lines + [_block(stack["reproduce"] or "")] * bool(stack["reproduce"])


def markdown(summary: Json) -> str:
    parts = [f"## stackproof {_text(summary['run'])}"]
    parts += [f"> **{_text(text)}**" for text in filter(None, (summary["warning"], *summary["caveats"]))]
    table = ["| Stack | Verdict | Decision |", "|---|---|---|"]
    for stack in summary["stacks"]:
        name = _text(stack["name"]) + " (baseline)" * stack["baseline"]
        verdict = words.verdict_label(summary, stack["verdict"]) + ", accepted" * stack["accepted"]
        table.append(f"| {name} | **{verdict}** | {_text(stack['decision'])} |")
    parts.append("\n".join(table))
    parts.append(f"**{words.newest_safe(summary)}:** {_text(summary['newest_safe'] or 'none')}")
    parts += [
        f"**{title}:** {_text(' '.join(summary[key]))}"
        for key, title in (("tested", "Tested"), ("not_tested", "Not tested"))
    ]
    explained = [stack for stack in summary["stacks"] if stack["diagnosis"]]
    parts += [line for stack in explained[:MOST_DETAILED] for line in _explained(stack)]
    parts += [f"The report explains {len(explained) - MOST_DETAILED} more."] * (len(explained) > MOST_DETAILED)
    return "\n\n".join(parts) + "\n"


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {k: _NOT_XML.sub("", str(v)) for k, v in attributes.items()})
    element.text = _NOT_XML.sub("", text) or None
    return element


def _case(suite: ElementTree.Element, name: str, reasons: list[Json], told: Json, skipped: str | None) -> None:
    """A case fails only if it fails the gate. What is known but does not gate is skipped, and so never green."""
    case = _add(suite, "testcase", classname=suite.get("name"), name=name)
    gating = [reason for reason in reasons if reason["gates"]]
    cause = told["diagnosis"] or {}
    details = [
        *(reason["text"] for reason in reasons),
        cause.get("explanation"),
        cause.get("remedy"),
        told["reproduce"],
    ]
    if gating:
        tag = "error" if gating[0]["verdict"] == "incomplete" else "failure"
        _add(case, tag, "\n".join(filter(None, details)), message=gating[0]["text"], type=gating[0]["verdict"])
    elif reasons or skipped:
        _add(case, "skipped", message=skipped or " ".join(filter(None, (reasons[0]["text"], reasons[0]["accepted"]))))


def junit(summary: Json) -> str:
    root = ElementTree.Element("testsuites", name="stackproof")
    checks: dict[str, list[Json]] = defaultdict(list)
    for check in summary["checks"]:
        checks[check["stack"]].append(check)
    for stack in summary["stacks"]:
        suite = _add(root, "testsuite", name=stack["name"] + " (no GPU tested)" * (not summary["gpu_tested"]))
        properties = _add(suite, "properties")
        for key in ("run", "device", "backend", "gpu_tested"):
            _add(properties, "property", name=key, value=summary[key])
        _case(suite, "verdict", stack["findings"], stack, None)
        for check in checks[stack["name"]]:
            known = f"A known hazard: {check['failure_rate']}." if check["check"] in stack["known_hazards"] else None
            own = [reason for reason in stack["findings"] if reason["check"] == check["check"]]
            _case(suite, check["check"], own, check, check["reason"] or known)
    for element in (root, *root):
        counts = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        element.attrib.update({key: str(len(list(element.iter(tag)))) for key, tag in counts.items()})
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def csv(summary: Json) -> str:
    frame = pd.DataFrame(summary["measurements"], columns=[*COLUMNS, *EXTRA_COLUMNS], dtype=object)
    frame.insert(0, "backend", summary["backend"])
    frame.insert(0, "device", summary["device"])
    frame.insert(0, "run", summary["run"])
    # A spreadsheet would run a cell that starts like a formula.
    frame = frame.map(
        lambda cell: "'" + cell if isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell) else cell
    )
    return frame.to_csv(index=False, lineterminator="\n")
