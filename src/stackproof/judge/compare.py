"""Compares each candidate's times with the baseline's. docs/method.md gives the reasoning.

A check is launched in planned rounds. An *extension* adds planned rounds to a comparison that is still open.
A *confirmation* is a set of fresh rounds that retests a slowdown. `compare` judges them in this order:

1. Every comparison is measured on its planned launches.
2. Those of the primary family are tested, and may be found worse or better at once.
3. One that only looks worse is a suspect, and each confirmation judges it on fresh launches alone.
4. Where no suspicion is left, all launches together may rule a slowdown out.
"""

import bisect
import enum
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
from stackproof_suites.protocol import Timing, kernel_title

PRIMARY_LIMIT = 50
# The run's 1% chance of a false alarm, shared between the tests of the primary family and the confirmations.
# The family is tested after the first rounds, and again after each extension.
PLANNED_ALPHAS = (0.004, 0.0015, 0.0015, 0.0015)
CONFIRMATION_ALPHA = 0.0015
# How unlikely by chance a slowdown must be to look worse: in the primary family, outside it, and after fresh rounds.
PRIMARY_SUSPECT_P = 0.05
SUSPECT_P = 0.01
RETESTED_P = 0.1
LEAST_FRESH = 4  # a suspect needs this many fresh launches on each side before they are judged
# With too few rounds to reach those, only a slowdown this large, in every pair of rounds, is followed up.
FEW_ROUNDS_PRIMARY_RATIO = 1.2
FEW_ROUNDS_RATIO = 1.5
FEW_ROUNDS_START_RATIO = 2.0
FEW_ROUNDS_START_FLOOR_S = 1.0  # on every device
P_OF_THREE_ROUNDS = 1 / 20  # the smallest p-value that three launches on each side can give
# A job starts once, and its start varies far more than a collective does. So a slowdown must exceed both of these.
START_THRESHOLD = 0.2
START_FLOOR_S = {"cuda": 1.0, "cpu": 0.02}
# A small call is bound by torch's own cost on the host, of which 5% is about a microsecond. No job would feel that.
LATENCY_FLOOR_US = 3.0
# A kernel is a small part of a step, and among dozens some are a little slower in every release.
KERNEL_THRESHOLD = 0.1
NOISY = 0.10
# Where the middle range and the bandwidth range begin.
RANGE_EDGES = {"cuda": (128 * KIB, 32 * MIB), "cpu": (32 * KIB, MIB)}
RANGES = (SizeRange.LATENCY, SizeRange.MIDDLE, SizeRange.BANDWIDTH)


class Series(NamedTuple):
    """The times of one check in one setting."""

    check: str
    ranks: int
    dtype: str | None
    mode: str | measures.Measure  # in its place a workload has a measure, and a kernel the name of its case
    nodes: int = 1

    @property
    def measure(self) -> measures.Measure | None:
        return self.mode if isinstance(self.mode, measures.Measure) else None

    @property
    def kernel_title(self) -> str:
        return kernel_title(self.mode, self.dtype or "")

    @property
    def is_memory(self) -> bool:
        return self.measure is not None and self.measure.is_memory

    @property
    def is_startup(self) -> bool:
        return self.mode in ("forked", "cold")


@dataclass(frozen=True)
class TimedLaunch:
    """One fresh launch: the unit of every comparison."""

    # Message size (0 without sizes) -> log of the time, in microseconds for sweeps and in seconds for starts.
    log_times: Mapping[int, float]
    extension: int = 0  # the number of the extension that added the launch, or 0
    confirmation: int | None = None  # the number of its confirmation; None for a planned launch


Sides = tuple[list[float], list[float]]  # the baseline's log times, and the candidate's
Launches = Mapping[str, Mapping[Series, Sequence[TimedLaunch]]]  # by stack


class Role(enum.Enum):
    """The part that a comparison plays in the verdict. It is given by what was measured, never by the result."""

    PRIMARY = enum.auto()  # the planned launches can show a slowdown, and must rule one out
    OVERFLOW = enum.auto()  # the primary family was full. It must still rule a slowdown out
    SCREENED = enum.auto()  # the comparison matters only if it looks worse


