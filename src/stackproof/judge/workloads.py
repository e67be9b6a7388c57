"""What a workload must show on any stack, whatever the baseline showed. More launches would not bring it."""

import fnmatch
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from stackproof.judge import launches, losses, measures, outputs
from stackproof.judge.measures import Measure
from stackproof.store import Run, Trial
from stackproof_suites.protocol import Losses, Outcome
from stackproof_suites.watch.output_files import MOST_FILES

FEWER_LOSSES = 0.9  # of the baseline's, for each step


@dataclass(frozen=True)
class TooFewSteps:
    """A launch has no step time."""

    check: str
    seen: int


@dataclass(frozen=True)
class NeverEnded:
    """A launch has no steps, and our time limit ended it, so its wall time says nothing."""

    check: str


@dataclass(frozen=True)
class LossNotFinite:
    """The loss is NaN or infinite, and the baseline does not show that it should be otherwise."""

    check: str
    losses: Losses


@dataclass(frozen=True)
class NoLoss:
    """The workload asks about the loss, or the baseline has one, and it was not seen to the end on both."""

    check: str


@dataclass(frozen=True)
class NotOnGpu:
    """The run is on GPUs, and the job was not seen to use one."""

    check: str


@dataclass(frozen=True)
class OutputNotCompared:
    """A file that the workload should write could not be compared."""

    check: str
    name: str
    why: Literal["not written", "varies", "too many"]


@dataclass(frozen=True)
class NoSave:
    """The workload has a checkpoint, and no launch wrote to it."""

    check: str
    path: str


@dataclass(frozen=True)
class NotResumed:
    """A launch was given the baseline's checkpoint, and read none of its files."""

    check: str
    path: str


Doubt = TooFewSteps | NeverEnded | LossNotFinite | NoLoss | NotOnGpu | OutputNotCompared | NoSave | NotResumed


def _healthy(run: Run, stack: str, check: str) -> list[Trial]:
    return [trial for trial in run.of(stack, check) if trial.outcome is Outcome.OK]


def _speed_doubts(run: Run, trials: Sequence[Trial]) -> Iterator[Doubt]:
    for trial in trials:
        speed = measures.speed_among(launches.job_figures(run.manifest, trial))
        if not speed:
            yield TooFewSteps(trial.check, trial.training.step_count)
            return
        if speed is Measure.WALL_TIME and trial.training.cut:
            yield NeverEnded(trial.check)
            return


def _losses_per_step(trial: Trial) -> float:
    return (trial.training.losses.seen if trial.training.losses else 0) / max(trial.training.step_count, 1)


def _loss_doubts(run: Run, trials: Sequence[Trial], baseline: Sequence[Trial]) -> Iterator[Doubt]:
    check = trials[0].check
    ours, theirs = losses.of(trials), losses.of(baseline)
    # A loss that recovers, as it does on the baseline too, is the job's own way.
    recovering_is_usual = any(map(losses.severity, theirs))
    for launch in ours:
        if launch.not_finite and (launch.not_finite.lasts or not recovering_is_usual):
            yield LossNotFinite(check, launch)
            return
    for trial in trials:
        unprinted = trial.training.hook_losses
        if unprinted and unprinted.not_finite and unprinted.not_finite.lasts:
            yield LossNotFinite(check, unprinted)
            return
    least_per_step = FEWER_LOSSES * min(map(_losses_per_step, baseline), default=0)
    stops_early = any(_has_too_few_losses(trial, least_per_step) for trial in trials)
    wanted_but_unseen = run.manifest.workloads[check].wants_loss and not (ours and theirs)
    if stops_early or wanted_but_unseen:
        yield NoLoss(check)


def _has_too_few_losses(trial: Trial, least_per_step: float) -> bool:
    training = trial.training
    return training.losses is not None and training.losses.seen + 1 < least_per_step * training.step_count


def _output_doubts(run: Run, trials: Sequence[Trial], baseline: Sequence[Trial]) -> Iterator[Doubt]:
    check = trials[0].check
    entry = run.manifest.workloads[check]
    steady = outputs.steady(baseline, entry)
    is_cut = any(trial.training.cut for trial in (*trials, *baseline))
    written = {name for trial in baseline for name in outputs.by_name(trial)}
    for pattern in entry.outputs:
        names = sorted(name for name in written if _matches(name, pattern))
        if is_cut or not names:
            yield OutputNotCompared(check, pattern, "not written")
        elif len(written) > MOST_FILES:
            yield OutputNotCompared(check, pattern, "too many")
        elif varying := [name for name in names if name not in steady]:
            yield OutputNotCompared(check, varying[0], "varies")


def _matches(name: str, pattern: str) -> bool:
    """Tell whether a stored name fits a pattern. The job's folder is unknown, so an absolute one goes by its end."""
    pattern = os.path.normpath(pattern).replace("**/", "*")
    if os.path.isabs(pattern):
        pattern = "*" + os.path.basename(pattern)
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, pattern + "/*")


def _checkpoint_doubts(run: Run, trials: Sequence[Trial]) -> Iterator[Doubt]:
    check = trials[0].check
    entry = run.manifest.workloads[check]
    if not entry.checkpoint:
        return
    if entry.resumes and not all(trial.training.resumed for trial in trials):
        yield NotResumed(check, entry.checkpoint)
    if not entry.resumes and not any(trial.training.saved for trial in trials):
        yield NoSave(check, entry.checkpoint)


def on_gpu(trial: Trial) -> bool:
    return trial.training.on_gpu or bool(trial.training.gpu_bytes) or trial.evidence.used_nccl


def doubts(run: Run, stack: str, check: str) -> list[Doubt]:
    """Return the doubts about a workload. The list is empty for any other check."""
    trials = _healthy(run, stack, check)
    if check not in run.manifest.workloads or not trials:
        return []
    baseline = _healthy(run, run.baseline_of(stack), check)
    raised = [*_loss_doubts(run, trials, baseline), *_speed_doubts(run, trials), *_output_doubts(run, trials, baseline)]
    raised += _checkpoint_doubts(run, trials)
    if run.manifest.device == "cuda" and not all(map(on_gpu, trials)):
        raised.append(NotOnGpu(check))
    return raised
