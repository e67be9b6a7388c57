"""Compares each candidate's times with the baseline's. docs/method.md gives the reasoning."""

import bisect
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stackproof.judge import measures, stats
from stackproof.judge.enums import Change, Noise, SizeRange
from stackproof.judge.traits import is_time_critical
from stackproof.planning.settings import KIB, MIB, MODES
from stackproof.store import Traits
from stackproof_suites.protocol import Timing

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
# A small call is bound by torch's own cost on the host, of which 5% is about a microsecond. No job would feel that.
LATENCY_FLOOR_US = 3.0
NOISY = 0.10
# Where the middle range and the bandwidth range begin.
RANGE_EDGES = {"cuda": (128 * KIB, 32 * MIB), "cpu": (32 * KIB, MIB)}
RANGES = (SizeRange.LATENCY, SizeRange.MIDDLE, SizeRange.BANDWIDTH)


class Series(NamedTuple):
    """The times of one check in one setting."""

    check: str
    ranks: int
    dtype: str | None
    mode: str
    nodes: int = 1

    @property
    def is_startup(self) -> bool:
        return self.mode in ("forked", "cold")

    @property
    def measure(self) -> measures.Measure | None:
        """Which figure of a workload it is, if it is one."""
        return measures.BY_TEXT.get(self.mode)


@dataclass(frozen=True)
class Launch:
    """One fresh launch: the unit of every comparison."""

    log_times: Mapping[int, float]  # by message size; 0 where there is none
    look: int = 0
    confirming: bool = False


Sides = tuple[list[float], list[float]]  # the baseline's log times, and the candidate's
Launches = Mapping[str, Mapping[Series, Sequence[Launch]]]  # by stack


class Comparison(NamedTuple):
    """A candidate's times against its baseline's, over a range of sizes.

    A tuple, because the scheduler makes thousands of them after every round.
    """

    stack: str
    series: Series
    range: SizeRange
    sizes: tuple[int, ...]
    planned: Sides
    batches: Mapping[int, Sides]  # the launches of each confirmation of its check, by that confirmation's number
    look: int  # how many times rounds were added
    limit: float  # the log of the smallest ratio that counts
    judged: Sides  # the launches that `shift` rests on
    shift: stats.Shift
    change: Change
    primary: bool = False  # it was chosen beforehand to decide the verdict
    suspect: bool = False  # it looked worse, and is to be judged by fresh launches
    open: bool = False  # a slowdown that counts is neither shown nor ruled out
    looks_worse: bool = False
    fresh: Sides = ([], [])  # since it became a suspect
    confirmations: int = 0
    retested: bool = False  # `judged` is those fresh launches

    @property
    def before(self) -> list[float]:
        return self.judged[0]

    @property
    def after(self) -> list[float]:
        return self.judged[1]

    @property
    def every_launch(self) -> Sides:
        return _pooled(self.planned, *self.batches.values())

    @property
    def stack_and_check(self) -> tuple[str, str]:
        return self.stack, self.series.check

    def flags(self, threshold: float) -> list[Noise]:
        """What makes its launches hard to read."""
        if any(stats.has_two_modes(side, math.log1p(threshold)) for side in self.judged):
            return [Noise.TWO_MODES]
        calm, rough = sorted(map(stats.spread, self.judged))
        if rough > NOISY or (rough > threshold and rough > 3 * calm):
            return [Noise.NOISY]
        return []


def _ranges(sizes: Sequence[int], device: str) -> Iterator[tuple[SizeRange, tuple[int, ...]]]:
    for place, name in enumerate(RANGES):
        inside = tuple(size for size in sizes if bisect.bisect_right(RANGE_EDGES[device], size) == place)
        if inside:
            yield name, inside
        if len(inside) > 1:  # an average over the range could hide a cliff at one size
            for size in inside:
                yield SizeRange.ONE_SIZE, (size,)


def _limit(before: Sequence[float], ratio: float, floor: float) -> float:
    """The log of the smallest ratio that passes both this ratio and this difference in time."""
    return max(math.log(ratio), math.log1p(floor / math.exp(statistics.median(before))))


def _mean_times(sides: Sequence[Sequence[Launch]], sizes: Sequence[int]) -> Sides:
    """Each launch's mean log time over these sizes."""
    before, after = ([sum(each.log_times[size] for size in sizes) / len(sizes) for each in side] for side in sides)
    return before, after


