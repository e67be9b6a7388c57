"""Whether a workload's loss is wrong. That shows only beside the baseline's, so a stored trial does not say."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stackproof.store import Run, Trial, WorkloadEntry
from stackproof_suites.protocol import Curve, Losses, Outcome, Source
from stackproof_suites.watch import step_log

DEFAULT_TOLERANCE = 0.1
WINDOWS = 10  # a loss is compared by its mean in each, since single batches vary too much
NOISE_POINTS = 60  # at least, around a window, from which its noise is told
NOISE_ERRORS = 4  # standard errors
ENOUGH_LAUNCHES = 6  # the range of fewer understates the spread, and is widened to match
ALONE = 10  # one launch is wrong by itself if it lies this many times the spread and the noise away
# A loss that has fallen to nothing differs by any share. So a share is of at least this much, or for a small
# loss of this much of its highest.
LEAST_SCALE = 0.001
UNITS = {Source.OPTIMIZER: "optimizer step", Source.BACKWARD: "backward pass", Source.OUTPUT: "printed value"}


def tolerance(entry: WorkloadEntry) -> float:
    return DEFAULT_TOLERANCE if entry.loss_tolerance is None else entry.loss_tolerance


def of(trials: Sequence[Trial]) -> list[Losses]:
    """Those of the launches in which any was seen."""
    return [trial.training.losses for trial in trials if trial.training.losses]


def severity(losses: Losses) -> int:
    """0 if all are finite, 1 if the loss recovered, and 2 if it did not."""
    return 1 + losses.not_finite.lasts if losses.not_finite else 0


def where(losses: Losses) -> str:
    """Where a loss is first not finite, in words."""
    assert losses.not_finite
    near_the_end = losses.not_finite.number > losses.seen - step_log.LASTING
    recovery = "" if losses.not_finite.lasts or near_the_end else ", and recovers"
    return f"{losses.not_finite.value} at {UNITS[losses.source]} {losses.not_finite.number}{recovery}"


def _mean(values: Sequence[float | None]) -> float | None:
    finite = [value for value in values if value is not None]
    return sum(value / len(finite) for value in finite) if len(finite) == len(values) else None


def coarser(curve: Curve, stride: int) -> list[float | None]:
    """The means over this many values each, which is a multiple of the curve's own stride."""
    width = stride // curve.stride
    return [_mean(curve.means[start : start + width]) for start in range(0, len(curve.means) - width + 1, width)]


class _Window(NamedTuple):
    outside: float  # how far a launch's mean lies outside the range of the baseline's launches
    usual: float  # how far it may, by their spread and by the noise of the batches
    scale: float  # the baseline's loss


def _noise(rows: Sequence[Sequence[float | None]], start: int, end: int) -> float:
    """The deviation of one point. Second differences take out the trend, and their median any spike."""
    margin = max(NOISE_POINTS - (end - start), 0) // 2
    bends = []
    for row in rows:
        near = [value for value in row[max(start - margin, 0) : end + margin] if value is not None]
        bends += [abs(a - 2 * b + c) for a, b, c in zip(near, near[1:], near[2:], strict=False)]
    # For normal noise, that median is 0.6745 * sqrt(6) deviations.
    return statistics.median(bends) / 1.652 if bends else 0.0


def _without_strays(means: Sequence[float]) -> list[float]:
    """One launch of the baseline's that diverged must not excuse all of the candidate's."""
    middle = statistics.median_low(means)
    usual = statistics.median(abs(mean - middle) for mean in means)
    return [mean for mean in means if abs(mean - middle) <= max(ALONE * usual, abs(middle))]


