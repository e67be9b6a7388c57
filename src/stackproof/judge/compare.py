"""Compares each candidate's times with the baseline's. docs/method.md gives the reasoning."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stackproof.judge import stats
from stackproof.settings import ESSENTIAL, KIB, MIB, MODES

PRIMARY_LIMIT = 50
# The run's 1% chance of a false alarm, shared between the looks at the primary family and the confirmation.
LOOK_ALPHAS = (0.004, 0.0015, 0.0015, 0.0015)
CONFIRMATION_ALPHA = 0.0015
SUSPECT_P = 0.01
# With too few rounds to reach SUSPECT_P, only a slowdown this large, in every pair of rounds, is followed up.
FEW_ROUNDS_RATIO = 1.5
NOISY = 0.10
# Where the middle range and the bandwidth range begin.
RANGE_EDGES = {"cuda": (128 * KIB, 32 * MIB), "cpu": (32 * KIB, MIB)}
RANGE_NAMES = ("latency", "middle", "bandwidth")


class Series(NamedTuple):
    check: str
    ranks: int
    dtype: str | None
    mode: str
    nodes: int = 1


@dataclass(frozen=True)
class Launch:
    """One fresh launch: the unit of every comparison."""

    log_times: Mapping[int, float]  # by message size; 0 where there is none
    look: int = 0
    confirming: bool = False


Launches = Mapping[str, Mapping[Series, Sequence[Launch]]]  # by stack


@dataclass
class Comparison:
    stack: str
    series: Series
    range: str  # one of RANGE_NAMES, "one size", or "whole" where there are no sizes
    sizes: tuple[int, ...]
    before: list[float]
    after: list[float]
    look: int
    fresh: tuple[list[float], list[float]]  # the confirming launches, which take no part in `shift`
    primary: bool = False
    change: str = "inconclusive"
    suspect: bool = False  # outside the primary family, and looks worse
    open: bool = False  # a slowdown that counts is neither shown nor ruled out
    looks_worse: bool = False
    shift: stats.Shift = field(init=False)

    def __post_init__(self) -> None:
        self.shift = stats.shift(self.before, self.after)

    @property
    def retested(self) -> bool:
        """It is a suspect, and both sides have had confirming launches."""
        return self.suspect and all(self.fresh)

    def flags(self, threshold: float) -> list[str]:
        sides = (self.before, self.after)
        two_modes = any(stats.has_two_modes(side, math.log1p(threshold)) for side in sides)
        calm, rough = sorted(map(stats.spread, sides))
        noisy = rough > NOISY or (rough > threshold and rough > 3 * calm)
        return ["two modes"] if two_modes else ["noisy"] if noisy else []


def _ranges(sizes: Sequence[int], device: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    for place, name in enumerate(RANGE_NAMES):
        inside = tuple(size for size in sizes if sum(size >= edge for edge in RANGE_EDGES[device]) == place)
        if inside:
            yield name, inside
        if len(inside) > 1:  # an average over the range could hide a cliff at one size
            yield from (("one size", (size,)) for size in inside)


def _of_series(stack: str, series: Series, sides: Sequence[Sequence[Launch]], device: str) -> Iterator[Comparison]:
    planned = [[launch for launch in side if not launch.confirming] for side in sides]
    confirming = [[launch for launch in side if launch.confirming] for side in sides]
    if not all(planned):
        return
    sizes = sorted(set.intersection(*(set(launch.log_times) for side in sides for launch in side)))
    look = max(launch.look for side in planned for launch in side)
    swept = series.check.startswith("bench/") and series.check != "bench/ddp_step"
    for name, inside in _ranges(sizes, device) if swept else [("whole", tuple(sizes))] if sizes else []:
        before, after, fresh_before, fresh_after = (
            [sum(launch.log_times[size] for size in inside) / len(inside) for launch in side]
            for side in planned + confirming
        )
        yield Comparison(stack, series, name, inside, before, after, look, (fresh_before, fresh_after))


def _eligible(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """By what was measured and never by how it came out: each benchmark's ranges, and the start-up time."""

    def preference(series: Series) -> tuple[object, ...]:
        mode = MODES.index(series.mode) if series.mode in MODES else 0
        return (-series.nodes, -series.ranks, series.dtype != "float32", mode, series.dtype or "")

    lead: dict[str, Series] = {}
    for series in sorted({each.series for each in comparisons}, key=lambda series: str(series)):
        if series.check.startswith("bench/") or series.check in ESSENTIAL:
            lead[series.check] = min(lead.get(series.check, series), series, key=preference)
    eligible = [each for each in comparisons if lead.get(each.series.check) == each.series and each.range != "one size"]
    eligible.sort(key=lambda each: (each.series.check not in ESSENTIAL, each.series.check))
    return eligible


def _by_interval(shift: stats.Shift, limit: float) -> str:
    return "same" if -limit < shift.low and shift.high < limit else "inconclusive"


def _judge_primary(each: Comparison, alpha: float, limit: float) -> None:
    shift = each.shift
    each.primary = True
    if shift.p_larger <= alpha and shift.estimate > limit:
        each.change = "worse"
    elif shift.p_smaller <= alpha and shift.estimate < -limit:
        each.change = "better"
    elif shift.high >= limit:
        each.open = True
        each.looks_worse = shift.estimate > limit and shift.p_larger <= max(0.05, shift.p_least)


def _is_suspect(shift: stats.Shift, limit: float) -> bool:
    if shift.p_larger <= SUSPECT_P:
        return shift.estimate > limit
    return shift.p_larger == shift.p_least <= 0.05 and shift.estimate > max(limit, math.log(FEW_ROUNDS_RATIO))


def _judge_suspect(each: Comparison, alpha: float, limit: float) -> None:
    """Only the fresh launches count: the first ones were picked for looking bad."""
    each.suspect = each.open = each.looks_worse = True
    if not each.retested:
        return
    each.before, each.after = each.fresh
    each.shift = shift = stats.shift(*each.fresh)
    worse = shift.p_larger <= alpha and shift.estimate > limit
    each.change = "worse" if worse else _by_interval(shift, limit)
    each.looks_worse = False
    each.open = not worse and shift.high >= limit


def compare(launches: Launches, baselines: Mapping[str, str], device: str, threshold: float) -> list[Comparison]:
    limit = math.log1p(threshold)
    comparisons = [
        each
        for stack, by_series in launches.items()
        if stack != baselines[stack]
        for series, after in by_series.items()
        for each in _of_series(stack, series, (launches[baselines[stack]].get(series, ()), after), device)
    ]
    for each in comparisons:
        each.change = _by_interval(each.shift, limit)
    eligible = _eligible(comparisons)
    primary = eligible[:PRIMARY_LIMIT]
    for each in eligible[PRIMARY_LIMIT:]:  # with many stacks these are only screened, which must not make them a pass
        each.open = each.shift.high >= limit
    for each in primary:
        _judge_primary(each, LOOK_ALPHAS[min(each.look, len(LOOK_ALPHAS) - 1)] / len(primary), limit)
    found = {(each.stack, each.series.check) for each in primary if each.change == "worse"}
    others = [each for each in comparisons if not each.primary and (each.stack, each.series.check) not in found]
    suspects = [each for each in others if _is_suspect(each.shift, limit)]
    for each in suspects:
        _judge_suspect(each, CONFIRMATION_ALPHA / len(suspects), limit)
    return comparisons
