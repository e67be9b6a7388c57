"""Markdown for a pull request, JUnit XML for CI, and CSV of the measurements. All are made from the summary."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from csv import writer as csv_writer
from xml.etree import ElementTree

from stackproof.judge.enums import VERDICTS, Verdict
from stackproof.report import table, workloads
from stackproof.report.summary import Check, Finding, Launch, Stack, Summary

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
MOST_REASONS = 4
LONGEST_REASON = 400
_COUNTED_TAGS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _text(text: str) -> str:
    """Escape for Markdown. No markup, link, mention or line break survives."""
    escaped = re.sub(r"([\\`*_\[\]<>|#~&$!])", r"\\\1", " ".join(text.split()))
    return re.sub(r"@|:(?=//)|(?<=www)\.", lambda found: found[0] + "\u2060", escaped)


def _block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _details(stack: Stack) -> Iterator[str]:
    yield f"### {_text(stack.name)}"
    yield _text(stack.decision)
    findings = stack.findings[:MOST_REASONS]
    yield "\n".join(f"- {_text(finding.text[:LONGEST_REASON])}" for finding in findings)
    cause = stack.diagnosis
    if cause and cause.confidence:
        advice = _text(f"{cause.explanation} {cause.remedy}")
        yield f"**Cause: {cause.id}** ({cause.confidence}). {advice}"
    if stack.remedy and stack.remedy.verified:
        yield f"**Verified:** with {_text(stack.remedy.setting)}, {_text(stack.remedy.text)}."
    if stack.reproduce:
        yield f"To reproduce it:\n\n{_block(stack.reproduce)}"
    elif settle := next((finding.settle for finding in findings if finding.settle), None):
        yield f"To settle it:\n\n{_block(settle)}"


def _table(summary: Summary) -> str:
    columns = table.columns(summary)
    rows = [["Stack", "Verdict", "Loaded", *(_text(column.title) for column in columns)], ["---"] * (3 + len(columns))]
    for place, stack in enumerate(summary.stacks):
        cells = [table.versions(summary, stack) or "-", *(str(column.cells[place]) for column in columns)]
        rows.append([_text(summary.title(stack)), f"**{summary.label(stack)}**", *map(_text, cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def markdown(summary: Summary) -> str:
    """A comment for a pull request."""
    parts = [f"## {_text(summary.answer)}"]
    if summary.warning and not summary.own_job:
        parts.append(f"> **{_text(summary.warning)}**")
    parts += [_text(summary.answer_detail), _table(summary), _text(table.legend(summary))]
    parts += [f"> {_text(text)}" for text in (summary.warning if summary.own_job else None, *summary.caveats) if text]
    parts.append("\n".join(f"- {_text(workloads.in_words(row))}" for row in summary.workloads))
    troubled = [stack for stack in summary.stacks if stack.findings]
    troubled.sort(key=lambda stack: (stack.accepted, VERDICTS.index(stack.verdict)))
    for stack in troubled[:MOST_DETAILED]:
        parts += _details(stack)
    if len(troubled) > MOST_DETAILED:
        parts.append(f"The report explains {len(troubled) - MOST_DETAILED} more.")
    parts.append(f"### Run {_text(summary.run)}")
    for stack in summary.stacks[:MOST_DETAILED]:
        parts += [f"**{_text(stack.name)}:** {_text(each.text)}" for each in stack.rollbacks if not each.readable]
    parts.append(f"**Tested:** {_text(' '.join(summary.tested))}")
    parts.append(f"**Not tested:** {_text(' '.join(summary.not_tested))}")
    return "\n\n".join(filter(None, parts)) + "\n"


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {k: _NOT_XML.sub("", str(v)) for k, v in attributes.items()})
    element.text = _NOT_XML.sub("", text) or None
    return element


def _add_case(
    suite: ElementTree.Element, name: str, findings: Sequence[Finding], subject: Stack | Check, skipped: str | None
) -> None:
    """A case fails only if it fails the gate. What is known but does not gate is skipped, and so never green."""
    case = _add(suite, "testcase", classname=suite.get("name"), name=name)
    if gating := next((finding for finding in findings if finding.gates), None):
        details: list[str | None] = [finding.text for finding in findings]
        if subject.diagnosis:
            details += [subject.diagnosis.explanation, subject.diagnosis.remedy]
        details.append(subject.reproduce)
        tag = "error" if gating.verdict is Verdict.INCOMPLETE else "failure"
        _add(case, tag, "\n".join(filter(None, details)), message=gating.text, type=gating.verdict)
    elif skipped:
        _add(case, "skipped", message=skipped)
    elif findings:
        _add(case, "skipped", message=" ".join(filter(None, (findings[0].text, findings[0].accepted))))


def _add_suite(root: ElementTree.Element, summary: Summary, stack: Stack, checks: Sequence[Check]) -> None:
    suite = _add(root, "testsuite", name=stack.name if summary.gpu_tested else f"{stack.name} (no GPU tested)")
    properties = _add(suite, "properties")
    for key in ("run", "device", "backend", "gpu_tested"):
        _add(properties, "property", name=key, value=getattr(summary, key))
    _add_case(suite, "verdict", stack.findings, stack, None)
    for check in checks:
        known = f"A known hazard: {check.failure_rate}." if check.check in stack.known_hazards else None
        if check.check in stack.shared_faults:
            known = stack.caveats[stack.shared_faults.index(check.check)]
        own = [finding for finding in stack.findings if finding.check == check.check]
        _add_case(suite, check.check, own, check, check.reason or known)


def junit(summary: Summary) -> str:
    """A suite for each stack, with a case for its verdict and one for each check."""
    root = ElementTree.Element("testsuites", name="stackproof")
    checks: dict[str, list[Check]] = defaultdict(list)
    for check in summary.checks:
        checks[check.stack].append(check)
    for stack in summary.stacks:
        _add_suite(root, summary, stack, checks[stack.name])
    for element in (root, *root):
        for attribute, tag in _COUNTED_TAGS.items():
            element.set(attribute, str(len(list(element.iter(tag)))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _not_a_formula(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    if isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell):
        return "'" + cell
    return cell


def _csv(summary: Summary, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv_writer(text, lineterminator="\n")
    writer.writerow(["run", "device", "backend", *columns])
    for row in rows:
        writer.writerow(map(_not_a_formula, [summary.run, summary.device, summary.backend, *map(row.get, columns)]))
    return text.getvalue()


def _workload_times(summary: Summary) -> Iterator[dict[str, object]]:
    for row in summary.workloads:
        unit_s = 1 / row.throughput if row.throughput else None
        times_s = {"step": row.step_s, "throughput": unit_s, "first step": row.first_step_s, "wall": row.wall_s}
        for mode, seconds in times_s.items():
            if seconds:
                time_us = round(seconds * 1e6, 3)
                yield {
                    "stack": row.stack,
                    "check": row.check,
                    "mode": mode,
                    "time_us": time_us,
                    "launches": row.launches,
                }


def csv(summary: Summary) -> str:
    """A row for each measurement, and for each time of a workload."""
    return _csv(summary, [*COLUMNS, *EXTRA_COLUMNS], [*map(dict, summary.measurements), *_workload_times(summary)])


def workloads_csv(summary: Summary) -> str:
    """A row for each launch of a workload."""
    rows = [
        {"stack": row.stack, "check": row.check, "launch": number, **dict(launch)}
        for row in summary.workloads
        for number, launch in enumerate(row.by_launch, 1)
    ]
    return _csv(summary, ["stack", "check", "launch", *Launch.model_fields], rows)
