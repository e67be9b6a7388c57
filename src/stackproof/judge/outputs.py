"""Compares the files that a workload writes."""

import math
from collections.abc import Sequence

from stackproof.store import Trial, WorkloadEntry
from stackproof_suites.protocol import OutputFile

DEFAULT_TOLERANCE = 0.01
LEAST_SCALE = 1e-4  # nearer to 0 than this, a number is rounding


def _size(file: OutputFile) -> float:
    """Return the root mean square of a file's numbers, if they are of one kind."""
    known = [number for number in file.numbers.means if number is not None]
    return math.hypot(*known) / math.sqrt(len(known)) if file.alike and known else LEAST_SCALE


def difference(ours: OutputFile, theirs: OutputFile, entry: WorkloadEntry) -> str | None:
    """Say how a file differs from the baseline's by more than rounding. None of its content is quoted."""
    if ours.exact != theirs.exact or len(ours.numbers.means) != len(theirs.numbers.means):
        return "differs from the baseline's"
    tolerance = DEFAULT_TOLERANCE if entry.output_tolerance is None else entry.output_tolerance
    size = _size(theirs)
    worst = 0.0
    for number, expected in zip(ours.numbers.means, theirs.numbers.means, strict=True):
        if (number is None) != (expected is None):
            return "is not finite in the same places as the baseline's"
        if number is not None and expected is not None and number != expected:
            worst = max(worst, abs(number - expected) / (max(abs(expected), size) or abs(number)))
    if worst > tolerance:
        return f"has numbers {worst * 100:.3g}% from the baseline's, past the tolerance of {tolerance * 100:g}%"
    return None


def by_name(trial: Trial) -> dict[str, OutputFile]:
    return {file.name: file for file in trial.training.outputs}


def steady(trials: Sequence[Trial], entry: WorkloadEntry) -> dict[str, OutputFile]:
    """Return the files that all these launches wrote alike. Only those can be held against another stack."""
    if not trials:
        return {}
    first, *others = map(by_name, trials)
    return {
        name: file
        for name, file in first.items()
        if all(name in other and not difference(other[name], file, entry) for other in others)
    }
