"""What one check showed on one stack."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from stackproof.config import Acceptance
from stackproof.diagnose import defects, nodes, stack_diff
from stackproof.diagnose.blame import blame, wrong_value
from stackproof.diagnose.defects import Defect
from stackproof.diagnose.suspects import Blame
from stackproof.judge import evidence, memory, rates, shared, traits, workloads
from stackproof.judge.compare import Comparison
from stackproof.judge.enums import Change
from stackproof.judge.explanation import Explanation
from stackproof.judge.gpu_faults import BadPart
from stackproof.judge.memory import Use
from stackproof.judge.rates import RateChange, Severity
from stackproof.store import Rollback, Run, Skip, Traits, Trial
from stackproof_suites.protocol import OUTCOMES, FailedPart, Outcome, Phase, SkipCause, Timing


@dataclass(frozen=True, eq=False)
class CheckResult:
    """One cell of the matrix."""

    stack: str
    check: str
    traits: Traits
    trials: Sequence[Trial] = ()
    change: Change = Change.SKIPPED
    skip: Skip | None = None  # why it has no trials, where the run says
    stack_broken: bool = False
    lost: bool = False  # the baseline has this collective or feature, and this stack has not
    gaps: evidence.Gaps = field(default_factory=evidence.Gaps)  # in what it showed, beside the baseline
    looks_worse: bool = False  # a hazard seems worse than on the baseline, but is not shown to be
    severity: Severity = Severity.NONE  # of the hazard outcome that is worse than on the baseline
    comparisons: Sequence[Comparison] = ()
    memory: Sequence[Use] = ()
    example: Trial | None = None  # the first trial with the worst outcome, if any failed
    failed_parts: Sequence[FailedPart] = ()  # of the example, without those that fail on the baseline too
    torch: str = ""  # the release that ran it
    defect: Defect | None = None  # of that release, if one explains all its failures
    shared: bool = False  # a candidate and its baseline fail it alike, which is held against neither
    blame: Blame = field(default_factory=Blame)
    recovered_after_s: float | None = None  # the longest stall of a watched job that got over each of them
    fallback: str | None = None  # the evidence that NCCL fell back to sockets, which is a finding whatever the times
    bad_nodes: Mapping[str, str] = field(default_factory=dict)  # as tests of pairs showed, each with what it does
    node_at_fault: bool = False  # so its findings are not held against the stack
    gpus_at_fault: Sequence[BadPart] = ()  # the same, of GPUs and links
    rollback: Rollback | None = None  # whether the baseline reads what this stack wrote
    explanation: Explanation | None = None
    accepted: Acceptance | None = None
    doubts: Sequence[workloads.Doubt] = ()  # of a workload

    @property
    def hazard(self) -> bool:
        return not self.traits.must_be_ok

    @property
    def skipped(self) -> bool:
        return not self.trials

    @property
    def hardware_at_fault(self) -> bool:
        return self.node_at_fault or bool(self.gpus_at_fault)

    @property
    def skip_cause(self) -> SkipCause | None:
        return self.skip.cause if self.skip else None

    @property
    def failed(self) -> int:
        return sum(trial.outcome != Outcome.OK for trial in self.trials)

    @property
    def worst(self) -> Outcome:
        return self.example.outcome if self.example else Outcome.OK

    @property
    def worst_count(self) -> int:
        return sum(trial.outcome == self.worst for trial in self.trials)

    @property
    def hazardous(self) -> bool:
        """Tell whether it ends in a way that would hurt a real job. For a mistake, a prompt error does not."""
        return self.worst in (Outcome.HANG, Outcome.WRONG) or (self.traits.should_work and bool(self.failed))

    @property
    def needs_baseline(self) -> bool:
        """Tell whether its failure is a finding only beside the baseline, as a worse hazard is."""
        if self.traits.hands_over or self.gaps.lost:
            return True
        if self.hazard:
            return self.change is Change.WORSE
        resumed = any(trial.training.resumed for trial in self.trials)  # from the baseline's checkpoint
        return resumed or (self.traits.timing is Timing.JOB and self.worst not in (Outcome.OK, Outcome.HANG))

    @property
    def slower(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.change is Change.WORSE]

    @property
    def heavier(self) -> list[Use]:
        """Return where the stack takes or leaks more than the baseline."""
        return [use for use in self.memory if use.gates and use.change is Change.WORSE]

    @property
    def looks_heavier(self) -> list[Use]:
        return memory.unsettled(self.memory)

    @property
    def slower_in_time(self) -> list[Comparison]:
        """Return the comparisons in which the stack is slower, without those of a workload's memory."""
        return [comparison for comparison in self.slower if not comparison.series.is_memory]

    @property
    def message(self) -> str | None:
        """Return the words with which its worst trial failed."""
        if self.failed_parts:
            return "\n".join(part.text for part in self.failed_parts)
        return self.example.message if self.example else None

    @property
    def phase(self) -> Phase | None:
        """Return the phase in which its worst outcome came most often."""
        seen = Counter(trial.phase for trial in self.trials if trial.outcome == self.worst and trial.phase)
        return Phase(seen.most_common(1)[0][0]) if seen else None

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for trial in self.trials for note in trial.notes))

    @property
    def failed_after_s(self) -> float | None:
        """Return the median time to failure of the trials with the worst outcome."""
        worst = [trial for trial in self.trials if trial.outcome == self.worst]
        seconds = [trial.failed_after_s for trial in worst if trial.failed_after_s is not None]
        return round(statistics.median(seconds), 3) if seconds else None

    @property
    def phases_s(self) -> dict[Phase, float]:
        """Return each phase's median time over the healthy trials on the most ranks."""
        most = max((trial.ranks for trial in self.trials), default=0)
        timed = [trial.phases_s for trial in self.trials if trial.timed and trial.ranks == most]
        if not timed:
            return {}
        return {phase: round(statistics.median(seconds.get(phase, 0) for seconds in timed), 6) for phase in Phase}


