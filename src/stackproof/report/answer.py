"""The words with which a report opens. Each command answers its own question."""

from collections.abc import Sequence
from typing import NamedTuple

from stackproof.judge import traits
from stackproof.judge.enums import Change, Verdict
from stackproof.judge.verdicts import Judgement, StackResult
from stackproof.report import decision, table, wording
from stackproof.report.summary import Figure, Overview

NAMED_STACKS = 2


class Answer(NamedTuple):
    headline: str
    detail: str = ""


def _named(stacks: Sequence[StackResult], joint: str) -> str:
    if len(stacks) > NAMED_STACKS:
        return f"{len(stacks)} stacks"
    return f" {joint} ".join(stack.name for stack in stacks)


def _against(figure: Figure) -> str:
    """A figure, and what is known of its change."""
    if figure.ratio is None:
        return table.value(figure)
    if figure.interval and figure.interval[0] <= 1 <= figure.interval[1]:
        return f"{table.value(figure)} (no clear change)"
    return f"{table.value(figure)} ({table.change(figure)})"


def _speed(judgement: Judgement, row: Overview) -> str:
    if not (row.bandwidth and row.latency) or judgement.run.manifest.shared_gpu:  # there it is that of sockets
        return ""
    return f"Its peak bandwidth is {_against(row.bandwidth)}, and its latency {_against(row.latency)}."


def _on_shared_gpus(judgement: Judgement) -> str:
    """A pass where ranks shared a GPU, with what that leaves untested."""
    need = "two" if wording.shared_gpus(judgement.run.manifest) == "one GPU" else "a GPU for each rank"
    return f"{wording.pass_label(judgement)}. NCCL's speed and the links between GPUs need {need}"


def _of_own_job(judgement: Judgement) -> Answer:
    stacks = judgement.stacks
    failed = [result for stack in stacks if (result := decision.failed_job(judgement, stack))]
    if len(stacks) == 1 and failed:
        where = f" in {stacks[0].name}" if stacks[0].entry.spec else ""
        return Answer(f"The job {decision.job_does(failed[0])}{where}", decision.why(judgement, stacks[0]) or "")
    clean = [stack for stack in stacks if stack.verdict is Verdict.PASS]
    if failed:
        does = {decision.job_does(result) for result in failed}
        headline = f"The job {does.pop() if len(does) == 1 else 'fails'} in {len(failed)} of {len(stacks)} stacks"
        return Answer(headline, f"It ran without a stall in {_named(clean, 'and')}." if clean else "")
    if len(clean) < len(stacks):
        unfinished = next(stack for stack in stacks if stack.reasons)
        return Answer("The job was not seen to its end", decision.sentence(judgement, unfinished))
    attached = traits.source(judgement.run.manifest).attached
    notes = dict.fromkeys(note for stack in stacks for result in stack.checks.values() for note in result.notes)
    headline = "The job is moving" if attached else "The job ran without a stall"
    return Answer(headline, " ".join(map(wording.sentence, notes)))


def _is_new_trouble(judgement: Judgement, stack: StackResult) -> bool:
    """Whether a later run's rejected stack is worse than in the first run, and not merely as bad."""
    against = next(each for each in judgement.stacks if each.name == judgement.run.baseline_of(stack.name))
    itself = next((each for each in judgement.stacks if each.baseline and each.entry.spec == stack.entry.spec), against)
    if itself is not against:  # it was rejected then, and so is compared with that run's baseline
        return not itself.rejected
    return not against.rejected or any(result.change is Change.WORSE for result in stack.checks.values())


