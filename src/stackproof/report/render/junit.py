"""junit.xml: the summary as test results for CI."""

import re
from collections import defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree

from stackproof.judge.enums import Verdict
from stackproof.report.summary import Check, Finding, Stack, Summary

_COUNTED_TAGS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    cleaned = {name: _NOT_XML.sub("", str(value)) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, cleaned)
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
        findings = [finding for finding in stack.findings if finding.check == check.check]
        _add_case(suite, check.check, findings, check, check.reason or known)


def render(summary: Summary) -> str:
    """Make a suite for each stack, with a case for its verdict and one for each check."""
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
