"""The decision in words, for a reader who has one minute."""

import math
import re

from stackproof.judge import checks as check_words
from stackproof.judge import rates, reasons
from stackproof.judge.checks import CheckResult
from stackproof.judge.verdicts import FINDINGS, Judgement, StackResult
from stackproof.store import Manifest, Run
from stackproof.system import units

_DOES = {"hang": "hangs", "wrong": "gives wrong data", "error": "fails", "crash": "crashes"}
_GROUPS = {"bench": "benchmark", "conform": "conformance check", "init": "start-up check", "hazard": "hazard"}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _what_it_does(result: CheckResult) -> str:
    if result.lost:
        return f"it lacks {result.check.partition('/')[2]}, which the baseline has"
    if result.example and result.check.startswith("watch/"):
        return f"the job {_DOES[result.worst]}"
    if result.example:
        count = sum(trial.outcome == result.worst for trial in result.trials)
        trials = "start-ups" if result.check == "init/startup" else f"trials of {result.check}"
        if len(result.trials) == 1:
            return f"it {_DOES[result.worst]} in {result.check}"
        return f"it {_DOES[result.worst]} in {count} of {len(result.trials)} {trials}"
    if not result.slower:
        return "NCCL sends its data over sockets"
    worst = max(result.slower, key=lambda each: each.shift.estimate)
    where = f" {check_words.place(worst)}" if worst.range != "whole" else ""
    return f"{result.check} takes {math.exp(worst.shift.estimate):.2f}x as long{where}"


def _trouble(stack: StackResult) -> str:
    if stack.reasons[0].earlier:
        return f"its own run rejected it. {stack.reasons[0].earlier.text}"
    broken = "it does not start" if stack.findings else "it does not build or import"
    text = broken if stack.verdict == "broken" else _what_it_does(stack.findings[0])
    why = stack.why
    if why and why.cause.known:
        text += f", {'because of' if why.cause.definite else 'likely because of'} {why.cause.id}"
    if why and why.remedy and why.remedy.verified:
        text += f"; {why.remedy.change.label} cured it"
    more = len(stack.findings) - 1
    return text + "." + f" {_counted(more, 'more check')} showed trouble." * (more > 0)


def sentence(judgement: Judgement, stack: StackResult) -> str:
    name, alone = stack.name, len(judgement.stacks) == 1
    if stack.verdict in FINDINGS:
        if stack.accepted and any(reason.verdict == "incomplete" for reason in stack.reasons):
            return f"No decision on {name}: its tests did not finish. Its findings are accepted: {_trouble(stack)}"
        if stack.accepted:
            return f"{name} has only accepted findings: {_trouble(stack)}"
        if stack.entry.control:
            return f"The control differs from the baseline, so distrust this host's timings: {_trouble(stack)}"
        if judgement.run.manifest.rehearsal and all(reason.comparative for reason in stack.reasons):
            return f"In this rehearsal, which decides nothing, {name} did worse: {_trouble(stack)}"
        lead = f"{name} is not safe" if alone else f"The baseline {name} is not safe" if stack.baseline else None
        return f"{lead or f'Do not move to {name}'}: {_trouble(stack)}"
    if stack.verdict == "incomplete":
        return f"No decision on {name}: its tests did not finish."
    if stack.verdict == "inconclusive" and judgement.bad_nodes:
        return f"No decision on {name}: node {', '.join(judgement.bad_nodes)} is at fault, so run again without it."
    if stack.verdict == "inconclusive" and stack.reasons[0].check:
        return f"No decision on {name} yet: {stack.reasons[0].check} looks worse than on the baseline."
    if stack.verdict == "inconclusive":
        return (
            f"No decision on {name} yet: no required check failed, but it is not shown to be as fast as the baseline."
        )
    compared = "" if stack.baseline else ", and nothing is worse than on the baseline"
    if judgement.run.manifest.source == "watch":
        return f"The job ran without a stall in {name}."
    if not judgement.gpu_tested:
        return f"On CPU, no required check failed on {name}{compared}. That does not show it safe on GPUs."
    use = "to keep" if stack.baseline else "to move to"
    return f"{name} is safe {use} as far as tested: no required check failed{compared}."


def _identity(stack: StackResult) -> str:
    """What makes a stack the same in two runs, whatever it was called."""
    return stack.entry.spec or stack.name


def starts(judgement: Judgement, stack: StackResult) -> tuple[int, int]:
    """The failures and the trials, pooled over every launch of a correct program on all ranks."""
    own = judgement.run.starts[stack.name]
    return sum(start.failed for start in own), len(own)


def _starts_lines(judgement: Judgement) -> list[str]:
    counts = [starts(judgement, stack) for stack in judgement.stacks]
    clean = [trials for failures, trials in counts if trials and not failures]
    if not clean:
        return []
    whose = "It had" if len(counts) == 1 else "Each stack whose starts were all clean had"
    least = "" if min(clean) == max(clean) else "at least "
    bound = rates.describe(0, min(clean)).partition("under ")[2]
    return [
        f"{whose} {least}{_counted(min(clean), 'clean start')} on all ranks: a failure rate over {bound} is ruled out."
    ]


