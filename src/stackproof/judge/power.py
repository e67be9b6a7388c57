"""How many rounds a new run needs to settle a doubt about times, going by the spread that this run measured."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.judge import stats
from stackproof.judge.compare import Comparison, Role
from stackproof.store import Trial

POWER = 0.9  # the chance that is aimed at, since the spread is itself only an estimate
LEAST_ROUNDS = 12  # enough for any one comparison to be significant
MOST_ROUNDS = 200
MOST_S = 2 * 3600.0  # for the rounds of one check on two stacks
_NORMAL = statistics.NormalDist()
_Z_OF_INTERVAL = _NORMAL.inv_cdf((1 + stats.CONFIDENCE) / 2)
_Z_OF_FINDING = 3.2  # about the level at which a slowdown is significant
FEW_LAUNCHES_FACTOR = 1.5  # two or three launches tend to understate their spread


@dataclass(frozen=True)
class Outlook:
    """What more rounds of one check can do."""

    rounds: int  # that should settle it, or else the most that are sane
    detectable: float | None = None  # if those cannot: the smallest change that they would show, as a share


def _error_of_one_round(comparison: Comparison) -> float | None:
    """Return the standard error of the log ratio, scaled to one round. None if the launches show no spread yet."""
    before, after = comparison.every_launch
    if min(len(before), len(after)) < 2:
        return None
    shift = stats.shift(before, after)
    if math.isinf(shift.high):
        return FEW_LAUNCHES_FACTOR * math.hypot(stats.spread(before), stats.spread(after))
    rounds = statistics.harmonic_mean([len(before), len(after)])
    return (shift.high - shift.low) / 2 / _Z_OF_INTERVAL * math.sqrt(rounds)


@dataclass(frozen=True)
class _Measured:
    """What is known of one comparison that a new run must settle."""

    error: float  # of one round
    limit: float
    slowdown: float  # the part of its estimate that exceeds the estimate's own error

    def chance(self, rounds: int) -> float:
        """Return the chance that so many rounds rule the slowdown out, or else show it."""
        error = max(self.error / math.sqrt(rounds), 1e-9)
        if self.slowdown > 1.5 * self.limit:
            return _NORMAL.cdf(min((self.slowdown - self.limit) / error, self.slowdown / error - _Z_OF_FINDING))
        # No number of rounds settles a change that is just at the limit, so half of it is the most that is planned for.
        margin = max(self.limit - self.slowdown, self.limit / 2)
        return _NORMAL.cdf(margin / error - _Z_OF_INTERVAL)

    def detectable(self, rounds: int) -> float:
        """Return the log of the smallest change that so many rounds tell from none."""
        return (_Z_OF_INTERVAL + _NORMAL.inv_cdf(POWER)) * self.error / math.sqrt(rounds)


def _measured(comparisons: Sequence[Comparison]) -> list[_Measured]:
    """Return the comparisons that must rule a slowdown out. A new run must settle even those that this one has."""
    measured = []
    for comparison in comparisons:
        error = _error_of_one_round(comparison)
        if comparison.role is not Role.SCREENED and error is not None:
            shift = stats.shift(*comparison.every_launch)
            doubt = error / math.sqrt(min(map(len, comparison.every_launch)))
            measured.append(_Measured(error, comparison.limit, max(shift.estimate - doubt, 0)))
    return measured


def most_rounds(trials: Sequence[Trial]) -> int:
    """Return the most rounds that it is sane to ask for, given how long these launches took."""
    launch_s = statistics.median(trial.training.wall_s or sum(trial.phases_s.values()) for trial in trials)
    return max(min(int(MOST_S / max(2 * launch_s, 1e-3)), MOST_ROUNDS), LEAST_ROUNDS)


def outlook(comparisons: Sequence[Comparison], most: int) -> Outlook:
    """Return the fewest rounds, up to `most`, that are likely to settle all these comparisons at once."""
    measured = _measured(comparisons)
    for rounds in range(LEAST_ROUNDS, most + 1):
        if math.prod(one.chance(rounds) for one in measured) >= POWER:
            return Outlook(rounds)
    hopeless = [one for one in measured if one.detectable(most) > one.limit and one.chance(most) < POWER]
    return Outlook(most, max((math.expm1(one.detectable(most)) for one in hopeless), default=None))
