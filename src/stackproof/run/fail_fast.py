"""--fail-fast: stops testing a candidate once a finding has settled its verdict."""

from collections.abc import Collection, Sequence

from stackproof.judge import shared, traits
from stackproof.judge.compare import Comparison
from stackproof.judge.reasons import Reason
from stackproof.judge.verdicts import Judgement, StackResult, judge
from stackproof.run.stack_runner import StackRunner
from stackproof.store import Run, SkipCause
from stackproof.system.progress import Progress
from stackproof_suites.protocol import Outcome


def _may_be_the_hosts(run: Run, stack: str, check: str) -> bool:
    baseline_fails = any(trial.outcome is not Outcome.OK for trial in run.of(run.baseline_of(stack), check))
    return baseline_fails or traits.of(run.manifest, check).on_pairs


def _is_confirmed(
    judgement: Judgement, stack: StackResult, reason: Reason, slower: Collection[tuple[str, str]], links_cleared: bool
) -> bool:
    """Tell whether a reason is a finding that gates, and that no later trial is expected to take back."""
    run = judgement.run
    if not (reason.is_finding and judgement.gates(stack, reason)):
        return False
    if not reason.check:
        return True
    if isinstance(reason.fact, Comparison):
        return (stack.name, reason.check) in slower
    if not links_cleared and _may_be_the_hosts(run, stack.name, reason.check):
        return False
    return not shared.may_prove_shared(run, stack.name, reason.check)


def stop_settled(
    run: Run,
    runners: Sequence[StackRunner],
    slower: Collection[tuple[str, str]],
    links_cleared: bool,
    progress: Progress,
) -> None:
    """Stop each candidate that has a confirmed finding, and the baseline with the last of them."""
    judgement = judge(run)
    going = {runner.name: runner for runner in runners if not runner.stopped}
    others = [stack for stack in judgement.stacks if not (stack.baseline or stack.entry.control)]
    candidates = others or judgement.stacks[:1]
    settled = 0
    for stack in candidates:
        confirmed = [
            reason for reason in stack.reasons if _is_confirmed(judgement, stack, reason, slower, links_cleared)
        ]
        settled += bool(confirmed)
        if confirmed and stack.name in going:
            where = f"a finding in {confirmed[0].check}" if confirmed[0].check else "a finding"
            going.pop(stack.name).stop_running_checks(SkipCause.FAIL_FAST, f"not run: --fail-fast stopped at {where}")
            progress.say(f"  {stack.name} has {where}, so --fail-fast tests it no further.", "red")
    if settled == len(candidates):
        for runner in going.values():
            runner.stop_running_checks(SkipCause.FAIL_FAST, "not run: --fail-fast had stopped every candidate")