def _by_interval(shift: stats.Shift, limit: float) -> Change:
    return Change.SAME if -limit < shift.low and shift.high < limit else Change.INCONCLUSIVE


def _of_series(
    stack: str, series: Series, sides: Sequence[Sequence[Launch]], by_size: bool, device: str, threshold: float
) -> Iterator[Comparison]:
    """The comparisons of one series, judged by their intervals alone."""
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
    ranges = _ranges(sizes, device) if by_size else [(SizeRange.WHOLE, tuple(sizes))]
    for name, inside in ranges:
        times = _mean_times(planned, inside)
        fresh = {number: _mean_times(batch, inside) for number, batch in batches.items() if all(batch)}
        limit = math.log1p(threshold)
        if series.is_startup:
            limit = _limit(times[0], 1 + max(threshold, START_THRESHOLD), START_FLOOR_S[device])
        elif by_size:
            limit = _limit(times[0], 1 + threshold, LATENCY_FLOOR_US)
        elif series.measure:
            limit = measures.limit(series.measure, threshold, math.exp(statistics.median(times[0])))
        shift = stats.shift(*times)
        change = _by_interval(shift, limit)
        yield Comparison(stack, series, name, inside, times, fresh, look, limit, times, shift, change)


def preference(series: Series) -> tuple[object, ...]:
    """The series that stands for a check is the least by this: the widest, in fp32 and in the first mode."""
    mode = MODES.index(series.mode) if series.mode in MODES else 0
    return (-series.nodes, -series.ranks, series.dtype != "float32", mode, series.dtype or "", str(series))


def _eligible(comparisons: Sequence[Comparison], traits: Mapping[str, Traits]) -> list[int]:
    """The places of those that may decide a verdict, the essential first: each benchmark's ranges, and the start-up.

    They are chosen by what was measured, and never by how it came out.
    """
    leading: dict[str, Series] = {}
    every = sorted({each.series for each in comparisons}, key=preference)
    for series in every:
        alike = (other.measure for other in every if other.check == series.check)
        screened = series.measure and series.measure is not measures.speed_among(alike)
        if is_time_critical(traits[series.check]) and not screened:
            leading.setdefault(series.check, series)

    def priority(place: int) -> tuple[bool, str]:
        check = comparisons[place].series.check
        return not traits[check].essential, check

    places = [
        place
        for place, each in enumerate(comparisons)
        if each.range is not SizeRange.ONE_SIZE and leading.get(each.series.check) == each.series
    ]
    return sorted(places, key=priority)


def _looks_worse(each: Comparison) -> bool:
    shift = each.shift
    if shift.estimate <= each.limit or each.change is Change.WORSE:
        return False
    if shift.p_larger <= (PRIMARY_SUSPECT_P if each.primary else SUSPECT_P):
        return True
    if shift.p_larger > shift.p_least:  # some launch was no slower
        return False
    if each.series.is_startup:
        return shift.estimate > _limit(each.before, FEW_ROUNDS_START_RATIO, START_FLOOR_S["cuda"])
    if each.primary:
        return shift.estimate > math.log(FEW_ROUNDS_PRIMARY_RATIO)
    return shift.p_least <= PRIMARY_SUSPECT_P and shift.estimate > math.log(FEW_ROUNDS_RATIO)


def _as_primary(each: Comparison, family_size: int) -> Comparison:
    shift = each.shift
    alpha = LOOK_ALPHAS[min(each.look, len(LOOK_ALPHAS) - 1)] / family_size
    if shift.p_larger <= alpha and shift.estimate > each.limit:
        return each._replace(primary=True, change=Change.WORSE)
    if shift.p_smaller <= alpha and shift.estimate < -each.limit:
        return each._replace(primary=True, change=Change.BETTER)
    return each._replace(primary=True, open=shift.high >= each.limit)


def _by_planned_launches(
    comparisons: Sequence[Comparison], eligible: Sequence[int], least_family: int
) -> list[Comparison]:
    """Test the primary family, and screen every comparison for a slowdown."""
    judged = list(comparisons)
    primary = eligible[:PRIMARY_LIMIT]
    for place in primary:
        judged[place] = _as_primary(judged[place], max(len(primary), least_family))
    for place in eligible[PRIMARY_LIMIT:]:  # with many stacks these are only screened, which must not make them a pass
        each = judged[place]
        judged[place] = each._replace(open=each.shift.high >= each.limit)
    return [each._replace(looks_worse=True) if _looks_worse(each) else each for each in judged]