class Basis(enum.Enum):
    """The launches by which a comparison is judged."""

    PLANNED = enum.auto()
    FRESH = enum.auto()  # the launches of the confirmations since the comparison became a suspect
    ALL = enum.auto()


class Comparison(NamedTuple):
    """A candidate's times against its baseline's, over a range of sizes.

    It is a tuple because the scheduler makes thousands of comparisons after every round.
    """

    # What was measured.
    stack: str
    series: Series
    range: SizeRange
    sizes: tuple[int, ...]
    limit: float  # the log of the smallest ratio that counts
    planned: Sides
    extensions: int  # how many are among the planned launches
    by_confirmation: Mapping[int, Sides]  # the launches of each confirmation of its check, by number
    # How it is judged.
    basis: Basis
    judged: Sides  # the launches of that basis
    shift: stats.Shift  # between those launches
    change: Change
    role: Role = Role.SCREENED
    suspect: bool = False  # the comparison was chosen for confirmation, now or earlier
    retests: tuple[int, ...] = ()  # the confirmations that it has had as a suspect
    voided: Change | None = None  # the change that it showed, if the control has made that unreliable

    @property
    def primary(self) -> bool:
        return self.role is Role.PRIMARY

    @property
    def is_of_a_kernel(self) -> bool:
        """Tell whether it compares a case of a compute check, which alone has a type and no message size."""
        return self.series.dtype is not None and self.sizes == (0,)

    @property
    def retested(self) -> bool:
        return self.basis is Basis.FRESH

    @property
    def looks_worse(self) -> bool:
        """Tell whether the candidate seems to be slower, though that is not shown."""
        if self.voided:  # a slowdown that was shown, but that the control makes unreliable, only looks like one
            return self.voided is Change.WORSE
        too_small = self.shift.estimate <= self.limit
        already_shown = self.change is Change.WORSE
        if too_small or already_shown:
            return False
        if self.basis is Basis.PLANNED:
            return _planned_launches_look_worse(self)
        if self.basis is Basis.FRESH:
            return self.shift.p_larger <= RETESTED_P
        return False  # all launches are pooled only once the suspicion has gone

    @property
    def open(self) -> bool:
        """Tell whether a slowdown that matters to the verdict is neither shown nor ruled out."""
        if self.voided:  # the control has made this check's timings unreliable
            return True
        if self.change in (Change.WORSE, Change.BETTER):  # a change is shown
            return False
        if self.suspect and self.looks_worse:  # another confirmation is due
            return True
        if self.basis is Basis.FRESH:  # a retest is closed once its estimate is within the limit
            return self.shift.estimate > self.limit
        if self.role is Role.SCREENED:  # a screened comparison need not rule a slowdown out
            return False
        return self.shift.high >= self.limit  # any other is open until its whole interval is below the limit

    @property
    def before(self) -> list[float]:
        return self.judged[0]

    @property
    def after(self) -> list[float]:
        return self.judged[1]

    @property
    def fresh(self) -> Sides:
        """Return the launches since it became a suspect."""
        return _pooled([self.by_confirmation[number] for number in self.retests])

    @property
    def every_launch(self) -> Sides:
        return _pooled([self.planned, *self.by_confirmation.values()])

    @property
    def stack_and_check(self) -> tuple[str, str]:
        return self.stack, self.series.check

    def flags(self, threshold: float) -> list[Noise]:
        """Return what makes its launches hard to read."""
        if any(stats.has_two_modes(side, math.log1p(threshold)) for side in self.judged):
            return [Noise.TWO_MODES]
        calm, rough = sorted(map(stats.spread, self.judged))
        if rough > NOISY or (rough > threshold and rough > 3 * calm):
            return [Noise.NOISY]
        return []


def _pooled(parts: Sequence[Sides]) -> Sides:
    before: list[float] = []
    after: list[float] = []
    for part in parts:
        before += part[0]
        after += part[1]
    return before, after


