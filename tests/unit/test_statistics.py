"""The rank statistics against SciPy, the order of turns, and a short run of the simulation in `nox -s benchmark`."""

import collections
import random

import pytest
import scipy.stats

from benchmark import simulation
from stackproof.judge import compare, rates, stats
from stackproof.planning import plan


@pytest.mark.parametrize(("n", "m"), [(1, 1), (4, 4), (6, 9), (26, 26), (60, 70)])
def test_p_values_are_scipys(n, m):
    rng = random.Random(n)
    first, second = [rng.gauss(0, 1) for _ in range(n)], [rng.gauss(0.5, 1) for _ in range(m)]
    method = "exact" if n * m <= stats.EXACT_UP_TO else "asymptotic"
    shift = stats.shift(first, second)
    for ours, side in ((shift.p_larger, "greater"), (shift.p_smaller, "less")):
        assert ours == pytest.approx(scipy.stats.mannwhitneyu(second, first, alternative=side, method=method).pvalue)


def test_the_interval_covers_the_true_shift_under_skewed_noise():
    rng = random.Random(1)
    shifts = [stats.shift(*([rng.expovariate(1) + add for _ in range(8)] for add in (0, 1))) for _ in range(3000)]
    assert 0.94 < sum(each.low <= 1 <= each.high for each in shifts) / len(shifts) < 0.97


def test_ties_are_no_finding_and_two_modes_are_flagged():
    assert stats.shift([1] * 10, [1] * 10).p_larger == 1
    assert stats.has_two_modes([0, 0.01, 0.02, 0.7, 0.71, 0.72], 0.05)
    assert not stats.has_two_modes([0, 0.1, 0.2, 0.3, 0.4, 0.5], 0.05)
    assert not stats.has_two_modes([0, 0.01, 0.02, 0.03, 0.04, 0.7], 0.05)


def test_the_shares_of_the_false_alarm_rate_add_up_to_one_percent():
    assert sum(compare.LOOK_ALPHAS) + compare.CONFIRMATION_ALPHA == pytest.approx(0.01)


def test_the_primary_family_is_capped_and_keeps_the_essentials():
    side = {series: [compare.Launch(dict.fromkeys(sizes, 0.0))] for series, sizes in simulation.measured().items()}
    comparisons = compare.compare(
        dict.fromkeys("abcd", side), dict.fromkeys("abcd", "a"), "cuda", 0.05, simulation.TRAITS
    )
    primary = [each for each in comparisons if each.primary]
    by_check = collections.Counter(each.series.check for each in primary)
    assert (len(primary), by_check["bench/all_reduce"], by_check["init/startup"]) == (50, 9, 3)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_turns_are_balanced(count):
    orders = [plan.turns(count, number) for number in range(2 * count)]
    for position in range(count):
        assert collections.Counter(order[position] for order in orders) == dict.fromkeys(range(count), 2)
    assert orders[1] == orders[0][::-1]


@pytest.mark.parametrize(("k", "n"), [(1, 2), (3, 30), (30, 30), (1000, 20000)])
def test_failure_intervals_are_clopper_pearsons(k, n):
    assert rates.interval(k, n) == pytest.approx(tuple(scipy.stats.binomtest(k, n).proportion_ci()))


def test_a_table_that_lands_exactly_on_a_level_reaches_it():
    assert rates.p_more(3, 3, 0, 3) == 0.05
    assert rates.p_more(2, 2, 0, 3) == rates.SUSPECT_P


@pytest.mark.parametrize("count", [6, 9, 40])
def test_the_interval_of_a_median_is_scipys_and_takes_six_values(count):
    values = list(range(count))
    assert stats.median_interval(values) == tuple(scipy.stats.quantile_test(values).confidence_interval())
    assert stats.median_interval(values[:5]) is None
