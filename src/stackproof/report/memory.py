"""The words and the table for what each stack takes and leaks."""

from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.judge.enums import Change
from stackproof.judge.memory import Subject, Use
from stackproof.judge.verdicts import StackResult
from stackproof.system import units
from stackproof_suites.protocol import Per, Resource

_COUNTED = (Resource.DESCRIPTORS, Resource.THREADS)


def amount(subject: Subject, value: float) -> str:
    return f"{value:.3g}" if subject.resource in _COUNTED else units.show_bytes(round(value))


def title(subject: Subject) -> str:
    """Such as "GPU memory for a communicator", or "heap leaked per all_reduce"."""
    link = "for" if subject.per is Per.ONCE else "leaked per"
    return f"{subject.resource} {link} {subject.what}"


def _against(use: Use) -> str:
    ours = amount(use.subject, use.amount)
    theirs = amount(use.subject, use.baseline_amount or 0)
    return f"{title(use.subject)} is {ours}, against {theirs} on the baseline"


def rise(use: Use) -> str:
    """For a total, with the step that rose most."""
    compared = [step for step in use.steps if step.theirs]
    if not compared:
        return _against(use)
    largest = max(compared, key=lambda step: step.amount - (step.baseline_amount or 0))
    return f"{_against(use)}, most of all for {largest.subject.what}"


def sentence(use: Use) -> str:
    text = f"{use.check}: {rise(use)}."
    return text if use.change is Change.WORSE else f"Memory looks worse, but not in enough launches to be sure. {text}"


@dataclass(frozen=True)
class Row:
    subject: Subject
    cells: Sequence[Use | None]  # by stack


def table(stacks: Sequence[StackResult]) -> list[Row]:
    """Every footprint, and each leak that some stack has."""
    by_stack = [{use.subject: use for result in stack.checks.values() for use in result.memory} for stack in stacks]
    subjects = dict.fromkeys(subject for own in by_stack for subject, use in own.items() if use.notable)
    return [Row(subject, [own.get(subject) for own in by_stack]) for subject in subjects]