def _windows(ours: Losses, theirs: Sequence[Losses], with_strays: bool) -> Iterator[_Window]:
    """Over the steps that all of these launches reached, but for one of the baseline's that gave up early."""
    theirs = [each for each in theirs if 2 * each.seen >= statistics.median(other.seen for other in theirs)]
    curves = [each.curve for each in (ours, *theirs) if each.source is ours.source]
    stride = max(curve.stride for curve in curves)
    own, *others = (coarser(curve, stride) for curve in curves)
    length = min(map(len, (own, *others)))
    if not length:
        return
    count = min(WINDOWS, length)
    highest = max((abs(value) for row in others for value in row if value is not None), default=0.0)
    edges = [length * window // count for window in range(count + 1)]
    # The whole second half shows a lasting drift through more noise.
    for start, end in [*itertools.pairwise(edges), (length // 2, length)]:
        mean = _mean(own[start:end])
        known = [each for row in others if (each := _mean(row[start:end])) is not None]
        if mean is None or not known:
            continue
        known = known if with_strays else _without_strays(known)
        spread = (max(known) - min(known)) * max(ENOUGH_LAUNCHES / len(known), 1)
        # Of the difference of two means. More launches do not lower it, since with a seed they have the same batches.
        error = _noise(others, start, end) * math.sqrt(2 / (end - start))
        scale = max(*map(abs, known), LEAST_SCALE * min(highest, 1)) or abs(mean)  # any loss is 100% away from one of 0
        yield _Window(max(mean - max(known), min(known) - mean, 0.0), max(spread, NOISE_ERRORS * error), scale)


def drift(ours: Losses, theirs: Sequence[Losses], margin: float = 1) -> float | None:
    """The furthest that a launch lies outside the range of the baseline's launches, as a share of their loss there.

    A window counts only if it lies further out than `margin` times their spread and its own noise.
    """
    windows = _windows(ours, theirs, with_strays=margin > 1)
    shares = [each.outside / each.scale if each.outside > margin * each.usual else 0.0 for each in windows]
    return max(shares, default=None)


def _baseline_trials(run: Run, stack: str, check: str) -> list[Trial]:
    """One that failed early would cut the comparison short."""
    baseline = run.baseline_of(stack)
    trials = [] if stack == baseline else run.of(baseline, check)
    return [trial for trial in trials if trial.outcome is Outcome.OK] or trials


def typical_drift(run: Run, stack: str, check: str) -> float | None:
    """The median over a stack's launches, so that one launch of a job without a seed decides nothing."""
    theirs = of(_baseline_trials(run, stack, check))
    drifts = [drift(ours, theirs) for ours in of(run.of(stack, check))]
    known = [each for each in drifts if each is not None]
    return statistics.median_low(known) if known else None


def _not_finite(ours: Losses | None, theirs: Sequence[Losses]) -> str | None:
    if not (ours and ours.not_finite and theirs):
        return None
    # Under --for a faster stack gets further, to steps of which the baseline shows nothing.
    if ours.not_finite.number > max(each.seen for each in theirs) or severity(ours) <= max(map(severity, theirs)):
        return None
    return f"the loss is {where(ours)}, and the baseline's {'recovers' if any(map(severity, theirs)) else 'is finite'}"


def _not_finite_unprinted(trial: Trial, baseline: Sequence[Trial]) -> str | None:
    """A job may log a NaN as 0. But the hooks may see a scaled loss, which overflows now and then."""
    ours = trial.training.hook_losses
    if not (ours and ours.not_finite and (ours.not_finite.lasts or ours.not_finite.value == "NaN")):
        return None
    return _not_finite(ours, [each.training.hook_losses for each in baseline if each.training.hook_losses])


def why_wrong(run: Run, trial: Trial, typical: float | None) -> str | None:
    """`typical` is the drift of its stack's launches, or None to judge this one alone."""
    baseline = _baseline_trials(run, trial.stack, trial.check)
    ours, theirs = trial.training.losses, of(baseline)
    if why := _not_finite(ours, theirs) or _not_finite_unprinted(trial, baseline):
        return why
    most = tolerance(run.manifest.workloads[trial.check])
    share = drift(ours, theirs, ALONE if typical is not None and typical <= most else 1) if ours else None
    if share is not None and share > most:
        return f"the loss drifts {share * 100:.3g}% from the baseline's, past the tolerance of {most * 100:g}%"
    return None