def _change_in_time(comparisons: Sequence[Comparison]) -> Change:
    deciding = [comparison for comparison in comparisons if comparison.primary or comparison.suspect or comparison.open]
    changes = {comparison.change for comparison in deciding}
    if Change.WORSE in changes:
        return Change.WORSE
    if Change.BETTER in changes and not any(comparison.open for comparison in deciding):
        return Change.BETTER
    return Change.INCONCLUSIVE if Change.INCONCLUSIVE in changes else Change.SAME


def _change_in_memory(uses: Sequence[Use]) -> Change:
    changes = {use.change for use in uses if use.gates}
    for change in (Change.WORSE, Change.INCONCLUSIVE, Change.BETTER, Change.SAME):
        if change in changes:
            return change
    return Change.INCONCLUSIVE


def _memory_decides(result: CheckResult) -> bool:
    """Tell whether a check goes by its memory. One that is timed too does so only where its memory is the worse."""
    if result.traits.timing is Timing.NONE:
        return bool(result.memory)
    return bool(result.heavier or result.looks_heavier) and not result.slower


def _change(result: CheckResult, baseline: Sequence[Trial], by_rate: RateChange) -> Change:
    """Compare a check that must be ok with the baseline's, by its outcomes and then by its figures."""
    if result.failed:
        # One failure is a finding. It is no change only if the baseline fails as badly.
        as_bad = any(rates.SEVERITY[trial.outcome] >= rates.SEVERITY[result.worst] for trial in baseline)
        has_a_new_part = result.failed_parts and not result.shared
        return by_rate.change if as_bad and not has_a_new_part else Change.WORSE
    if result.gaps.lost:
        return Change.WORSE
    shows_too_little = result.doubts or result.gaps.unseen
    if shows_too_little and not (result.slower or result.heavier):
        return Change.INCONCLUSIVE
    if _memory_decides(result):
        return _change_in_memory(result.memory)
    baseline_works = any(trial.outcome == Outcome.OK for trial in baseline)
    if not result.slower and (by_rate.change is Change.BETTER or not baseline_works):
        return Change.BETTER if baseline else Change.INCONCLUSIVE
    if not result.comparisons and traits.is_time_critical(result.traits):
        return Change.INCONCLUSIVE
    return _change_in_time(result.comparisons)


