"""The words for what the judge found: comparisons, reasons, experiments and notes. Every output shares them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from stackproof.diagnose.catalogue import Diagnosis
from stackproof.diagnose.defects import Defect
from stackproof.diagnose.stack_diff import Pointer
from stackproof.judge import facts, losses, workloads
from stackproof.judge.checks import CheckResult
from stackproof.judge.compare import Comparison
from stackproof.judge.enums import SizeRange
from stackproof.judge.experiments import Cost, Experiment, failures
from stackproof.judge.explanation import Explanation
from stackproof.judge.facts import Limit, Obstacle
from stackproof.judge.memory import Use
from stackproof.judge.reasons import Reason
from stackproof.judge.verdicts import Judgement
from stackproof.report import memory, tallies
from stackproof.store import Acceptance, Earlier, Fault, GuardFailure, Manifest, Rollback
from stackproof.system import units
from stackproof_suites.protocol import Outcome, Phase
from stackproof_suites.watch.output_files import MOST_FILES

NAMED_CHECKS = 4
NAMED_PAIRS = 30
_LIMITS = {
    Limit.NOT_ENDED: "The run has not ended: it was killed, or is still going.",
    Limit.SHARED_GPU: "Its ranks shared a GPU over sockets, so no timing is judged. Run it on two GPUs or more.",
    Limit.ONE_RANK: "It ran on one rank, so NCCL moved no data. Run it on two or more.",
    Limit.VALUES_UNCHECKED: "nccl-tests did not check the values in this log. Run it with -c 1.",
    Limit.END_UNSEEN: "The log lacks nccl-tests' footer, so it does not show that the run ended. Import the whole log.",
}
_OBSTACLES = {
    Obstacle.ONE_LOG: "One log per side cannot show significance",
    Obstacle.FEW_LAUNCHES: "Too few launches to tell",
    Obstacle.NOT_CONFIRMED: "What looks slower was not rerun to confirm it",
    Obstacle.NOISE: "Too noisy to tell",
}


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def listed(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    text = ", ".join(names[:NAMED_CHECKS])
    return f"{text} and {len(names) - NAMED_CHECKS} more" if len(names) > NAMED_CHECKS else text


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(text: str) -> str:
    return _capitalised(text).rstrip(".") + "."


def pass_label(judgement: Judgement) -> str:
    """What a pass is called in this run. One that did not put NCCL on separate GPUs must never read as a full pass."""
    manifest = judgement.run.manifest
    if manifest.device == "cpu":
        return "pass on CPU"
    if manifest.shared_gpu:
        return f"pass on {shared_gpus(manifest)}"
    return "pass" if judgement.gpu_tested else "pass without NCCL"


def shared_gpus(manifest: Manifest) -> str:
    """What the ranks ran on, where there were more of them than GPUs."""
    return "one GPU" if len(manifest.host.gpus) == 1 and len(manifest.host.nodes) < 2 else "shared GPUs"


def known_defect(defect: Defect, torch: str) -> str:
    """Such as "a known defect of torch 2.9.1, mended in 2.10.0"."""
    mended = f"mended in {defect.mended_in}" if defect.mended_in else "not mended yet"
    return f"a known defect of torch {torch.partition('+')[0]}, {mended}"


def defect_of(result: CheckResult) -> str | None:
    return known_defect(result.defect, result.torch) if result.defect else None


def size_span(first: int, last: int) -> str:
    low = units.show_bytes(first)
    high = units.show_bytes(last)
    return low if low == high else f"{low} to {high}"


def sizes(comparison: Comparison) -> str:
    """The sizes that a comparison covers, or nothing if its check has none."""
    if comparison.range is SizeRange.WHOLE:
        return ""
    span = size_span(comparison.sizes[0], comparison.sizes[-1])
    return f"at {span}" if comparison.range is SizeRange.ONE_SIZE else f"in the {comparison.range} range ({span})"


def ranks(count: int, nodes: int) -> str:
    return f"{count} ranks on {nodes} nodes" if nodes > 1 else f"{count} ranks"


def where(comparison: Comparison) -> str:
    """The sizes and the settings that a comparison covers."""
    series = comparison.series
    if series.measure:
        return series.measure.value
    return ", ".join(filter(None, (sizes(comparison), ranks(series.ranks, series.nodes), series.dtype, series.mode)))


def ratio(comparison: Comparison) -> str:
    """How much longer the candidate takes, with the interval."""
    shift = comparison.shift
    interval = "too few launches for an interval"
    if math.isfinite(shift.high):
        interval = f"{math.exp(shift.low):.2f} to {math.exp(shift.high):.2f}"
    measure = comparison.series.measure
    what = "memory" if measure and measure.is_memory else "time"
    return f"{math.exp(shift.estimate):.2f}x the {what} ({interval})"


def skip_reason(result: CheckResult) -> str | None:
    """Why a check has no trials."""
    if not result.skipped:
        return None
    if result.skip:
        return result.skip.reason
    return "the stack is broken" if result.stack_broken else "not run"


def failure_rate(result: CheckResult) -> str | None:
    return tallies.describe(result.failed, len(result.trials)) if result.trials else None


@functools.singledispatch
def fact(found: object) -> str:
    """The sentence for one of judge/facts.py."""
    raise TypeError(f"There is no sentence for {type(found).__name__}.")


@fact.register
def _broken(found: facts.Broken) -> str:
    return found.error


@fact.register
def _failed(found: facts.Failed) -> str:
    result = found.result
    text = f"{result.check}: {tallies.tally(result.trials)}"
    if result.phase and result.phase is not Phase.WORK:  # which names no place
        text += f", in {result.phase}"
    if result.defect:
        return f"{text}. {sentence(known_defect(result.defect, result.torch))} {result.defect.symptom}"
    message = result.example.message if result.example else None
    if detail := result.blame.text or message:
        text += f": {detail}"
    return text.rstrip(".") + "."


@fact.register
def _failed_on_control(found: facts.FailedOnControl) -> str:
    return f"On the control, which is the same stack: {fact(facts.Failed(found.result))}"


@fact.register
def _guard_failure(found: GuardFailure) -> str:
    return (
        f"A plain all-reduce that tested the GPUs after {found.check} ended in {found.outcome}, and the next one "
        "worked. Either the stack fails now and then, or the GPUs had not yet recovered."
    )


@fact.register
def _lost(found: facts.Lost) -> str:
    return f"{found.result.check} runs on the baseline, but this stack has {skip_reason(found.result)}."


@fact.register
def _lost_parts(found: facts.LostParts) -> str:
    result = found.result
    text = f"{result.check} runs without what it has on the baseline: {listed(result.gaps.lost)}."
    return " ".join([text, *map(sentence, result.notes[:NAMED_CHECKS])])


@fact.register
def _unseen(found: facts.Unseen) -> str:
    result = found.result
    text = f"{result.check} gives figures on the baseline that it does not give here: {listed(result.gaps.unseen)}."
    return " ".join([text, *map(sentence, result.notes[:NAMED_CHECKS])])


@fact.register
def _not_run(found: facts.NotRun) -> str:
    if not found.result.skip:
        return f"The baseline has a result for {found.result.check}, and this stack has none."
    return (
        f"{found.result.check} runs on the baseline, but not on this stack: {skip_reason(found.result)}. "
        'To do without it, accept it with kind = "missing".'
    )


@fact.register
def _hazard_worse(found: facts.HazardWorse) -> str:
    ours = tallies.tally(found.result.trials)
    text = f"{found.result.check}: {ours}, against {tallies.tally(found.on_baseline)} on the baseline."
    return text if found.significant else f"A hazard looks worse, in too few trials to be sure. {text}"


@fact.register
def _over_sockets(found: facts.OverSockets) -> str:
    return found.evidence


@fact.register
def _slower(found: Comparison) -> str:
    if found.series.measure:
        return f"{found.series.check} takes {ratio(found)}, by its {found.series.measure}."
    separator = ", " if found.range is SizeRange.WHOLE else " "
    return f"{found.series.check} takes {ratio(found)}{separator}{where(found)}."


@fact.register
def _heavier(found: Use) -> str:
    return memory.sentence(found)


@fact.register
def _fault(found: Fault) -> str:
    return sentence(found.reason)


@fact.register
def _cut(found: facts.Cut) -> str:
    names = [result.check for result in found.results]
    verb = "was" if len(names) == 1 else "were"
    return f"{listed(names)} {verb} promised and {skip_reason(found.results[0])}."


@fact.register
def _skipped(found: facts.Skipped) -> str:
    return f"{found.result.check} was skipped: {skip_reason(found.result)}."


@fact.register
def _unsettled(found: facts.Unsettled) -> str:
    percent = math.expm1(found.nearest.limit) * 100
    sentences = [
        f"{_OBSTACLES[found.obstacle]}: a {percent:.3g}% slowdown is not ruled out in "
        f"{counted(found.count, 'comparison')}.",
        f"The most doubtful: {fact(found.nearest)}" if found.count > 1 else fact(found.nearest),
    ]
    if load := found.load:
        crowded = load.is_crowded(own=found.nearest.series.ranks)
        sentences.append(
            f"The host's load was {load}, {'so a quieter host would help' if crowded else 'ranks included'}."
        )
    if found.obstacle is Obstacle.ONE_LOG:
        sentences.append("Run the two sides in turns, and join each side's eight or more logs into one file.")
    elif found.across_runs:
        sentences.append("Make both runs again with more --rounds, and compare those.")
    return " ".join(sentences)


@fact.register
def _no_baseline(found: facts.NoBaseline) -> str:
    return f"The baseline has no usable result for {found.check} to compare with. Put a stack that runs it first."


@fact.register
def _no_common_timing(found: facts.NoCommonTiming) -> str:
    return f"{found.check} has no timing in common with the baseline. Run both with the same sizes and ranks."


@fact.register
def _too_few_steps(found: workloads.TooFewSteps) -> str:
    if found.seen:
        return (
            f"{found.check} took {counted(found.seen, 'step')}, too few after the warm-up for its speed to be judged. "
            "Let it run for longer, or raise --for."
        )
    return (
        f"No step was seen in {found.check}, so its speed was not judged. "
        "Check that its pattern matches its output, or raise --for."
    )


@fact.register
def _never_ended(found: workloads.NeverEnded) -> str:
    return (
        f"No step was seen in {found.check}, and the time limit ended it, so its speed was not judged. "
        "Raise --for until it ends by itself, or give it a throughput_pattern or a step_time_pattern."
    )


@fact.register
def _not_on_gpu(found: workloads.NotOnGpu) -> str:
    return f"{found.check} was not seen to use a GPU, so it says nothing about CUDA. For a CPU job, pass --device cpu."


@fact.register
def _output_not_compared(found: workloads.OutputNotCompared) -> str:
    why = {
        "not written": "the baseline did not write it, or the time limit ended a launch. Check its name, and --for",
        "varies": "it differs between the baseline's own launches. Seed the job, or name a file that holds no times",
        "too many": f"the outputs are over {MOST_FILES} files. Name fewer",
    }
    return f"The output {found.name} of {found.check} was not compared: {why[found.why]}."


@fact.register
def _loss_not_finite(found: workloads.LossNotFinite) -> str:
    return (
        f"The loss of {found.check} is {losses.where(found.losses)}. No baseline shows that it should be finite there."
    )


@fact.register
def _no_loss(found: workloads.NoLoss) -> str:
    return f"The loss of {found.check} was not judged, as none was seen at some steps, here or on the baseline."


@fact.register
def _bad_nodes(found: facts.BadNodes) -> str:
    return f"Node {', '.join(found.names)} spoils the results across nodes. Run again without it."


@fact.register
def _limit(found: Limit) -> str:
    return _LIMITS[found]


@fact.register
def _earlier(found: Earlier) -> str:
    return f"In its own run, {found.run}: {found.text}"


def reason(found: Reason) -> str:
    """One reason why a stack does not pass."""
    if found.nodes_at_fault:
        return f"Node {', '.join(found.nodes_at_fault)} is at fault, and not the stack. {fact(found.fact)}"
    return fact(found.fact)


def reason_in_full(found: Reason) -> str:
    """With the command that would settle it."""
    return f"{reason(found)} To settle it: {found.settle}" if found.settle else reason(found)


def rollback(tried: Rollback) -> str:
    """Whether a job could go back to the baseline with what it has saved since."""
    if not tried.problem:
        return f"Rolling back is possible: the baseline reads what this stack wrote in {tried.check}."
    problem = tried.problem.splitlines()[0].rstrip(".")
    return f"Rolling back is at risk: the baseline cannot read what this stack wrote in {tried.check} ({problem})."


def acceptance(rule: Acceptance) -> str:
    return f"Accepted until {rule.expires}: {rule.reason}" if rule.expires else f"Accepted: {rule.reason}"


def expiry(rule: Acceptance) -> str:
    return f"An acceptance expired on {rule.expires}: {rule.reason}"


def notes(judgement: Judgement) -> list[str]:
    """The run's own notes, and then the judge's."""
    lines = list(judgement.run.notes)
    for check in judgement.unreliable_checks:
        lines.append(f"The control differs from the baseline in {check}, so only a larger slowdown there counts.")
    lines += [expiry(rule) for rule in judgement.expired_acceptances]
    lines += [f"An acceptance matches no finding of this run: {rule.reason}" for rule in judgement.unused_acceptances]
    return lines


def _cost(cost: Cost) -> str:
    text = f"{cost.busbw_gb_s:g} GB/s at {units.show_bytes(cost.bytes)}"
    if not cost.ratio:
        return f"{text}, with no stack to compare it with"
    whose = "the baseline's" if cost.against == "baseline" else "the unchanged stack's"
    return f"{text}, {cost.ratio:.2f}x {whose} over {cost.launches} launches"


def experiment(tried: Experiment) -> str:
    """What a setting did, and what it costs."""
    if tried.time_ratio and not tried.failed:
        launches = "1 launch" if len(tried.changed) == 1 else f"{len(tried.changed)} launches"
        text = f"{tried.time_ratio:.2f}x the time, over {launches} each"
    else:
        text = f"failed {failures(tried.changed)} of {len(tried.changed)}"
        if tried.unchanged:
            text += f", against {failures(tried.unchanged)} of {len(tried.unchanged)} unchanged"
    return f"{text}; {_cost(tried.cost)}" if tried.cost else text


def cause(explanation: Explanation) -> Diagnosis:
    """The best cause, with the cure that showed it among its evidence."""
    cure = explanation.shown_by
    if not cure:
        return explanation.cause
    evidence = f"{cure.change.label} cures it: {experiment(cure)}."
    return replace(explanation.cause, evidence=(*explanation.cause.evidence, evidence))


def pointer(explanation: Explanation) -> Pointer | None:
    """Where the rest of the run points: at its bad nodes, or else where the other stacks do."""
    if explanation.bad_nodes:
        return Pointer("node", " ".join(f"Node {name} {does}." for name, does in explanation.bad_nodes))
    return explanation.pointer


def pairs(explanation: Explanation) -> str | None:
    """Which pairs of GPUs or of nodes show a failure on their own."""
    kind = "node" if any(pair.hosts for pair in explanation.pairs) else "GPU"
    tested, failing = set(), set()
    for pair in explanation.pairs:
        if not pair.time_us:
            names = tuple(map(str, pair.hosts or pair.members))
            tested.add(names)
            if pair.outcome != Outcome.OK:
                failing.add(names)
    if not tested:
        return None
    if not failing:
        return f"None of {len(tested)} pairs of {kind}s shows it alone."
    if failing == tested:
        return f"All {len(tested)} pairs of {kind}s that were tested show it."
    named = ", ".join("+".join(names) for names in sorted(failing)[:NAMED_PAIRS])
    text = f"{len(failing)} of {len(tested)} pairs of {kind}s show it: {named}."
    common = set.intersection(*map(set, failing))
    if len(failing) > 1 and common:
        text += f" {_capitalised(kind)} {common.pop()} is in all of them."
    return text