def newest_safe(judgement: Judgement) -> str | None:
    """Among equal versions, the one listed last. Of compared runs, never a stack that any of them rejected."""

    def age(stack: StackResult) -> list[list[int]]:
        observed = judgement.run.facts[stack.name].observed
        texts = (re.split(r"[^\d.]", observed.get(key) or "")[0] for key in ("torch", "cuda", "nccl_loaded"))
        return [[int(part) for part in text.split(".") if part] for text in texts]

    passed = [stack for stack in judgement.stacks if stack.verdict == "pass" and not stack.entry.control]
    if judgement.run.manifest.compared:
        rejected = {_identity(stack) for stack in judgement.stacks if stack.rejected}
        passed = [stack for stack in passed if _identity(stack) not in rejected]
    return max(reversed(passed), key=age).name if passed else None


def tested(judgement: Judgement) -> list[str]:
    manifest = judgement.run.manifest
    ran = {check.check for stack in judgement.stacks for check in stack.checks.values() if check.trials}
    if manifest.source == "watch":
        return ["One run of your own job in each stack, on this host."]
    counts = {noun: sum(name.startswith(group + "/") for name in ran) for group, noun in _GROUPS.items()}
    lines = [", ".join(_counted(count, noun) for noun, count in counts.items() if count) + "."] * bool(ran)
    sizes = [
        row["bytes"]
        for trials in judgement.run.trials.values()
        for trial in trials[:1]
        for row in (*trial.samples, *trial.rows)
        if trial.check != "bench/ddp_step"
    ]
    if len(nodes := manifest.host.get("nodes", [])) > 1:
        lines.append(f"Within one node, and across up to {len(nodes)}.")
    if sizes:
        lines.append(f"Messages of {units.show_bytes(min(sizes))} to {units.show_bytes(max(sizes))}.")
    return [*lines, *_starts_lines(judgement)] or ["Nothing."]


def not_tested(judgement: Judgement) -> list[str]:
    run, manifest = judgement.run, judgement.run.manifest
    lines = [] if judgement.gpu_tested else ["GPUs, CUDA and NCCL."]
    if manifest.shared_gpu:
        lines.append("The links between GPUs, and all timing: the ranks shared one GPU.")
    if not any(facts.observed.get("hosts", 1) > 1 or len(facts.nodes) > 1 for facts in run.facts.values()):
        lines.append("The network between nodes: everything ran on one host.")
    if manifest.source == "import":
        return [*lines, "torch, start-up and hazards: these are logs of nccl-tests."]
    if manifest.source == "watch":
        return [*lines, "Speed, results, and hangs that come only now and then."]
    if manifest.unselected:
        lines.append(f"{_counted(manifest.unselected, 'check')} that --only left out.")
    usable = [stack for stack in judgement.stacks if stack.verdict != "broken"]
    if skipped := list(dict.fromkeys(check.check for stack in usable for check in stack.skipped)):
        lines.append(f"Skipped on some or all stacks: {reasons.listed(skipped)}.")
    unsettled = [each.series.check for each in judgement.comparisons if each.open and not each.looks_worse]
    if extras := [check for check in dict.fromkeys(unsettled) if check in manifest.optional]:
        lines.append(
            f"A small slowdown in {reasons.listed(extras)}, which {manifest.profile} does not promise to find."
        )
    return [*lines, "Your own model, and hours of load."]


def warning(manifest: Manifest) -> str | None:
    """What must be said first about a run that did not put NCCL on separate GPUs."""
    if manifest.rehearsal:
        return (
            "No GPU was tested. This host has none, so this is a rehearsal on CPU with Gloo: it says nothing "
            "about NCCL or CUDA, and comparisons between stacks do not decide the exit code."
        )
    if manifest.device == "cpu" and manifest.source == "watch":
        return "No GPU was tested. The job ran on CPU, which says nothing about NCCL or CUDA."
    if manifest.device == "cpu":
        return "No GPU was tested. This run is on CPU with Gloo, and says nothing about NCCL or CUDA."
    if manifest.shared_gpu:
        return "The ranks share a GPU and talk over sockets. NCCL runs, but no timing is judged and no stack can pass."
    return None


def judged_warning(judgement: Judgement) -> str | None:
    if judgement.run.manifest.device == "cuda" and not judgement.gpu_tested:
        return "No GPU was tested: NCCL did not complete a collective between two ranks in this run."
    return warning(judgement.run.manifest)


def enough_budget_s(run: Run) -> float | None:
    """The --budget that would do, where the one given cut a promised check."""
    return max((skip.enough_budget_s for skip in run.skips.values() if skip.enough_budget_s), default=None)
