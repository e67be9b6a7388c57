"""Which rounds would settle a timing. A real run and the simulations both ask here."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from stackproof.judge import compare, stats
from stackproof.judge.compare import Comparison
from stackproof.judge.enums import Change

EXTENSION_ROUNDS = (4, 6, 8)  # of the first extension, the second and the third
MOST_CONFIRMATIONS = 2  # of one comparison
BaselineOf = Callable[[str], str]


@dataclass(frozen=True)
class Step:
    """Rounds to add, of these checks on these stacks, as either an extension or a confirmation."""

    checks: frozenset[str]
    stacks: frozenset[str]
    rounds: int
    extension: int = 0  # the step's number among the extensions of these checks
    confirmation: int | None = None  # the step's number among the confirmations of the run


def _checks(comparisons: Sequence[Comparison]) -> frozenset[str]:
    return frozenset(comparison.series.check for comparison in comparisons)


def _stacks_and_baselines(comparisons: Sequence[Comparison], baseline_of: BaselineOf) -> frozenset[str]:
    candidates = frozenset(comparison.stack for comparison in comparisons)
    return candidates | {baseline_of(stack) for stack in candidates}


def confirmation(comparisons: Sequence[Comparison], checks: Collection[str], baseline_of: BaselineOf) -> Step | None:
    """Return fresh rounds for what looks worse in these checks: enough to be significant, and no fewer than so far."""
    suspects = [suspect for suspect in compare.suspects(comparisons) if suspect.series.check in checks]
    if all(len(suspect.retests) >= MOST_CONFIRMATIONS for suspect in suspects):
        return None
    number = 1 + max(compare.confirmation_numbers(comparisons), default=0)
    enough = stats.least_launches(compare.confirmation_alpha(number) / len(suspects))
    fresh_counts = [len(suspect.fresh[1]) for suspect in suspects]
    rounds = max(enough - min(fresh_counts), max(fresh_counts))
    return Step(_checks(suspects), _stacks_and_baselines(suspects, baseline_of), rounds, confirmation=number)


def may_end_in_a_finding(comparisons: Sequence[Comparison], step: Step) -> bool:
    """Tell whether a confirmation that is under way may still show a slowdown."""
    return any(
        comparison.looks_worse or comparison.change is Change.WORSE
        for comparison in comparisons
        if comparison.series.check in step.checks and comparison.stack in step.stacks
    )


def _needs_an_extension(comparison: Comparison) -> bool:
    # With many stacks some are open without being primary. If such a one looks worse, a confirmation settles it.
    left_to_a_confirmation = not comparison.primary and (comparison.suspect or comparison.looks_worse)
    return comparison.open and not left_to_a_confirmation


def extension(
    comparisons: Sequence[Comparison], checks: Collection[str], number: int, baseline_of: BaselineOf
) -> Step | None:
    """Return more rounds for the comparisons of these checks that are neither worse nor shown to be as fast."""
    decided = compare.shown_worse(comparisons)
    unsettled = [
        comparison
        for comparison in comparisons
        if comparison.series.check in checks
        and comparison.stack_and_check not in decided
        and _needs_an_extension(comparison)
    ]
    if not unsettled or number > len(EXTENSION_ROUNDS):
        return None
    rounds = EXTENSION_ROUNDS[number - 1]
    return Step(_checks(unsettled), _stacks_and_baselines(unsettled, baseline_of), rounds, extension=number)