def found_worse(comparisons: Sequence[Comparison]) -> set[tuple[str, str]]:
    """The stacks and checks in which a slowdown is shown."""
    return {each.stack_and_check for each in comparisons if each.change is Change.WORSE}


def _suspect_places(comparisons: Sequence[Comparison]) -> list[int]:
    found = found_worse(comparisons)
    looking = {
        place: each for place, each in enumerate(comparisons) if each.looks_worse and each.stack_and_check not in found
    }
    led = {each.stack_and_check for each in looking.values() if each.primary}
    return [place for place, each in looking.items() if each.primary or each.stack_and_check not in led]


def suspects(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """What is to be confirmed. Where a whole range looks worse, its single sizes and other modes wait."""
    return [comparisons[place] for place in _suspect_places(comparisons)]


def confirmation_alpha(batch: int, total: float = CONFIRMATION_ALPHA) -> float:
    """The shares of the first, second and later confirmations add up to 1, so a later one never undoes an earlier."""
    return total / (batch * (batch + 1))


def _pooled(*parts: Sides) -> Sides:
    return [time for part in parts for time in part[0]], [time for part in parts for time in part[1]]


def _retested(each: Comparison, batch: int, alpha: float) -> Comparison:
    """Judge a suspect by its fresh launches alone, as the first ones were picked for looking bad."""
    fresh = _pooled(each.fresh, each.batches[batch])
    each = each._replace(suspect=True, open=True, confirmations=each.confirmations + 1, fresh=fresh)
    if min(map(len, fresh)) < LEAST_FRESH:
        return each
    shift = stats.shift(*fresh)
    each = each._replace(judged=fresh, shift=shift, retested=True)
    slower = shift.estimate > each.limit
    if slower and shift.p_larger <= alpha:
        return each._replace(change=Change.WORSE, open=False, looks_worse=False)
    looks_worse = slower and shift.p_larger <= RETESTED_P
    return each._replace(change=_by_interval(shift, each.limit), open=slower, looks_worse=looks_worse)


def _by_confirmations(comparisons: Sequence[Comparison], total_alpha: float) -> list[Comparison]:
    """Retest the suspects with each batch of fresh launches in turn."""
    judged = list(comparisons)
    for batch in sorted({number for each in comparisons for number in each.batches}):
        tested = [place for place in _suspect_places(judged) if batch in judged[place].batches]
        for place in tested:
            judged[place] = _retested(judged[place], batch, confirmation_alpha(batch, total_alpha) / len(tested))
    return judged


def _by_all_launches(each: Comparison) -> Comparison:
    """To rule a slowdown out, every launch counts: one that was picked for looking bad only makes that harder."""
    in_doubt = each.open or each.suspect
    if not each.batches or not in_doubt or each.change is Change.WORSE or each.looks_worse:
        return each
    pooled = each.every_launch
    shift = stats.shift(*pooled)
    change = _by_interval(shift, each.limit)
    return each._replace(judged=pooled, shift=shift, retested=False, change=change, open=shift.high >= each.limit)


def compare(
    launches: Launches,
    baselines: Mapping[str, str],
    device: str,
    threshold: float,
    traits: Mapping[str, Traits],
    least_family: int = 0,
    total_confirmation_alpha: float | None = None,
) -> list[Comparison]:
    """Compare every series of every candidate with its baseline's.

    `least_family` corrects as if the primary family had that many members already.
    """
    measured: list[Comparison] = []
    for stack, by_series in launches.items():
        if stack == baselines[stack]:
            continue
        for series, after in by_series.items():
            before = launches[baselines[stack]].get(series, ())
            by_size = traits[series.check].timing is Timing.BY_SIZE
            measured += _of_series(stack, series, (before, after), by_size, device, threshold)
    eligible = _eligible(measured, traits)
    judged = _by_confirmations(
        _by_planned_launches(measured, eligible, least_family), total_confirmation_alpha or CONFIRMATION_ALPHA
    )
    for place in eligible:
        judged[place] = _by_all_launches(judged[place])
    for place in _suspect_places(judged):
        judged[place] = judged[place]._replace(suspect=True, open=True)
    return judged