def _fallback(run: Run, stack: str, check: str) -> str | None:
    """Return the evidence of a fallback to sockets. It is the whole stack's, so only its first benchmark gets it."""
    for name in run.manifest.checks:
        declared = traits.of(run.manifest, name)
        if traits.is_benchmark(declared) and not declared.alone and run.of(stack, name):
            return stack_diff.socket_fallback(run, stack) if name == check else None
    return None


def _against_baseline(run: Run, result: CheckResult) -> CheckResult:
    by_rate = rates.compare(run, result.stack, result.check)
    if result.hazard:
        return replace(result, change=by_rate.change, severity=by_rate.severity, looks_worse=by_rate.looks_worse)
    if fallback := _fallback(run, result.stack, result.check):
        return replace(result, change=Change.WORSE, fallback=fallback)
    return replace(result, change=_change(result, run.of(run.baseline_of(result.stack), result.check), by_rate))


def _without_trials(run: Run, stack: str, check: str) -> CheckResult:
    skip = run.skips.get((stack, check))
    lost = bool(skip and skip.cause == SkipCause.MISSING and run.of(run.baseline_of(stack), check))
    return CheckResult(
        stack,
        check,
        traits.of(run.manifest, check),
        change=Change.WORSE if lost else Change.SKIPPED,
        skip=skip,
        stack_broken=bool(run.facts[stack].broken),
        lost=lost,
        gaps=evidence.gaps(run, stack, check),
    )


def _blame(example: Trial | None, declared: Traits, defect: Defect | None) -> Blame:
    """Find whom to blame. No rank or transport is for a known defect, but its wrong values are still worth telling."""
    if not example or (defect and not example.wrong):
        return Blame()
    if declared.alone:
        return Blame((), wrong_value(example.wrong[0])) if example.wrong else Blame()
    return blame(example, sees_ranks=declared.timing is not Timing.REFERENCE)


def _example(failed: Sequence[Trial], recoveries: int) -> Trial | None:
    """Return the trial that stands for a check's failures: the first with the worst outcome, as a rule."""
    if 0 < recoveries < len(failed):  # a watched job got over its earlier stalls, and not over the last
        return failed[-1]
    return max(failed, key=lambda trial: OUTCOMES.index(trial.outcome), default=None)


def judge_check(run: Run, stack: str, check: str, comparisons: Sequence[Comparison]) -> CheckResult:
    """Judge a check by its own trials and the baseline's. `comparisons` are those of its times."""
    trials = run.of(stack, check)
    if not trials:
        return _without_trials(run, stack, check)
    declared = traits.of(run.manifest, check)
    recoveries = run.recoveries.get(stack, [])
    failed = [trial for trial in trials if trial.outcome != Outcome.OK]
    example = _example(failed, len(recoveries))
    always_recovered = 0 < len(failed) <= len(recoveries)
    defect = defects.of_trials(run, trials)
    result = CheckResult(
        stack,
        check,
        declared,
        trials,
        change=Change.BASELINE,
        comparisons=comparisons,
        memory=memory.uses(run, stack, check),
        example=example,
        failed_parts=shared.unshared_parts(run, example) if example else (),
        torch=run.facts[stack].observed.torch or "",
        defect=defect,
        shared=shared.is_shared(run, stack, check),
        blame=_blame(example, declared, defect),
        recovered_after_s=max(recovery.after_s for recovery in recoveries) if always_recovered else None,
        bad_nodes=nodes.blamed(run, stack, check),
        rollback=run.rollbacks.get((stack, check)),
        doubts=workloads.doubts(run, stack, check),
        gaps=evidence.gaps(run, stack, check),
    )
    return result if stack == run.baseline_of(stack) else _against_baseline(run, result)
