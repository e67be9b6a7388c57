"""Joins a finding's evidence, its experiments and the rest of the matrix into one explanation."""

import math
from collections.abc import Sequence
from dataclasses import replace

from stackproof.diagnose import failure, packages, stack_diff
from stackproof.diagnose.catalogue import Diagnosis, catalogue
from stackproof.diagnose.logs import causes_in
from stackproof.diagnose.stack_diff import Pointer
from stackproof.diagnose.suspects import BlameKind
from stackproof.judge import commands, experiments, gpu_faults, kernels, rates, traits
from stackproof.judge.checks import CheckResult
from stackproof.judge.enums import Change
from stackproof.judge.experiments import Experiment
from stackproof.judge.explanation import Explanation
from stackproof.store import Pair, Run
from stackproof_suites.protocol import Outcome, Phase

CLEAN_P = 0.05  # a stack counts as free of a failure only after enough trials to have shown it
MISS_CHANCE = 0.05  # the chance that the command which reproduces a failure does not meet it
LEAST_TRIALS = 3


def _reproduce(run: Run, result: CheckResult) -> str | None:
    both = [run.baseline_of(result.stack), result.stack]
    if not result.example:
        return commands.rerun(run, both, [result.check])
    if result.needs_baseline:
        return commands.rerun(run, both, [result.check], len(result.trials))
    rate = result.worst_count / (len(result.trials) + 1)
    trials = math.ceil(math.log(MISS_CHANCE) / math.log1p(-rate))
    if result.traits.on_pairs:  # it may fail on one pair alone
        trials = max(trials, len({frozenset(trial.pair) for trial in result.trials}))
    return commands.rerun(run, [result.stack], [result.check], max(trials, LEAST_TRIALS))


def _cause_by_cure(cure: Experiment, suspected: Sequence[Diagnosis], wrong: bool) -> Diagnosis | None:
    """Return the suspected cause that a verified cure confirms, or else the one cause that it suggests."""
    if suspected and suspected[0].definite:
        return None
    if wrong and cure.change.key == "NCCL_PROTO":
        return Diagnosis("wrong-result-ll128", cure.change.env["NCCL_PROTO"] == "^LL128")
    fitting = [
        name
        for name, cause in catalogue().causes.items()
        if cure.change.key in (cause.cured_by_speed if cure.cures == "speed" else cause.cured_by)
    ]
    for diagnosis in suspected:
        if diagnosis.id in fitting:
            return Diagnosis(diagnosis.id, True, diagnosis.evidence)
    return Diagnosis(fitting[0]) if len(fitting) == 1 else None


def _causes_by_matrix(run: Run, result: CheckResult, pointer: Pointer | None) -> list[Diagnosis]:
    """Return the cause that the other stacks suggest, if they suggest any."""
    if not pointer or result.traits.imports_packages:
        return []
    if pointer.at == "torch":
        return [Diagnosis("torch-version-bug", False, (pointer.text,))]
    uses_nccl = run.manifest.device == "cuda" and not result.traits.alone
    if pointer.at == "NCCL" and uses_nccl:
        return [Diagnosis("nccl-version-bug", False, (pointer.text,))]
    stuck = pointer.at == "host" and result.blame.kind is BlameKind.TRANSPORT and result.phase == Phase.FIRST_COLLECTIVE
    if stuck and result.example and any("via P2P" in log for log in failure.logs_of(result.example)):
        return [Diagnosis("p2p-broken", False, (result.blame.text, pointer.text))]
    return []


def _failure_pointer(run: Run, result: CheckResult) -> Pointer | None:
    failing, clean = [], []
    for name in run.facts:
        outcomes = [trial.outcome for trial in run.of(name, result.check)]
        if result.worst in outcomes:
            failing.append(name)
        elif set(outcomes) == {Outcome.OK}:
            p = rates.p_more(result.worst_count, len(result.trials), 0, len(outcomes))
            if p <= CLEAN_P:
                clean.append(name)
    return stack_diff.pointer(run, result.stack, failing, clean)


def _pointer(run: Run, result: CheckResult, slower: Sequence[str]) -> Pointer | None:
    if not result.example:
        affected = list(slower) or [result.stack]  # a fallback to sockets need not be slower
        return stack_diff.pointer(run, result.stack, affected, [run.baseline_of(result.stack)])
    return None if result.hazard or result.traits.imports_packages else _failure_pointer(run, result)


def _causes_of_kernels(run: Run, result: CheckResult) -> list[Diagnosis]:
    """Return the cause of the kernels that are slower or take more memory, if one is known."""
    slower = [comparison.series.kernel_title for comparison in result.slower]
    heavier = [use.subject.what for use in result.heavier]
    cause = kernels.cause_of_change(run, result.stack, result.check, [*slower, *heavier])
    return [cause] if cause.known else []


