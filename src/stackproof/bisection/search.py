"""The search itself. It runs nothing: a probe says whether a stack is good, bad, or to be skipped."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from stackproof.bisection import lines
from stackproof.bisection.lines import Stop
from stackproof.stacks.spec import Stack

TITLES = {"nccl": "NCCL", "cuda": "CUDA", "python": "Python", "torch": "torch", "ngc": "The image"}
Answer = Literal["good", "bad", "skipped"]
Probe = Callable[[Stack], Answer]


@dataclass
class Found:
    component: str | None = None  # None: no single one does it
    cleared: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)  # they could not be changed alone
    last_good: Stop | None = None
    first_bad: Stop | None = None
    skipped: list[str] = field(default_factory=list)  # releases between the two that gave no answer
    contradictions: list[str] = field(default_factory=list)


def _isolate(good: Stack, bad: Stack, probe: Probe, found: Found) -> tuple[Stack, Stack]:
    """Two stacks that differ in the responsible component."""
    *others, last = lines.differing(good, bad)
    for component in others:
        forward = lines.borrowing(good, component, bad)
        answer = probe(forward) if forward else "skipped"
        if forward and answer == "bad":
            found.component = component
            return good, forward
        if answer == "skipped" and (backward := lines.borrowing(bad, component, good)):
            answer = probe(backward)
            if answer == "good":
                found.component = component
                return backward, bad
        (found.untested if answer == "skipped" else found.cleared).append(component)
    # A release of torch or of NGC brings its own other components, so it cannot be changed alone.
    alone = None if last in ("torch", "ngc") or not others else lines.borrowing(good, last, bad)
    if alone and probe(alone) != "bad":
        found.cleared.append(last)
        return good, bad
    found.component = last
    return good, alone or bad


def _middle(places: list[int], low: int, high: int) -> int:
    return min(places, key=lambda place: abs(2 * place - low - high))


def search(good: Stack, bad: Stack, probe: Probe) -> Found:
    found = Found()
    good, bad = _isolate(good, bad, probe, found)
    if not found.component:
        return found
    stops = lines.line(good, bad, found.component)
    low, high = 0, len(stops) - 1
    answers: dict[int, Answer] = {low: "good", high: "bad"}

    def unasked(first: int, last: int) -> list[int]:
        return [place for place in range(first + 1, last) if place not in answers]

    while places := unasked(low, high):
        place = _middle(places, low, high)
        answers[place] = probe(stops[place].stack)
        low, high = {"good": (place, high), "bad": (low, place), "skipped": (low, high)}[answers[place]]
    found.last_good, found.first_bad = stops[low], stops[high]
    found.skipped = [stop.release for stop in stops[low + 1 : high]]
    # Halving can never contradict itself, so one more release is tried in the widest gap on each side.
    gaps = sorted(itertools.pairwise(sorted(answers)), key=lambda gap: gap[0] - gap[1])
    sides = {"bad": [gap for gap in gaps if gap[1] <= low], "good": [gap for gap in gaps if gap[0] >= high]}
    for unexpected, (first, last) in ((answer, side[0]) for answer, side in sides.items() if side):
        if places := unasked(first, last):
            stop = stops[_middle(places, first, last)]
            if probe(stop.stack) == unexpected:
                found.contradictions.append(f"{stop.release} is {unexpected}")
    return found


def conclusion(found: Found) -> list[str]:
    if not (found.component and found.first_bad and found.last_good):
        return ["No component is responsible alone: it takes several of the differences together."]
    said = [
        f"{TITLES.get(found.component)} is responsible: "
        f"{found.first_bad.release} is bad, and {found.last_good.release} is good."
    ]
    if found.component == "env":
        said = [f"A variable is responsible: the stack turns bad with {found.first_bad.release}."]
    if found.skipped:
        said.append(f"Between them, {', '.join(found.skipped)} gave no answer, so the change may be there.")
    if found.contradictions:
        said.append(
            f"The results are not monotonic: {' and '.join(found.contradictions)}. This is one boundary of several."
        )
    if found.cleared:
        said.append(f"Changed alone, these made no difference: {', '.join(found.cleared)}.")
    if found.untested:
        said.append(f"These could not be changed alone, and may share the blame: {', '.join(found.untested)}.")
    return said