def _limit_with_floor(before: Sequence[float], ratio: float, floor: float) -> float:
    """Return the log of the smallest ratio that passes both this ratio and this difference in time."""
    usual_time = math.exp(statistics.median(before))
    return max(math.log(ratio), math.log1p(floor / usual_time))


def _planned_launches_look_worse(comparison: Comparison) -> bool:
    """Tell whether a slowdown that is past its limit is unlikely enough by chance to be followed up."""
    shift = comparison.shift
    suspect_p = PRIMARY_SUSPECT_P if comparison.primary else SUSPECT_P
    if shift.p_larger <= suspect_p:
        return True
    every_launch_was_slower = shift.p_larger <= shift.p_least  # the smallest p-value that these sample sizes allow
    if not every_launch_was_slower:
        return False
    # The launches are too few to reach that level, however they fall. So the size of the slowdown decides.
    if comparison.series.is_startup:
        return shift.estimate > _limit_with_floor(comparison.before, FEW_ROUNDS_START_RATIO, FEW_ROUNDS_START_FLOOR_S)
    if comparison.primary:
        return shift.estimate > math.log(FEW_ROUNDS_PRIMARY_RATIO)
    has_three_rounds = shift.p_least <= P_OF_THREE_ROUNDS
    return has_three_rounds and shift.estimate > math.log(FEW_ROUNDS_RATIO)


def _ranges(sizes: Sequence[int], device: str) -> Iterator[tuple[SizeRange, tuple[int, ...]]]:
    """Yield each range with its sizes, and then those sizes singly, as an average could hide a cliff at one."""
    for index, size_range in enumerate(RANGES):
        inside = tuple(size for size in sizes if bisect.bisect_right(RANGE_EDGES[device], size) == index)
        if inside:
            yield size_range, inside
        if len(inside) > 1:
            for size in inside:
                yield SizeRange.ONE_SIZE, (size,)


def _limit(series: Series, before: Sequence[float], timing: Timing, device: str, threshold: float) -> float:
    """Return the log of the smallest ratio that counts as a slowdown of these times."""
    if series.is_startup:
        return _limit_with_floor(before, 1 + max(threshold, START_THRESHOLD), START_FLOOR_S[device])
    if timing is Timing.BY_SIZE:
        return _limit_with_floor(before, 1 + threshold, LATENCY_FLOOR_US)
    if timing is Timing.BY_CASE:
        return _limit_with_floor(before, 1 + max(threshold, KERNEL_THRESHOLD), LATENCY_FLOOR_US)
    if series.measure:
        return measures.limit(series.measure, threshold, math.exp(statistics.median(before)))
    return math.log1p(threshold)


def _mean_times(launches: Sequence[TimedLaunch], sizes: Sequence[int]) -> list[float]:
    """Return each launch's mean log time over these sizes."""
    return [sum(launch.log_times[size] for size in sizes) / len(sizes) for launch in launches]


def _grouped(launches: Sequence[TimedLaunch]) -> dict[int | None, list[TimedLaunch]]:
    """Group launches by the number of their confirmation. The planned launches are under None."""
    groups: dict[int | None, list[TimedLaunch]] = {}
    for launch in launches:
        groups.setdefault(launch.confirmation, []).append(launch)
    return groups


def _change_by_interval(shift: stats.Shift, limit: float) -> Change:
    within_limit = -limit < shift.low and shift.high < limit
    return Change.SAME if within_limit else Change.INCONCLUSIVE


