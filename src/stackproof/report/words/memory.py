"""The words for what each stack takes and leaks."""

from stackproof.judge.enums import Change
from stackproof.judge.memory import Subject, Use
from stackproof.report.summary import Tone
from stackproof.system import units
from stackproof_suites.protocol import Per, Resource

_COUNTED = (Resource.DESCRIPTORS, Resource.THREADS)


def amount(subject: Subject, value: float) -> str:
    return f"{value:.3g}" if subject.resource in _COUNTED else units.show_bytes(round(value))


def title(subject: Subject) -> str:
    """Name a subject, as in "GPU memory for a communicator", or "heap leaked per all_reduce"."""
    if subject.per is Per.PEAK:
        return f"peak {subject.resource} of {subject.what}"
    link = "for" if subject.per is Per.ONCE else "leaked per"
    return f"{subject.resource} {link} {subject.what}"


def _against(use: Use) -> str:
    ours = amount(use.subject, use.amount)
    theirs = amount(use.subject, use.baseline_amount or 0)
    return f"{title(use.subject)} is {ours}, against {theirs} on the baseline"


def rise(use: Use) -> str:
    """Say how much more a stack takes. For a total, name the step that rose most."""
    compared = [step for step in use.steps if step.theirs]
    if not compared:
        return _against(use)
    largest = max(compared, key=lambda step: step.amount - (step.baseline_amount or 0))
    return f"{_against(use)}, most of all for {largest.subject.what}"


def sentence(use: Use) -> str:
    text = f"{use.check}: {rise(use)}."
    return text if use.change is Change.WORSE else f"Memory looks worse, but not in enough launches to be sure. {text}"


def cell(use: Use) -> str:
    """Give the amount, and how it compares with the baseline's if that decides anything."""
    text = amount(use.subject, use.amount)
    if use.gates and use.change in (Change.WORSE, Change.BETTER):
        return f"{text}, {use.change}"
    return f"{text}, looks worse" if use.looks_worse else text


def tone(use: Use) -> Tone:
    if use.gates and use.change is Change.WORSE:
        return "bad"
    return "doubt" if use.looks_worse else "plain"
