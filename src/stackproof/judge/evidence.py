"""A candidate passes only where it has shown all that its baseline showed. This is the one place that says so.

Nothing here knows a check by name. It reads what trials hold, so a new check is held to it with no code of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stackproof.judge import launches, traits
from stackproof.judge.losses import UNITS
from stackproof.judge.measures import Measure
from stackproof.store import Run, Trial
from stackproof.system import units
from stackproof_suites.protocol import Outcome, SkipCause, Timing

# Whether a launch has these depends on how it ended, and on when it was looked at.
_NOT_ALWAYS_THERE = (Measure.ENDING, Measure.BETWEEN_LINES, Measure.HOST_MEMORY)


@dataclass(frozen=True)
class Gaps:
    """What the baseline showed in one check, and a candidate did not."""

    lost: Sequence[str] = ()  # what the check did without, although it ran. That is a regression
    unseen: Sequence[str] = ()  # figures that are lacking, so that nothing can be said
    not_run: bool = False  # and no other reason says why


def _figures(run: Run, trial: Trial) -> Iterator[str]:
    """Yield a name for each figure of a trial that the judge compares."""
    # The largest size is set by the bandwidth that each run measures.
    with_sizes = not run.manifest.compared and traits.of(run.manifest, trial.check).timing is Timing.BY_SIZE
    timed = {(sample.dtype, sample.mode, sample.bytes) for sample in trial.samples}
    timed |= {(row["dtype"], row["mode"], row["bytes"]) for row in trial.rows if row["bytes"]}
    for dtype, mode, size in sorted(timed):
        yield f"{mode} {dtype} time" + (f" at {units.show_bytes(size)}" if with_sizes else "")
    for kernel in trial.kernels:
        yield f"time of {kernel.title}"
    for readings in trial.readings:
        yield f"{readings.resource} of {readings.what}"
    if trial.check in run.manifest.workloads:
        yield from (
            measure for measure in launches.job_figures(run.manifest, trial) if measure not in _NOT_ALWAYS_THERE
        )
    if losses := trial.training.losses:
        yield f"loss of each {UNITS[losses.source]}"


def _lacking(
    run: Run, ours: Sequence[Trial], theirs: Sequence[Trial], parts_of: Callable[[Trial], list[str]]
) -> list[str]:
    """Return the parts that every trial of the baseline has, and some trial of ours has not."""
    on_baseline = set.intersection(*(set(parts_of(trial)) for trial in theirs))
    by_trial = [set(parts_of(trial)) for trial in ours]
    # The launches in a log need not be alike, so there a part counts if any launch has it.
    imported = traits.source(run.manifest).imported
    present = set.union(*by_trial) if imported else set.intersection(*by_trial)
    return [part for part in parts_of(theirs[0]) if part in on_baseline and part not in present]


def _by_shape(run: Run, stack: str, check: str) -> dict[tuple[int, int], list[Trial]]:
    """Group healthy trials by their ranks and nodes, since what a check can show depends on those."""
    is_workload = check in run.manifest.workloads  # a workload chooses its own shape
    by_shape = defaultdict(list)
    for trial in run.of(stack, check):
        if trial.ran_to_its_end:
            shape = (0, 0) if is_workload else (trial.ranks, trial.nodes)
            by_shape[shape].append(trial)
    return by_shape


def _not_lost(run: Run, trials: Sequence[Trial]) -> set[str]:
    """Return the parts that failed, each of which is a reason of its own, and the packages that are still there."""
    failed = {part.name for trial in trials for part in trial.failed_parts}
    if traits.of(run.manifest, trials[0].check).imports_packages:  # a package may have ceased to depend on torch
        return failed | set(run.facts[trials[0].stack].package_versions)
    return failed


def _gaps_in_trials(run: Run, stack: str, check: str) -> Gaps:
    ours_by_shape = _by_shape(run, stack, check)
    # A failure is a reason of its own, and two runs may have been made with other --ranks.
    healthy = all(trial.outcome is Outcome.OK for trial in run.of(stack, check))
    needs_each_shape = healthy and traits.is_benchmark(traits.of(run.manifest, check)) and not run.manifest.compared
    lost, unseen = [], []
    for shape, theirs in _by_shape(run, run.baseline_of(stack), check).items():
        ours = ours_by_shape.get(shape)
        if not ours:
            if needs_each_shape:
                unseen.append(f"time on {shape[0]} ranks")
            continue
        unseen += _lacking(run, ours, theirs, lambda trial: list(_figures(run, trial)))
        parts = _lacking(run, ours, theirs, lambda trial: trial.shown or [])
        parts = [part for part in parts if part not in _not_lost(run, ours)]
        if all(trial.shown is not None for trial in ours):
            lost += parts
        else:  # the trials do not say what they tried
            unseen += [f"record of {part}" for part in parts]
    return Gaps(list(dict.fromkeys(lost)), list(dict.fromkeys(unseen)))


def gaps(run: Run, stack: str, check: str) -> Gaps:
    baseline = run.baseline_of(stack)
    declared = traits.of(run.manifest, check)
    compared = check in run.manifest.checks and stack != baseline and not traits.source(run.manifest).watched
    if not compared or not run.of(baseline, check) or declared.timing is Timing.REFERENCE:
        return Gaps()
    if run.of(stack, check):
        # A hazard ends where its mistake strikes, and is compared by its outcomes.
        return _gaps_in_trials(run, stack, check) if declared.must_be_ok else Gaps()
    skip = run.skips.get((stack, check))
    explained = skip and (skip.cut or skip.cause in (SkipCause.MISSING, SkipCause.PROFILE))
    return Gaps(not_run=not explained)