def _suspected(run: Run, result: CheckResult) -> list[Diagnosis]:
    """Return the causes that the check's own evidence supports."""
    if result.failed_parts:
        return packages.causes(run.facts[result.stack], result.failed_parts)
    if result.traits.alone and result.worst is Outcome.WRONG:
        return [Diagnosis("kernel-wrong", True)]
    if result.example:
        return failure.candidates(result.example, result.blame)
    if result.traits.alone:
        return _causes_of_kernels(run, result)
    sizes = [size for comparison in result.slower for size in comparison.sizes]
    cause = stack_diff.of_slowdown(run, result.stack, sizes, result.traits.own_job)
    return [cause] if cause.known else []


def _tested_pairs(run: Run, result: CheckResult) -> Sequence[Pair]:
    """Return the tests of pairs that followed a finding. Starts on pairs of one host's GPUs are such tests already."""
    if not result.traits.on_pairs:
        return run.pairs.get((result.stack, result.check), ())
    outcomes = dict.fromkeys(
        (trial.pair[0].index, trial.pair[1].index, trial.outcome)
        for trial in result.trials
        if trial.pair and not trial.pair[0].node
    )
    return [
        Pair(stack=result.stack, check=result.check, members=(first, second), outcome=outcome)
        for first, second, outcome in outcomes
    ]


def _explain_by_stack(run: Run, result: CheckResult, slower: Sequence[str]) -> Explanation:
    baseline = run.baseline_of(result.stack)
    suspected = _suspected(run, result)
    pointer = _pointer(run, result, slower)
    tried = experiments.of(run, result.stack, result.check)
    cure = next((experiment for experiment in tried if experiment.verified), None)
    cured = _cause_by_cure(cure, suspected, result.worst == Outcome.WRONG) if cure else None
    causes = [cured] if cured else []
    causes += [*suspected, *_causes_by_matrix(run, result, pointer)]
    compared = result.stack != baseline and (not result.hazard or result.change is Change.WORSE)
    watched = result.traits.own_job and not traits.source(run.manifest).attached
    return Explanation(
        [replace(cause, watched=watched) for cause in causes],
        _reproduce(run, result),
        pointer=pointer,
        shown_by=cure if cured else None,
        differences=stack_diff.differences(run, baseline, result.stack) if compared else (),
        experiments=tried,
        pairs=_tested_pairs(run, result),
    )


def _explain_by_nodes(run: Run, result: CheckResult) -> Explanation:
    return Explanation(
        failure.candidates(result.example, result.blame) if result.example else (),
        _reproduce(run, result),
        bad_nodes=tuple(result.bad_nodes.items()),
        experiments=experiments.of(run, result.stack, result.check),
        pairs=run.pairs.get((result.stack, result.check), ()),
    )


def _explain_by_gpus(run: Run, result: CheckResult) -> Explanation:
    in_logs = [cause for cause in _suspected(run, result) if cause.definite]
    return Explanation(
        [*in_logs, Diagnosis("gpu-or-link-faulty", True)],
        commands.rerun(run, [result.stack], [gpu_faults.check_of(run) or result.check]),
        bad_gpus=result.gpus_at_fault,
    )


def _causes_without_a_failure(run: Run, result: CheckResult) -> list[Diagnosis]:
    """Return the cause of a check that lacks something or takes more memory, where one is known."""
    if result.traits.imports_packages and result.gaps.lost:
        return [Diagnosis("package-removed", True)]
    return _causes_of_kernels(run, result) if result.traits.alone and result.heavier else []


def explain_check(run: Run, result: CheckResult, slower: Sequence[str]) -> Explanation | None:
    """Explain what went wrong in a check, if anything did. `slower` names the stacks on which it is slower."""
    only_takes_more = result.heavier and not (result.traits.alone and result.slower)
    if result.lost or ((only_takes_more or result.gaps.lost) and not result.example):
        differences = stack_diff.differences(run, run.baseline_of(result.stack), result.stack)
        return Explanation(_causes_without_a_failure(run, result), _reproduce(run, result), differences=differences)
    if not (result.example or result.slower or result.fallback):
        return None
    if result.gpus_at_fault:
        return _explain_by_gpus(run, result)
    if result.defect:
        cause = Diagnosis("known-defect", True, (result.defect.upstream,) if result.defect.upstream else ())
        return replace(_explain_by_stack(run, result, slower), causes=[cause], pointer=None, shown_by=None)
    return _explain_by_nodes(run, result) if result.bad_nodes else _explain_by_stack(run, result, slower)


def explain_broken(run: Run, stack: str, results: Sequence[CheckResult]) -> Explanation:
    """Explain why a stack does not start: by its first start if it came that far, and else by its error."""
    for result in results:
        if result.traits.plain_start and result.explanation:
            return result.explanation
    start = traits.plain_start(run.manifest)
    reproduce = commands.rerun(run, [stack], [start] if start else [], trials=1)
    return Explanation(causes_in([run.facts[stack].broken or ""]), reproduce)
