"""A launch of a workload may end with status 0, and still have failed beside the baseline's launches."""

import copy
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.judge import losses, measures, outputs
from stackproof.store import Run, Trial, WorkloadEntry
from stackproof_suites.protocol import Evidence, Outcome, OutputFile, Source

SPREADS = 3  # one launch is short if it lacks this many times the range of the baseline's counts
SAME_WORK = 0.9


@dataclass(frozen=True)
class _Baseline:
    """What the baseline's healthy launches of one workload showed."""

    trials: Sequence[Trial]
    always_written: Sequence[str]  # the outputs of every launch that ran to its end
    steady_outputs: dict[str, OutputFile]  # the outputs that were alike in every launch


def _baseline(run: Run, stack: str, check: str) -> _Baseline:
    healthy = [trial for trial in run.of(run.baseline_of(stack), check) if trial.outcome is Outcome.OK]
    ended = [trial for trial in healthy if not trial.training.cut]
    written = [outputs.by_name(trial) for trial in ended]
    first = written[0] if written else {}
    always_written = [name for name in first if all(name in files for files in written)]
    return _Baseline(healthy, always_written, outputs.steady(ended, run.manifest.workloads[check]))


def _work(trial: Trial) -> float:
    """Return a measure of the work done by a job that prints rates. A faster job prints fewer and higher ones."""
    steps = trial.training.steps
    if not steps or steps.source is not Source.THROUGHPUT:
        return 0.0
    seconds = measures.step_s(steps, 0)
    return trial.training.step_count / seconds if seconds else 0.0


def _too_few_steps(trial: Trial, same_stack: Sequence[Trial], baseline: Sequence[Trial]) -> str | None:
    """Say how a launch fell short of the baseline's steps, if it did."""
    all_counts = [other.training.step_count for other in baseline]
    usual = statistics.median(all_counts)
    # One launch of the baseline's that gave up must not excuse all of the candidate's.
    counts = [count for count in all_counts if 2 * count >= usual]
    fewest, most = min(counts), max(counts)
    steps = trial.training.step_count
    if steps >= fewest:
        return None
    least_work = SAME_WORK * min(map(_work, baseline))
    if least_work > 0 and _work(trial) >= least_work:
        return None
    # A job that stops by the clock or by its loss varies in length, so a small lack must be in every launch.
    always_short = fewest == most and all(other.training.step_count < fewest for other in same_stack)
    small_lack = min(max(SPREADS * (most - fewest), 1), fewest / 2)
    if not always_short and fewest - steps <= small_lack:
        return None
    length = "1 step" if steps == 1 else f"{steps} steps"
    return f"it ended after {length}, and each launch of the baseline took at least {fewest}"


def _hidden_failure(trial: Trial, baseline: Sequence[Trial]) -> str | None:
    recorded = all(other.training.torch is not None for other in baseline)
    most_on_baseline = max(sum(other.training.programs_failed) for other in baseline)
    if recorded and sum(trial.training.programs_failed) > most_on_baseline:
        return "one of its Python programs failed, which the command's status does not show"
    return None


def _missing_output(trial: Trial, baseline: _Baseline) -> str | None:
    written = outputs.by_name(trial)
    for name in baseline.always_written:
        if name not in written:
            return f"it did not write {name}, as the baseline does"
    return None


def _wrong_output(trial: Trial, baseline: _Baseline, entry: WorkloadEntry) -> str | None:
    for file in trial.training.outputs:
        expected = baseline.steady_outputs.get(file.name)
        if expected and (how := outputs.difference(file, expected, entry)):
            return f"the output {file.name} {how}"
    return None


def _failed(trial: Trial, outcome: Outcome, why: str) -> Trial:
    message = f"{why}. Then {trial.message}" if trial.message else why
    # Whatever the ranks did afterwards follows from this, so none of them is to blame.
    evidence = Evidence(launcher_log=trial.evidence.launcher_log, used_nccl=trial.evidence.used_nccl)
    changes = {"outcome": outcome, "message": message, "phase": None, "failed_after_s": None, "evidence": evidence}
    return trial.model_copy(update=changes)


def _judged(
    run: Run, trial: Trial, same_stack: Sequence[Trial], baseline: _Baseline, typical_drift: float | None
) -> Trial:
    if why := losses.why_wrong(run, trial, typical_drift):
        return _failed(trial, Outcome.WRONG, why)
    if not baseline.trials or trial.outcome is not Outcome.OK:
        return trial
    if why := _hidden_failure(trial, baseline.trials):
        return _failed(trial, Outcome.ERROR, why)
    if trial.training.cut:  # a launch that our time limit ended is judged by its speed
        return trial
    if why := _too_few_steps(trial, same_stack, baseline.trials) or _missing_output(trial, baseline):
        return _failed(trial, Outcome.ERROR, why)
    if why := _wrong_output(trial, baseline, run.manifest.workloads[trial.check]):
        return _failed(trial, Outcome.WRONG, why)
    return trial


def judged_trial(run: Run, trial: Trial) -> Trial:
    """Judge one launch by itself. An experiment asks this of launches that the run does not hold."""
    if trial.stack == run.baseline_of(trial.stack):
        return trial
    return _judged(run, trial, [trial], _baseline(run, trial.stack, trial.check), None)


def judged_trials(run: Run, stack: str, check: str) -> list[Trial]:
    """Return a stack's trials of any check, with each launch of a workload as it compares with the baseline's."""
    trials = run.of(stack, check)
    if check not in run.manifest.workloads or stack == run.baseline_of(stack):
        return trials
    baseline = _baseline(run, stack, check)
    typical_drift = losses.typical_drift(run, stack, check)
    return [_judged(run, trial, trials, baseline, typical_drift) for trial in trials]


def judged_run(run: Run) -> Run:
    """Return a copy of the run with its workloads' launches judged, which the judge then treats like any trials."""
    if not run.manifest.workloads:
        return run
    judged = copy.copy(run)
    judged.trials = {(stack, check): judged_trials(run, stack, check) for stack, check in run.trials}
    return judged
