"""Compares each candidate's times with the baseline's. docs/method.md gives the reasoning."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stackproof.judge import stats
from stackproof.planning.settings import ESSENTIAL, KIB, MIB, MODES

PRIMARY_LIMIT = 50
# The run's 1% chance of a false alarm, shared between the looks at the primary family and the confirmation.
LOOK_ALPHAS = (0.004, 0.0015, 0.0015, 0.0015)
CONFIRMATION_ALPHA = 0.0015
# How unlikely by chance a slowdown must be to look worse: in the primary family, outside it, and after fresh rounds.
PRIMARY_SUSPECT_P = 0.05
SUSPECT_P = 0.01
RETESTED_P = 0.1
LEAST_FRESH = 4  # fewer fresh launches a side clear no suspect
# With too few rounds to reach those, only a slowdown this large, in every pair of rounds, is followed up.
FEW_ROUNDS_PRIMARY_RATIO = 1.2
FEW_ROUNDS_RATIO = 1.5
FEW_ROUNDS_START_RATIO = 2.0
# A job starts once, and its start varies far more than a collective does. So a slower one must pass both floors.
START_THRESHOLD = 0.2
START_FLOOR_S = {"cuda": 1.0, "cpu": 0.02}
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

    @property
    def is_startup(self) -> bool:
        return self.mode in ("forked", "cold")


@dataclass(frozen=True)
class Launch:
    """One fresh launch: the unit of every comparison."""

    log_times: Mapping[int, float]  # by message size; 0 where there is none
    look: int = 0
    confirming: bool = False


Sides = tuple[list[float], list[float]]  # the baseline's log times, and the candidate's
Launches = Mapping[str, Mapping[Series, Sequence[Launch]]]  # by stack


@dataclass(eq=False)
class Comparison:
    stack: str
    series: Series
    range: str  # one of RANGE_NAMES, "one size", or "whole" where there are no sizes
    sizes: tuple[int, ...]
    before: list[float]
    after: list[float]
    look: int
    batches: dict[int, Sides]  # the launches of each confirmation of its check, by that confirmation's number
    limit: float  # the log of the smallest ratio that counts
    primary: bool = False
    change: str = "inconclusive"
    suspect: bool = False  # it looked worse, and is to be judged by fresh launches
    open: bool = False  # a slowdown that counts is neither shown nor ruled out
    looks_worse: bool = False
    fresh: Sides = field(default_factory=lambda: ([], []))  # since it became a suspect
    confirmations: int = 0
    retested: bool = False  # `before` and `after` are those fresh launches
    shift: stats.Shift = field(init=False)

    def __post_init__(self) -> None:
        self.planned: Sides = (self.before, self.after)
        self.shift = stats.shift(self.before, self.after)

    def rest_on(self, sides: Sides, fresh: bool) -> None:
        self.before, self.after = sides
        self.shift, self.retested = stats.shift(*sides), fresh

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


def _start_limit(before: Sequence[float], ratio: float, floor_s: float) -> float:
    return max(math.log(ratio), math.log1p(floor_s / math.exp(statistics.median(before))))


def _figures(sides: Sequence[Sequence[Launch]], sizes: Sequence[int]) -> Sides:
    before, after = ([sum(each.log_times[size] for size in sizes) / len(sizes) for each in side] for side in sides)
    return before, after


def _of_series(
    stack: str, series: Series, sides: Sequence[Sequence[Launch]], device: str, threshold: float
) -> Iterator[Comparison]:
    planned = [[launch for launch in side if not launch.confirming] for side in sides]
    if not all(planned):
        return
    batches = {
        number: [[launch for launch in side if launch.confirming and launch.look == number] for side in sides]
        for number in sorted({launch.look for launch in sides[1] if launch.confirming})
    }
    sizes = sorted(set.intersection(*(set(launch.log_times) for side in sides for launch in side)))
    if not sizes:
        return
    look = max(launch.look for launch in planned[1])
    swept = series.check.startswith("bench/") and series.check != "bench/ddp_step"
    for name, inside in _ranges(sizes, device) if swept else [("whole", tuple(sizes))]:
        before, after = _figures(planned, inside)
        fresh = {number: _figures(batch, inside) for number, batch in batches.items() if all(batch)}
        limit = math.log1p(threshold)
        if series.is_startup:
            limit = _start_limit(before, 1 + max(threshold, START_THRESHOLD), START_FLOOR_S[device])
        yield Comparison(stack, series, name, inside, before, after, look, fresh, limit)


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


def _by_interval(each: Comparison) -> str:
    return "same" if -each.limit < each.shift.low and each.shift.high < each.limit else "inconclusive"


def _looks_worse(each: Comparison) -> bool:
    shift = each.shift
    if shift.estimate <= each.limit:
        return False
    if shift.p_larger <= (PRIMARY_SUSPECT_P if each.primary else SUSPECT_P):
        return True
    if shift.p_larger > shift.p_least:  # some launch was no slower
        return False
    if each.series.is_startup:
        return shift.estimate > _start_limit(each.before, FEW_ROUNDS_START_RATIO, START_FLOOR_S["cuda"])
    if each.primary:
        return shift.estimate > math.log(FEW_ROUNDS_PRIMARY_RATIO)
    return shift.p_least <= PRIMARY_SUSPECT_P and shift.estimate > math.log(FEW_ROUNDS_RATIO)


def _judge_primary(each: Comparison, alpha: float) -> None:
    shift = each.shift
    each.primary = True
    if shift.p_larger <= alpha and shift.estimate > each.limit:
        each.change = "worse"
    elif shift.p_smaller <= alpha and shift.estimate < -each.limit:
        each.change = "better"
    else:
        each.open = shift.high >= each.limit


def found_worse(comparisons: Sequence[Comparison]) -> set[tuple[str, str]]:
    """The stacks and checks in which a slowdown is shown."""
    return {(each.stack, each.series.check) for each in comparisons if each.change == "worse"}


def suspects(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """What is to be confirmed. Where a whole range looks worse, its single sizes and other modes wait."""
    found = found_worse(comparisons)
    looking = [each for each in comparisons if each.looks_worse and (each.stack, each.series.check) not in found]
    led = {(each.stack, each.series.check) for each in looking if each.primary}
    return [each for each in looking if each.primary or (each.stack, each.series.check) not in led]


def confirmation_alpha(batch: int) -> float:
    """The shares of the first, second and later confirmations add up to 1, so a later one never undoes an earlier."""
    if batch == 0:  # the only one of a run in format 1
        return CONFIRMATION_ALPHA
    return CONFIRMATION_ALPHA / (batch * (batch + 1))


def _retest(each: Comparison, batch: int, alpha: float) -> None:
    """Only fresh launches count: the first ones were picked for looking bad."""
    each.suspect = each.open = True
    each.confirmations += 1
    each.fresh = (each.fresh[0] + each.batches[batch][0], each.fresh[1] + each.batches[batch][1])
    if min(map(len, each.fresh)) < LEAST_FRESH:
        return
    each.rest_on(each.fresh, fresh=True)
    slower = each.shift.estimate > each.limit
    if slower and each.shift.p_larger <= alpha:
        each.change, each.open, each.looks_worse = "worse", False, False
    else:
        each.change, each.open = _by_interval(each), slower
        each.looks_worse = slower and each.shift.p_larger <= RETESTED_P


def _rule_out(each: Comparison) -> None:
    """To rule a slowdown out, every launch counts: one that was picked for looking bad only makes that harder."""
    parts = [each.planned, *each.batches.values()]
    each.rest_on(([time for part in parts for time in part[0]], [time for part in parts for time in part[1]]), False)
    each.change, each.open = _by_interval(each), each.shift.high >= each.limit


def compare(
    launches: Launches, baselines: Mapping[str, str], device: str, threshold: float, least_family: int = 0
) -> list[Comparison]:
    """`least_family` corrects as if the primary family had that many members already."""
    comparisons = [
        each
        for stack, by_series in launches.items()
        if stack != baselines[stack]
        for series, after in by_series.items()
        for each in _of_series(stack, series, (launches[baselines[stack]].get(series, ()), after), device, threshold)
    ]
    for each in comparisons:
        each.change = _by_interval(each)
    eligible = _eligible(comparisons)
    primary = eligible[:PRIMARY_LIMIT]
    for each in eligible[PRIMARY_LIMIT:]:  # with many stacks these are only screened, which must not make them a pass
        each.open = each.shift.high >= each.limit
    for each in primary:
        _judge_primary(each, LOOK_ALPHAS[min(each.look, len(LOOK_ALPHAS) - 1)] / max(len(primary), least_family))
    for each in comparisons:
        each.looks_worse = each.change != "worse" and _looks_worse(each)
    for batch in sorted({number for each in comparisons for number in each.batches}):
        tested = [each for each in suspects(comparisons) if batch in each.batches]
        for each in tested:
            _retest(each, batch, confirmation_alpha(batch) / len(tested))
    for each in eligible:
        if each.batches and (each.open or each.suspect) and each.change != "worse" and not each.looks_worse:
            _rule_out(each)
    for each in suspects(comparisons):
        each.suspect = each.open = True
    return comparisons
