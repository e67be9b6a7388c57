"""The search itself. It runs nothing: a probe says whether a stack is good, bad, or to be skipped."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from stackproof.bisection import lines
from stackproof.bisection.lines import Stop
from stackproof.stacks.spec import Stack

TITLES = {
    "nccl": "NCCL",
    "packages": "An added package",
    "cuda": "CUDA",
    "python": "Python",
    "torch": "torch",
    "ngc": "The image",
}
Answer = Literal["good", "bad", "skipped"]
Probe = Callable[[Stack], Answer]


@dataclass
class Found:
    """The result of a search."""

    component: str | None = None  # None: no single one does it
    cleared: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)  # components that could not be changed alone
    last_good: Stop | None = None
    first_bad: Stop | None = None
    skipped: list[str] = field(default_factory=list)  # releases between the two that gave no answer
    contradictions: list[str] = field(default_factory=list)


def _isolate(good: Stack, bad: Stack, probe: Probe, result: Found) -> tuple[Stack, Stack]:
    """Change one component at a time, and note the answers in `result`. Return the two ends for the search."""
    *others, last = lines.differing(good, bad)
    for component in others:
        forward = lines.borrowing(good, component, bad)
        answer = probe(forward) if forward else "skipped"
        if forward and answer == "bad":
            result.component = component
            return good, forward
        if answer == "skipped" and (backward := lines.borrowing(bad, component, good)):
            answer = probe(backward)
            if answer == "good":
                result.component = component
                return backward, bad
        if answer == "skipped":
            result.untested.append(component)
        else:
            result.cleared.append(component)
    # A release of torch or of NGC brings its own other components, so it cannot be changed alone.
    alone = None if last in ("torch", "ngc") or not others else lines.borrowing(good, last, bad)
    if alone and probe(alone) != "bad":
        result.cleared.append(last)
        return good, bad
    result.component = last
    return good, alone or bad


def _next_place(answers: dict[int, Answer], low: int, high: int) -> int | None:
    """Return the untried place between two others that is nearest to the middle."""
    untried = [place for place in range(low + 1, high) if place not in answers]
    return min(untried, key=lambda place: abs(2 * place - low - high), default=None)


def _contradictions(stops: list[Stop], answers: dict[int, Answer], low: int, high: int, probe: Probe) -> list[str]:
    """Try one more release in the widest gap on each side, since halving can never contradict itself."""
    gaps = list(itertools.pairwise(sorted(answers)))
    before = [gap for gap in gaps if gap[1] <= low]
    after = [gap for gap in gaps if gap[0] >= high]
    contradictions = []
    for unexpected, side in (("bad", before), ("good", after)):
        if not side:
            continue
        widest = max(side, key=lambda gap: gap[1] - gap[0])
        place = _next_place(answers, *widest)
        if place is not None and probe(stops[place].stack) == unexpected:
            contradictions.append(f"{stops[place].release} is {unexpected}")
    return contradictions


def search(good: Stack, bad: Stack, probe: Probe) -> Found:
    """Find the component that makes the difference, and then its first bad release."""
    result = Found()
    good, bad = _isolate(good, bad, probe, result)
    if not result.component:
        return result
    stops = lines.line(good, bad, result.component)
    low = 0
    high = len(stops) - 1
    answers: dict[int, Answer] = {low: "good", high: "bad"}
    while (place := _next_place(answers, low, high)) is not None:
        answers[place] = probe(stops[place].stack)
        if answers[place] == "good":
            low = place
        elif answers[place] == "bad":
            high = place
    result.last_good = stops[low]
    result.first_bad = stops[high]
    result.skipped = [stop.release for stop in stops[low + 1 : high]]
    result.contradictions = _contradictions(stops, answers, low, high, probe)
    return result


def conclusion(result: Found) -> list[str]:
    """Return the result in sentences."""
    if not (result.component and result.first_bad and result.last_good):
        return ["No component is responsible alone: it takes several of the differences together."]
    sentences = [
        f"{TITLES.get(result.component)} is responsible: "
        f"{result.first_bad.release} is bad, and {result.last_good.release} is good."
    ]
    if result.component == "env":
        sentences = [f"A variable is responsible: the stack turns bad with {result.first_bad.release}."]
    if result.skipped:
        sentences.append(f"Between them, {', '.join(result.skipped)} gave no answer, so the change may be there.")
    if result.contradictions:
        sentences.append(
            f"The results are not monotonic: {' and '.join(result.contradictions)}. This is one boundary of several."
        )
    if result.cleared:
        sentences.append(f"Changed alone, these made no difference: {', '.join(result.cleared)}.")
    if result.untested:
        sentences.append(f"These could not be changed alone, and may share the blame: {', '.join(result.untested)}.")
    return sentences