def _of_runs(judgement: Judgement) -> Answer:
    later = [stack for stack in judgement.stacks if not stack.baseline]
    worse = [stack for stack in later if stack.rejected and _is_new_trouble(judgement, stack)]
    still = [stack for stack in later if stack.rejected and stack not in worse]
    undecided = [stack for stack in later if stack.reasons and not stack.rejected]
    details = [f"Worse: {_named(worse, 'and')}."] if worse and len(later) > 1 else []
    if still:
        details.append(f"Still rejected: {_named(still, 'and')}.")
    if undecided:
        details.append(f"No decision on {_named(undecided, 'and')}.")
    one = len(judgement.run.manifest.compared) == 2
    runs = "Run 2 is" if one else "The later runs are"
    if worse:
        headline = f"{runs} worse than run 1"
    elif still:
        headline = f"{'Run 2 has' if one else 'The later runs have'} findings, as run 1 had"
    elif undecided:
        headline = f"{runs} not shown to be as good as run 1"
    elif judgement.run.manifest.shared_gpu:
        headline = f"{runs} no worse than run 1, as far as a shared GPU shows. NCCL's speed was not compared"
    else:
        headline = f"{runs} no worse than run 1{'' if judgement.gpu_tested else ', without a GPU test'}"
    return Answer(headline, " ".join(details))


def _of_one_stack(judgement: Judgement, row: Overview) -> Answer:
    stack = judgement.stacks[0]
    if stack.accepted:
        headline = f"{stack.name} has only accepted findings"
    elif stack.rejected:
        headline = f"{stack.name} is not safe"
    elif stack.reasons:
        headline = f"No decision on {stack.name}"
    elif judgement.run.manifest.shared_gpu:
        headline = f"{stack.name}: {_on_shared_gpus(judgement)}"
    elif judgement.gpu_tested:
        headline = f"{stack.name} is safe as far as tested"
    else:
        headline = f"{stack.name} passed without a GPU test"
    return Answer(headline, _speed(judgement, row))


def _advice(judgement: Judgement, chosen: StackResult, undecided: bool) -> str:
    if judgement.run.manifest.rehearsal:
        return f"{chosen.name} is the newest stack that passed this rehearsal"
    advice = f"move to {chosen.name}"
    if chosen.baseline:
        advice = f"stay on {chosen.name}{' for now' if undecided else ''}"
    if judgement.run.manifest.shared_gpu:
        advice += f": {_on_shared_gpus(judgement)}"
    elif not judgement.gpu_tested:
        return f"As far as a CPU can show, {advice}"
    return advice[0].upper() + advice[1:]


def _of_stacks(judgement: Judgement, rows: Sequence[Overview]) -> Answer:
    stacks = [stack for stack in judgement.stacks if not stack.entry.control]
    if len(stacks) == 1:
        return _of_one_stack(judgement, rows[0])
    passed = [stack for stack in stacks if not stack.reasons]
    rejected = [stack for stack in stacks[1:] if stack.rejected and not stack.accepted]
    accepted = [stack for stack in stacks if stack.accepted]
    undecided = [stack for stack in stacks if stack.reasons and not stack.rejected]
    chosen = next((stack for stack in passed if stack.name == decision.newest_safe(judgement)), None)
    details = []
    if chosen and not chosen.baseline:
        details.append(_speed(judgement, next(row for row in rows if row.stack == chosen.name)))
    if chosen and chosen.baseline and len(passed) == 2:
        details.append(f"{passed[1].name} passed too, but is no newer.")
    elif chosen and len(passed) > 2:
        details.append(f"It is the newest of {len(passed)} stacks that passed.")
    if stacks[0].rejected and not stacks[0].accepted:
        details.append(f"The baseline {stacks[0].name} is not safe.")
    if rejected and not judgement.run.manifest.rehearsal:
        many = len(rejected) > NAMED_STACKS
        details.append(f"{len(rejected)} others are rejected." if many else f"Do not move to {_named(rejected, 'or')}.")
    if accepted:
        details.append(f"Only accepted findings on {_named(accepted, 'and')}.")
    if undecided:
        details.append(f"No decision yet on {_named(undecided, 'and')}.")
    if chosen:
        headline = _advice(judgement, chosen, bool(undecided))
    else:
        headline = "No stack has passed yet" if undecided else "No stack passed"
    return Answer(headline, " ".join(filter(None, details)))


def answer(judgement: Judgement, rows: Sequence[Overview]) -> Answer:
    manifest = judgement.run.manifest
    if manifest.compared:
        return _of_runs(judgement)
    return _of_own_job(judgement) if traits.source(manifest).own_job else _of_stacks(judgement, rows)
