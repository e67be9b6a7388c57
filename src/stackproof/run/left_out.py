"""Records why each check that has no trial at the end of a run was left out."""

import math
from collections.abc import Callable, Sequence

from stackproof.planning.plan import Item
from stackproof.planning.settings import Settings
from stackproof.run.stack_runner import StackRunner
from stackproof.store import Skip, SkipCause
from stackproof.store.writer import RunWriter
from stackproof.system import units

# When a larger budget is suggested, the time spent and the estimate of the rest are multiplied by these.
SPENT_MARGIN = 1.1
ESTIMATE_MARGIN = 1.75


def budget_that_would_do_s(items: Sequence[Item], spent_s: float, round_s: Callable[[Item], float]) -> float:
    """Return what was spent plus what the promised checks still need, rounded up to whole minutes."""
    lacking_s = sum(round_s(item) * max(item.needed - item.rounds, 0) for item in items if item.promised)
    return 60 * math.ceil((SPENT_MARGIN * spent_s + ESTIMATE_MARGIN * lacking_s) / 60)


def _skip_for_budget(stack: str, check: str, settings: Settings, enough_s: float) -> Skip:
    reason = f"not run: it did not fit in the budget of {units.show_seconds(settings.budget_s)}"
    if check not in settings.promised:
        reason += f", and the {settings.profile_name} profile does not promise it"
        return Skip(stack=stack, check=check, cause=SkipCause.BUDGET, reason=reason)
    reason += f"; --budget {enough_s / 60:.0f}m would do"
    return Skip(stack=stack, check=check, cause=SkipCause.BUDGET, reason=reason, enough_budget_s=enough_s)


def explain(runner: StackRunner, items: Sequence[Item], settings: Settings, writer: RunWriter, enough_s: float) -> None:
    """Record a reason for each of this stack's checks. `enough_s` is the budget to suggest."""
    faulted = any(fault.stack == runner.name for fault in writer.run.faults)
    for check in settings.checks:
        if writer.run.of(runner.name, check.name) or runner.has_skipped(check.name):
            continue
        begun = any(item.rounds and check.name in item.names for item in items)
        if settings.leaves_out(check):
            runner.skip(check.name, SkipCause.PROFILE, f"not run: the {settings.profile_name} profile leaves it out")
        elif runner.stopped:
            runner.skip(check.name, *runner.stopped)
        elif faulted and begun:
            runner.skip(check.name, SkipCause.FAULT, "not run: the harness failed during it")
        else:
            writer.add(_skip_for_budget(runner.name, check.name, settings, enough_s))


def explain_untried_links(stack: str, item: Item, untried: int, writer: RunWriter, enough_s: float) -> None:
    """Record that the budget ended the starts on pairs before every link had had one."""
    if writer.run.of(stack, item.check.name):
        reason = (
            f"the budget ended before {untried} of the links had had a start; --budget {enough_s / 60:.0f}m would do"
        )
        writer.add(
            Skip(stack=stack, check=item.check.name, cause=SkipCause.BUDGET, reason=reason, enough_budget_s=enough_s)
        )
