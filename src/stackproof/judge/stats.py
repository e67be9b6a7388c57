"""Rank statistics for two samples. They assume nothing about the shape of the noise.

scipy.stats is slow to import, so it is imported only where a test is made.
"""

import bisect
import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95
EXACT_UP_TO = 2500  # pairs; beyond this the normal approximation errs on the safe side in the tails
LEAST_FOR_A_MEDIAN = 6  # fewer values give a median no interval at that confidence
CACHED_RESULTS = 1 << 16  # the scheduler asks for the same tests after every round


def rounded_p(p: float) -> float:
    """Drop a p-value's last bits, which must not decide: 3 of 3 against 0 of 3 lands exactly on the level 0.05."""
    return float(f"{p:.12g}")


@functools.lru_cache(maxsize=CACHED_RESULTS)
def _mann_whitney_p(first_size: int, second_size: int, u: int) -> float:
    """Return the one-sided p-value of two samples in which the first is the larger in only `u` pairs.

    The scheduler compares thousands of samples after each round, but a p-value depends on these three numbers alone.
    So SciPy is asked once, about made-up samples that have these sizes and this statistic, and no ties.
    """
    from scipy.stats import mannwhitneyu

    second = list(range(second_size))
    first = []
    for index in range(first_size):
        wins = min(max(u - index * second_size, 0), second_size)
        first.append(wins - (index + 1) / (first_size + 1))  # just above that many of `second`
    method = "exact" if first_size * second_size <= EXACT_UP_TO else "asymptotic"
    return rounded_p(mannwhitneyu(first, second, alternative="less", method=method).pvalue)


@functools.cache
def _differences_outside(first_size: int, second_size: int) -> int:
    """Return how far from either end of the ordered differences a shift's interval ends, or 0 if there is none."""
    p_of = functools.partial(_mann_whitney_p, first_size, second_size)
    return bisect.bisect_right(range(first_size * second_size // 2), (1 - CONFIDENCE) / 2, key=p_of)


@dataclass(frozen=True)
class Shift:
    """How much larger the second sample is than the first."""

    estimate: float  # Hodges-Lehmann: the median of all differences
    low: float  # infinite where the samples are too small for an interval
    high: float
    p_larger: float  # one-sided
    p_smaller: float
    p_least: float  # the smallest that samples of these sizes can give


def shift(first: Sequence[float], second: Sequence[float]) -> Shift:
    """Compare two samples by the Mann-Whitney test."""
    differences = sorted(b - a for a in first for b in second)
    pairs = len(differences)
    sizes = (len(first), len(second))
    outside = _differences_outside(*sizes)
    # Ties count against a finding in either direction.
    not_larger = bisect.bisect_right(differences, 0)
    not_smaller = pairs - bisect.bisect_left(differences, 0)
    return Shift(
        estimate=(differences[pairs // 2] + differences[(pairs - 1) // 2]) / 2,
        low=differences[outside - 1] if outside else -math.inf,
        high=differences[-outside] if outside else math.inf,
        p_larger=_mann_whitney_p(*sizes, not_larger),
        p_smaller=_mann_whitney_p(*sizes, not_smaller),
        p_least=_mann_whitney_p(*sizes, 0),
    )


def least_launches(alpha: float) -> int:
    """Return the fewest launches a side with which a rank test, or Fisher's, can be significant at `alpha`."""
    count = 1
    while 1 / math.comb(2 * count, count) > alpha:
        count += 1
    return count


@functools.cache
def _median_interval_indexes(count: int) -> tuple[int, int]:
    """Return where the interval of the median begins and ends among `count` ordered values."""
    from scipy.stats import quantile_test

    low, high = quantile_test(list(range(count))).confidence_interval(CONFIDENCE)
    return int(low), int(high)


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the interval of the median, from the order of the values alone, or None if they are too few."""
    if len(values) < LEAST_FOR_A_MEDIAN:
        return None
    low, high = _median_interval_indexes(len(values))
    ordered = sorted(values)
    return ordered[low], ordered[high]


def spread(values: Sequence[float]) -> float:
    """Return the standard deviation, or 0 for a single value."""
    if len(values) < 2:
        return 0.0
    # statistics.stdev works in exact fractions, which a large report would wait for.
    return math.dist(values, [statistics.fmean(values)] * len(values)) / math.sqrt(len(values) - 1)


def has_two_modes(values: Sequence[float], least_gap: float) -> bool:
    """Tell whether the values form two groups, each a quarter or more, much further apart than either is wide."""
    ordered = sorted(values)
    fewest = max(math.ceil(len(values) / 4), 2)
    for cut in range(fewest, len(ordered) - fewest + 1):
        gap = ordered[cut] - ordered[cut - 1]
        if gap > least_gap and gap > 4 * max(spread(ordered[:cut]), spread(ordered[cut:])):
            return True
    return False
