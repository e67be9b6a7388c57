"""Which rounds would settle a timing. A real run and the simulations both ask here."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from stackproof.judge import compare, stats
from stackproof.judge.compare import Comparison
from stackproof.judge.enums import Change

ADDED_ROUNDS = (4, 6, 8)  # before each of the later looks
MOST_CONFIRMATIONS = 2  # of one comparison
BaselineOf = Callable[[str], str]


@dataclass(frozen=True)
class Step:
    """Rounds to add, of these checks on these stacks."""

    checks: frozenset[str]
    stacks: frozenset[str]
    rounds: int
    look: int = 0  # of a confirmation: its number in the run
    confirming: bool = False


def _step(chosen: Sequence[Comparison], baseline_of: BaselineOf, rounds: int, look: int, confirming: bool) -> Step:
    stacks = {name for each in chosen for name in (each.stack, baseline_of(each.stack))}
    return Step(frozenset(each.series.check for each in chosen), frozenset(stacks), rounds, look, confirming)


def confirmation(comparisons: Sequence[Comparison], checks: Collection[str], baseline_of: BaselineOf) -> Step | None:
    """Fresh rounds for what looks worse in these checks: enough to be significant, and at least as many as so far."""
    suspects = [each for each in compare.suspects(comparisons) if each.series.check in checks]
    if all(each.confirmations >= MOST_CONFIRMATIONS for each in suspects):
        return None
    batch = 1 + max((number for each in comparisons for number in each.batches), default=0)
    enough = stats.least_launches(compare.confirmation_alpha(batch) / len(suspects))
    fresh = [len(each.fresh[1]) for each in suspects]
    return _step(suspects, baseline_of, max(enough - min(fresh), max(fresh)), batch, True)


def looks_worse(comparisons: Sequence[Comparison], step: Step) -> bool:
    """Whether a confirmation that is under way may still end in a finding."""
    own = [each for each in comparisons if each.series.check in step.checks and each.stack in step.stacks]
    return any(each.looks_worse or each.change is Change.WORSE for each in own)


def next_look(
    comparisons: Sequence[Comparison], checks: Collection[str], look: int, baseline_of: BaselineOf
) -> Step | None:
    """More rounds for the comparisons of these checks that are neither worse nor shown to be as fast."""
    found = compare.found_worse(comparisons)
    own = [each for each in comparisons if each.series.check in checks and (each.stack, each.series.check) not in found]
    # With many stacks some are open without being primary. What looks worse is left to a confirmation.
    unsettled = [each for each in own if each.open and (each.primary or not (each.suspect or each.looks_worse))]
    if not unsettled or look > len(ADDED_ROUNDS):
        return None
    return _step(unsettled, baseline_of, ADDED_ROUNDS[look - 1], look, False)