def _measure_series(
    stack: str,
    series: Series,
    baseline: Sequence[TimedLaunch],
    candidate: Sequence[TimedLaunch],
    timing: Timing,
    device: str,
    threshold: float,
) -> Iterator[Comparison]:
    """Yield the comparisons of one series, judged only by the intervals of their planned launches."""
    before, after = _grouped(baseline), _grouped(candidate)
    if None not in before or None not in after:
        return
    common_sizes = sorted(set.intersection(*(set(launch.log_times) for launch in (*baseline, *candidate))))
    if not common_sizes:
        return
    confirmations = sorted(number for number in after if number is not None and number in before)
    extensions = max(launch.extension for launch in after[None])

    def times(confirmation: int | None, sizes: Sequence[int]) -> Sides:
        return _mean_times(before[confirmation], sizes), _mean_times(after[confirmation], sizes)

    ranges = _ranges(common_sizes, device) if timing is Timing.BY_SIZE else [(SizeRange.WHOLE, tuple(common_sizes))]
    for size_range, sizes in ranges:
        planned = times(None, sizes)
        limit = _limit(series, planned[0], timing, device, threshold)
        shift = stats.shift(*planned)
        yield Comparison(
            stack,
            series,
            size_range,
            sizes,
            limit,
            planned,
            extensions,
            by_confirmation={number: times(number, sizes) for number in confirmations},
            basis=Basis.PLANNED,
            judged=planned,
            shift=shift,
            change=_change_by_interval(shift, limit),
        )


def preference(series: Series) -> tuple[object, ...]:
    """Return a key by which the series that stands for a check sorts first: the widest, in fp32 and the first mode."""
    mode_index = MODES.index(series.mode) if series.mode in MODES else 0
    not_fp32 = series.dtype != "float32"
    return -series.nodes, -series.ranks, not_fp32, mode_index, series.dtype or "", series.check, series.mode


def _leading_series(comparisons: Sequence[Comparison], traits: Mapping[str, Traits]) -> set[Series]:
    """Return the one series that stands for each check whose time decides a verdict."""
    by_check: dict[str, set[Series]] = {}
    for comparison in comparisons:
        by_check.setdefault(comparison.series.check, set()).add(comparison.series)
    leading = set()
    for check, of_check in by_check.items():
        speed = measures.speed_among(series.measure for series in of_check)
        # A benchmark has no measure. Of a workload's measures, only its speed may lead.
        eligible = [series for series in of_check if series.measure in (None, speed)]
        if traits[check].alone:  # models train in bfloat16
            eligible = [series for series in eligible if series.dtype == "bfloat16"] or eligible
        if eligible and is_time_critical(traits[check]):
            leading.add(min(eligible, key=preference))
    return leading


def _test_as_primary(comparison: Comparison, family_size: int) -> Comparison:
    """Make a comparison primary, and test it on its planned launches."""
    shift = comparison.shift
    alpha = PLANNED_ALPHAS[min(comparison.extensions, len(PLANNED_ALPHAS) - 1)] / family_size
    change = comparison.change
    if shift.p_larger <= alpha and shift.estimate > comparison.limit:
        change = Change.WORSE
    elif shift.p_smaller <= alpha and shift.estimate < -comparison.limit:
        change = Change.BETTER
    return comparison._replace(role=Role.PRIMARY, change=change)


def _test_primary_family(comparisons: list[Comparison], traits: Mapping[str, Traits], least_family: int) -> None:
    """Choose the family from the whole ranges of the leading series, essential checks first, and test it in place."""
    leading = _leading_series(comparisons, traits)

    def priority(index: int) -> tuple[bool, str]:
        check = comparisons[index].series.check
        return not traits[check].essential, check

    eligible = [
        index
        for index, comparison in enumerate(comparisons)
        if comparison.range is not SizeRange.ONE_SIZE and comparison.series in leading
    ]
    eligible.sort(key=priority)
    family = eligible[:PRIMARY_LIMIT]
    for index in family:
        comparisons[index] = _test_as_primary(comparisons[index], max(len(family), least_family))
    for index in eligible[PRIMARY_LIMIT:]:
        comparisons[index] = comparisons[index]._replace(role=Role.OVERFLOW)


def shown_worse(comparisons: Sequence[Comparison]) -> set[tuple[str, str]]:
    """Return the stacks and checks in which a slowdown is shown."""
    return {comparison.stack_and_check for comparison in comparisons if comparison.change is Change.WORSE}


