"""A launch of a workload may end with status 0, and still have failed beside the baseline's launches."""

import copy
import statistics
from collections.abc import Sequence

from stackproof.judge import losses, measures, outputs
from stackproof.store import Run, Trial, WorkloadEntry
from stackproof_suites.protocol import Evidence, Outcome, Source

SPREADS = 3  # one launch is short if it lacks this many times the range of the baseline's counts
SAME_WORK = 0.9


def _work(trial: Trial) -> float:
    """Where a rate is printed every few seconds, a faster job prints fewer and higher ones."""
    steps = trial.training.steps
    seconds = measures.step_s(steps, 0) if steps and steps.source is Source.THROUGHPUT else None
    return trial.training.step_count / seconds if seconds else 0.0


def _too_few_steps(trial: Trial, own: Sequence[Trial], baseline: Sequence[Trial]) -> str | None:
    """A job that stops by the clock or by its loss varies in length, so a small lack must be in every launch."""
    # One launch of the baseline's that gave up must not excuse all of the candidate's.
    every = [each.training.step_count for each in baseline]
    usual = statistics.median(every)
    counts = [count for count in every if 2 * count >= usual]
    steps = trial.training.step_count
    fewest, most = min(counts), max(counts)
    if steps >= fewest or _work(trial) >= SAME_WORK * min(map(_work, baseline)) > 0:
        return None
    always = fewest == most and all(each.training.step_count < fewest for each in own)
    if not always and fewest - steps <= min(max(SPREADS * (most - fewest), 1), fewest / 2):
        return None
    taken = "1 step" if steps == 1 else f"{steps} steps"
    return f"it ended after {taken}, and each launch of the baseline took at least {fewest}"


def _hidden_failure(trial: Trial, baseline: Sequence[Trial]) -> str | None:
    recorded = all(each.training.torch is not None for each in baseline)
    if recorded and sum(trial.training.programs_failed) > max(sum(each.training.programs_failed) for each in baseline):
        return "one of its Python programs failed, which the command's status does not show"
    return None


def _error(trial: Trial, own: Sequence[Trial], baseline: Sequence[Trial]) -> str | None:
    if why := _too_few_steps(trial, own, baseline):
        return why
    ended = [each for each in baseline if not each.training.cut]
    always_written = [name for each in ended[:1] for name in outputs.by_name(each)]
    for name in always_written:
        if name not in outputs.by_name(trial) and all(name in outputs.by_name(each) for each in ended):
            return f"it did not write {name}, as the baseline does"
    return None


def _wrong_output(trial: Trial, baseline: Sequence[Trial], entry: WorkloadEntry) -> str | None:
    theirs = outputs.steady([each for each in baseline if not each.training.cut], entry)
    for file in trial.training.outputs:
        if file.name in theirs and (how := outputs.difference(file, theirs[file.name], entry)):
            return f"the output {file.name} {how}"
    return None


def _failed(trial: Trial, outcome: Outcome, why: str) -> Trial:
    message = f"{why}. Then {trial.message}" if trial.message else why
    # Whatever the ranks did afterwards follows from this, so none of them is to blame.
    evidence = Evidence(launcher_log=trial.evidence.launcher_log, used_nccl=trial.evidence.used_nccl)
    changes = {"outcome": outcome, "message": message, "phase": None, "failed_after_s": None, "evidence": evidence}
    return trial.model_copy(update=changes)


def _judged(run: Run, trial: Trial, own: Sequence[Trial], typical_drift: float | None) -> Trial:
    name = run.baseline_of(trial.stack)
    if trial.stack == name:
        return trial
    if why := losses.why_wrong(run, trial, typical_drift):
        return _failed(trial, Outcome.WRONG, why)
    baseline = [each for each in run.of(name, trial.check) if each.outcome is Outcome.OK]
    if not baseline or trial.outcome is not Outcome.OK:
        return trial
    if why := _hidden_failure(trial, baseline):
        return _failed(trial, Outcome.ERROR, why)
    if trial.training.cut:  # it is judged by its speed
        return trial
    entry = run.manifest.workloads[trial.check]
    if why := _error(trial, own, baseline):
        return _failed(trial, Outcome.ERROR, why)
    why = _wrong_output(trial, baseline, entry)
    return _failed(trial, Outcome.WRONG, why) if why else trial


def judged_trial(run: Run, trial: Trial) -> Trial:
    """One launch by itself. An experiment asks this of launches that the run does not hold."""
    return _judged(run, trial, [trial], None)


def judged_trials(run: Run, stack: str, check: str) -> list[Trial]:
    """A stack's trials of any check, with each launch of a workload as it compares with the baseline's."""
    trials = run.of(stack, check)
    if check not in run.manifest.workloads:
        return trials
    typical_drift = losses.typical_drift(run, stack, check)
    return [_judged(run, trial, trials, typical_drift) for trial in trials]


def judged_run(run: Run) -> Run:
    """A copy with those trials, which the rest of the judge then treats like any others."""
    if not run.manifest.workloads:
        return run
    judged = copy.copy(run)
    judged.trials = {(stack, check): judged_trials(run, stack, check) for stack, check in run.trials}
    return judged
