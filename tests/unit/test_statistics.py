"""The rank statistics, the order of turns, and a short run of the simulation in `nox -s benchmark`."""

import collections
import random

import pytest

from benchmark import simulation
from stackproof.judge import compare, rates, stats
from stackproof.planning import plan


def test_small_samples_get_exact_p_values():
    shift = stats.shift([1, 2, 4], [3, 5, 6])  # 2 of the 20 orders are at least this extreme
    assert (shift.p_larger, shift.p_smaller, shift.p_least) == (0.1, 0.95, 0.05)
    assert stats.shift([1, 2, 3], [3, 5, 6]).p_larger == 0.1  # a tie counts as the wrong order


def test_large_samples_are_tested_too():
    shift = stats.shift(range(60), [value + 20.5 for value in range(70)])
    assert shift.p_least < shift.p_larger < 1e-6
    assert shift.low < shift.estimate == 25.5 < shift.high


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
    assert sum(compare.PLANNED_ALPHAS) + compare.CONFIRMATION_ALPHA == pytest.approx(0.01)


def test_the_primary_family_is_capped_and_keeps_the_essentials():
    side = {series: [compare.TimedLaunch(dict.fromkeys(sizes, 0.0))] for series, sizes in simulation.measured().items()}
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


def test_the_interval_of_a_rate_is_one_sided_only_when_nothing_failed():
    assert rates.interval(0, 30) == pytest.approx((0, 1 - 0.05 ** (1 / 30)))
    assert rates.interval(30, 30) == pytest.approx((0.025 ** (1 / 30), 1))


def test_a_table_that_lands_exactly_on_a_level_reaches_it():
    assert rates.p_more(3, 3, 0, 3) == 0.05
    assert rates.p_more(2, 2, 0, 3) == rates.SUSPECT_P


def test_the_interval_of_a_median_takes_six_values():
    values = [90, 80, 70, 60, 50, 40, 30, 20, 10]
    assert stats.median_interval(values) == (20, 80)
    assert stats.median_interval(values[:6]) == (40, 90)
    assert stats.median_interval(values[:5]) is None
