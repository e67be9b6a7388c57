"""When to add rounds. A real run and the simulation both go through `settle`."""

from collections.abc import Callable
from dataclasses import dataclass

from stackproof.judge.compare import Comparison

ADDED_ROUNDS = (4, 6, 8)  # before each of the later looks
CONFIRMING_ROUNDS = 12


@dataclass(frozen=True)
class Step:
    checks: frozenset[str]
    urgent: frozenset[str]  # those of them that look worse
    rounds: int
    look: int = 0
    confirming: bool = False

    @property
    def first(self) -> int:
        """How many rounds the steps before it may have added."""
        return sum(ADDED_ROUNDS if self.confirming else ADDED_ROUNDS[: max(self.look - 1, 0)])


def _checks(comparisons: list[Comparison]) -> frozenset[str]:
    return frozenset(each.series.check for each in comparisons)


def settle(compare: Callable[[], list[Comparison]], add_rounds: Callable[[Step], bool]) -> None:
    """`add_rounds` runs as much of a step as it can afford, and says whether that was anything."""
    for look, rounds in enumerate(ADDED_ROUNDS, start=1):
        unsettled = [each for each in compare() if each.primary and each.open]
        urgent = _checks([each for each in unsettled if each.looks_worse])
        if not unsettled or not add_rounds(Step(_checks(unsettled), urgent, rounds, look)):
            break
    if suspects := _checks([each for each in compare() if each.suspect]):
        add_rounds(Step(suspects, suspects, CONFIRMING_ROUNDS, confirming=True))
