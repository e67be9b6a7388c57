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
    """Return the losses of the launches in which any was seen."""
    return [trial.training.losses for trial in trials if trial.training.losses]


def severity(losses: Losses) -> int:
    """Return 0 if all losses are finite, 1 if the loss recovered, and 2 if it did not."""
    return 1 + losses.not_finite.lasts if losses.not_finite else 0


def where(losses: Losses) -> str:
    """Say where a loss is first not finite."""
    assert losses.not_finite
    near_the_end = losses.not_finite.number > losses.seen - step_log.LASTING
    recovery = "" if losses.not_finite.lasts or near_the_end else ", and recovers"
    return f"{losses.not_finite.value} at {UNITS[losses.source]} {losses.not_finite.number}{recovery}"


def _mean(values: Sequence[float | None]) -> float | None:
    finite = [value for value in values if value is not None]
    return sum(value / len(finite) for value in finite) if len(finite) == len(values) else None


def coarser(curve: Curve, stride: int) -> list[float | None]:
    """Return the curve's means over `stride` values each, which must be a multiple of its own stride."""
    width = stride // curve.stride
    return [_mean(curve.means[start : start + width]) for start in range(0, len(curve.means) - width + 1, width)]


class _Window(NamedTuple):
    outside: float  # how far a launch's mean lies outside the range of the baseline's launches
    usual: float  # how far it may, by their spread and by the noise of the batches
    scale: float  # the baseline's loss


def _noise(rows: Sequence[Sequence[float | None]], start: int, end: int) -> float:
    """Estimate the deviation of one point. Second differences take out the trend, and their median any spike."""
    margin = max(NOISE_POINTS - (end - start), 0) // 2
    bends = []
    for row in rows:
        near = [value for value in row[max(start - margin, 0) : end + margin] if value is not None]
        bends += [abs(a - 2 * b + c) for a, b, c in zip(near, near[1:], near[2:], strict=False)]
    # For normal noise, that median is 0.6745 * sqrt(6) deviations.
    return statistics.median(bends) / 1.652 if bends else 0.0


def _without_strays(means: Sequence[float]) -> list[float]:
    """Drop the means far from the rest, so that one diverged launch of the baseline excuses no candidate."""
    middle = statistics.median_low(means)
    usual = statistics.median(abs(mean - middle) for mean in means)
    return [mean for mean in means if abs(mean - middle) <= max(ALONE * usual, abs(middle))]


def _aligned_curves(ours: Losses, theirs: Sequence[Losses]) -> list[list[float | None]]:
    """Return our curve and then the baseline's, at one stride. A launch that gave up early is left out."""
    complete = [launch for launch in theirs if 2 * launch.seen >= statistics.median(other.seen for other in theirs)]
    curves = [launch.curve for launch in (ours, *complete) if launch.source is ours.source]
    stride = max(curve.stride for curve in curves)
    return [coarser(curve, stride) for curve in curves]


def _windows(ours: Losses, theirs: Sequence[Losses], with_strays: bool) -> Iterator[_Window]:
    """Compare a launch with the baseline's in windows, over the steps that all of them reached."""
    our_row, *their_rows = _aligned_curves(ours, theirs)
    length = min(len(row) for row in (our_row, *their_rows))
    if not length:
        return
    highest = max((abs(value) for row in their_rows for value in row if value is not None), default=0.0)
    least_scale = LEAST_SCALE * min(highest, 1)
    count = min(WINDOWS, length)
    edges = [length * window // count for window in range(count + 1)]
    second_half = (length // 2, length)  # a longer window shows a lasting drift through more noise
    for start, end in [*itertools.pairwise(edges), second_half]:
        our_mean = _mean(our_row[start:end])
        means = [_mean(row[start:end]) for row in their_rows]
        known = [mean for mean in means if mean is not None]
        if our_mean is None or not known:
            continue
        if not with_strays:
            known = _without_strays(known)
        outside = max(our_mean - max(known), min(known) - our_mean, 0.0)
        spread = (max(known) - min(known)) * max(ENOUGH_LAUNCHES / len(known), 1)
        # The error of a difference of two means. More launches do not lower it, as with a seed they share batches.
        error = _noise(their_rows, start, end) * math.sqrt(2 / (end - start))
        scale = max(*map(abs, known), least_scale) or abs(our_mean)  # any loss is 100% away from a loss of 0
        yield _Window(outside, max(spread, NOISE_ERRORS * error), scale)


def drift(ours: Losses, theirs: Sequence[Losses], margin: float = 1) -> float | None:
    """Return how far at most a launch lies outside the range of the baseline's, as a share of their loss there.

    A window counts only if it lies further out than `margin` times their spread and its own noise.
    """
    windows = _windows(ours, theirs, with_strays=margin > 1)
    shares = [window.outside / window.scale if window.outside > margin * window.usual else 0.0 for window in windows]
    return max(shares, default=None)


def _baseline_trials(run: Run, stack: str, check: str) -> list[Trial]:
    """Return the baseline's healthy trials if it has any, as a failed trial would cut the comparison short."""
    baseline = run.baseline_of(stack)
    trials = [] if stack == baseline else run.of(baseline, check)
    return [trial for trial in trials if trial.outcome is Outcome.OK] or trials


def typical_drift(run: Run, stack: str, check: str) -> float | None:
    """Return the median drift of a stack's launches, so that one launch of a job without a seed decides nothing."""
    theirs = of(_baseline_trials(run, stack, check))
    drifts = [drift(ours, theirs) for ours in of(run.of(stack, check))]
    known = [share for share in drifts if share is not None]
    return statistics.median_low(known) if known else None


def _not_finite(ours: Losses | None, theirs: Sequence[Losses]) -> str | None:
    if not (ours and ours.not_finite and theirs):
        return None
    # Under --for a faster stack gets further, to steps of which the baseline shows nothing.
    if ours.not_finite.number > max(launch.seen for launch in theirs):
        return None
    worst_on_baseline = max(map(severity, theirs))
    if severity(ours) <= worst_on_baseline:
        return None
    return f"the loss is {where(ours)}, and the baseline's {'recovers' if worst_on_baseline else 'is finite'}"


def _not_finite_unprinted(trial: Trial, baseline: Sequence[Trial]) -> str | None:
    """Say where the hooks saw a loss that is not finite, since a job may log a NaN as 0."""
    ours = trial.training.hook_losses
    if not (ours and ours.not_finite):
        return None
    if not ours.not_finite.lasts and ours.not_finite.value != "NaN":  # a scaled loss overflows now and then
        return None
    return _not_finite(ours, [other.training.hook_losses for other in baseline if other.training.hook_losses])


def why_wrong(run: Run, trial: Trial, typical: float | None) -> str | None:
    """Say why a launch's loss is wrong, if it is. `typical` is its stack's drift, or None to judge it alone."""
    baseline = _baseline_trials(run, trial.stack, trial.check)
    ours, theirs = trial.training.losses, of(baseline)
    if why := _not_finite(ours, theirs) or _not_finite_unprinted(trial, baseline):
        return why
    most = tolerance(run.manifest.workloads[trial.check])
    stack_is_within = typical is not None and typical <= most
    margin = ALONE if stack_is_within else 1
    share = drift(ours, theirs, margin) if ours else None
    if share is not None and share > most:
        return f"the loss drifts {share * 100:.3g}% from the baseline's, past the tolerance of {most * 100:g}%"
    return None