def _suspects_by_index(comparisons: Sequence[Comparison]) -> dict[int, Comparison]:
    decided = shown_worse(comparisons)
    looking_worse = {
        index: comparison
        for index, comparison in enumerate(comparisons)
        if comparison.looks_worse and comparison.stack_and_check not in decided
    }
    with_a_primary = {comparison.stack_and_check for comparison in looking_worse.values() if comparison.primary}
    return {
        index: comparison
        for index, comparison in looking_worse.items()
        if comparison.primary or comparison.stack_and_check not in with_a_primary
    }


def suspects(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Return what is to be confirmed. Where a primary range looks worse, the check's other comparisons wait."""
    return list(_suspects_by_index(comparisons).values())


def confirmation_numbers(comparisons: Sequence[Comparison]) -> list[int]:
    """Return the numbers of the confirmations that have been run, in order."""
    numbers: set[int] = set()
    for comparison in comparisons:
        numbers.update(comparison.by_confirmation)
    return sorted(numbers)


def confirmation_alpha(number: int, total: float = CONFIRMATION_ALPHA) -> float:
    """Give confirmations 1, 2, 3... the parts 1/2, 1/6, 1/12... of `total`. However many run, they stay within it."""
    return total / (number * (number + 1))


def _judged_on(comparison: Comparison, basis: Basis, launches: Sides) -> Comparison:
    shift = stats.shift(*launches)
    change = _change_by_interval(shift, comparison.limit)
    return comparison._replace(basis=basis, judged=launches, shift=shift, change=change)


def _retested(suspect: Comparison, confirmation: int, alpha: float) -> Comparison:
    """Judge a suspect by its fresh launches alone, as the first ones were picked for looking bad."""
    suspect = suspect._replace(suspect=True, retests=(*suspect.retests, confirmation))
    fresh = suspect.fresh
    if min(map(len, fresh)) < LEAST_FRESH:
        return suspect
    suspect = _judged_on(suspect, Basis.FRESH, fresh)
    if suspect.shift.estimate > suspect.limit and suspect.shift.p_larger <= alpha:
        return suspect._replace(change=Change.WORSE)
    return suspect


def _retest_suspects(comparisons: list[Comparison], total_alpha: float) -> None:
    """Retest the suspects in place, with each confirmation in turn."""
    for number in confirmation_numbers(comparisons):
        waiting = _suspects_by_index(comparisons)
        rerun = {index: suspect for index, suspect in waiting.items() if number in suspect.by_confirmation}
        for index, suspect in rerun.items():
            comparisons[index] = _retested(suspect, number, confirmation_alpha(number, total_alpha) / len(rerun))


def _pool_all_launches(comparison: Comparison) -> Comparison:
    """Pool planned and fresh launches to rule a slowdown out.

    That is safe: the planned launches were picked for looking slow, so they can only bias towards a slowdown.
    """
    if comparison.role is Role.SCREENED or not comparison.by_confirmation:
        return comparison
    if comparison.change is Change.WORSE or comparison.looks_worse:
        return comparison
    if comparison.open or comparison.suspect:
        return _judged_on(comparison, Basis.ALL, comparison.every_launch)
    return comparison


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
    comparisons: list[Comparison] = []
    for stack, by_series in launches.items():
        if stack == baselines[stack]:
            continue
        for series, candidate in by_series.items():
            baseline = launches[baselines[stack]].get(series, ())
            timing = traits[series.check].timing
            comparisons += _measure_series(stack, series, baseline, candidate, timing, device, threshold)
    _test_primary_family(comparisons, traits, least_family)
    _retest_suspects(comparisons, total_confirmation_alpha or CONFIRMATION_ALPHA)
    comparisons = [_pool_all_launches(comparison) for comparison in comparisons]
    # Mark the comparisons that look worse and still await a confirmation.
    for index, awaiting in _suspects_by_index(comparisons).items():
        comparisons[index] = awaiting._replace(suspect=True)
    return comparisons
