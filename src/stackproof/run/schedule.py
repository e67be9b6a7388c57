"""Takes a run through the stages of its plan, as far as the budget allows, and says why a check was left out."""

import math
from collections.abc import Sequence

from stackproof.judge import job_trials
from stackproof.planning import plan
from stackproof.planning.plan import Item, Stage
from stackproof.planning.settings import Settings
from stackproof.report.words import tallies
from stackproof.run import refusals
from stackproof.run.budget import Budget
from stackproof.run.hazards import Hazards
from stackproof.run.rounds import Rounds
from stackproof.run.settling import Settler
from stackproof.run.stack_runner import HAZARD_ENV, StackRunner
from stackproof.store import Forecast, Note, Skip, SkipCause
from stackproof.store.writer import RunWriter
from stackproof.system import units
from stackproof.system.progress import Progress
from stackproof_suites.api.registry import Check

# When a larger budget is suggested, the time spent and the estimate of the rest are multiplied by these.
SPENT_MARGIN = 1.1
ESTIMATE_MARGIN = 1.75
# Running over the aim by less than this is not worth a word.
OVERRUN = 1.05


class Schedule:
    """The rounds of one run. All times are per stack, as in `Budget`."""

    def __init__(
        self, runners: Sequence[StackRunner], settings: Settings, writer: RunWriter, progress: Progress, began: float
    ) -> None:
        self._runners = runners
        self._settings = settings
        self._writer = writer
        self._progress = progress
        self._checks = [check for check in settings.checks if any(runner.can_run(check) for runner in runners)]
        self._items = plan.make(self._checks, settings)
        self._budget = Budget(settings, runners, began)
        self._rounds = Rounds(runners, settings, writer, progress, self._budget)
        self._first_pace = self._rounds.pace  # the rounds go on to refine theirs
        self._hazard_timeout_s = plan.hazard_timeout_s(settings, self._first_pace)
        self._settler = Settler(self._items, runners, settings, writer.run, self._rounds, self._budget)
        hazards = plan.hazards_among(self._items)
        self._hazards = Hazards(hazards, runners, settings, writer.run, progress, self._budget, self._first_pace)
        self._shown_tallies: dict[str, str] = {}  # by check

    def run(self) -> None:
        for runner in self._runners:
            runner.use_common_rules(self._hazard_timeout_s, fork_timed_starts=self._first_pace.can_fork)
        self._announce_the_forecast()
        for stage in Stage:
            self._run_stage(stage)
        self._explain_missing_checks()
        self._note_an_overrun()

    def _announce_the_forecast(self) -> None:
        settings = self._settings
        stacks = len(self._runners)
        items = plan.forecast(self._checks, settings, self._first_pace, self._budget.left_s, stacks)
        trials = {name: item.trials for item in items for name in item.names}
        seconds = stacks * sum(self._rounds.cost_s(item) * item.rounds for item in items)
        self._writer.add(Forecast(trials=trials, seconds=round(seconds, 1), largest_bytes=settings.largest_bytes))
        names = " | ".join(runner.name for runner in self._runners)
        estimate = f"about {units.show_seconds(seconds)}"
        if any(check.is_workload for check in self._checks):
            estimate += ", or less if your job ends sooner"
        self._progress.say(f"Running checks, {estimate}: {names}")

    def _run_stage(self, stage: Stage) -> None:
        goals = plan.goals(stage, self._items, self._settings)
        reserved_s = plan.reserved_s(stage, self._items, self._settings, self._first_pace, len(self._runners))
        match stage:
            case Stage.WORKLOADS:
                self._try_the_workloads(goals)
            case Stage.QUICK_ONCE:
                for item, rounds in goals.items():
                    self._bring_to(item, rounds)
            case Stage.QUICK_ROUNDS | Stage.OTHERS_ONCE:
                self._run_and_confirm(goals, with_rollbacks=stage is Stage.OTHERS_ONCE)
            case Stage.TIMINGS | Stage.LAST_TIMINGS:
                self._settle_timings(goals, reserved_s)
            case Stage.REPEATS:
                self._repeat(list(goals), reserved_s)
            case Stage.HAZARDS:
                self._run_hazards(goals)
            case Stage.LAST_REPEATS:
                self._hazards.confirm_the_rest()
                self._repeat(list(goals), reserved_s)

    def _bring_to(self, item: Item, target_rounds: int, reserved_s: float = 0.0) -> None:
        """Run an item until it has `target_rounds`, or the next round would not leave `reserved_s` of the budget."""
        if item.rounds >= target_rounds:
            return
        # A promised item may run over the aim, unless every candidate is already known to be slower.
        may_overrun = item.promised and not self._settler.all_are_slower()
        while item.rounds < target_rounds:
            cost_s = self._rounds.cost_s(item)
            has_run = item.rounds > 0
            if has_run:
                affordable = self._budget.allows(cost_s, may_overrun, reserved_s)
            else:
                affordable = self._budget.allows_first(cost_s, item.promised)
            if not (affordable or item.count_is_given):
                return
            self._rounds.next(item)

    def _try_the_workloads(self, goals: dict[Item, int]) -> None:
        for item, rounds in goals.items():
            name = item.check.name
            workload = self._settings.workloads[name]
            if not workload.for_s:
                limit = units.show_seconds(workload.limit_s(self._settings.budget))
                self._progress.say(f"Each launch of {name} has a time limit of {limit}. --for sets another.")
            self._bring_to(item, rounds)
            refusals.stop_if_it_never_starts(self._writer.run, name)

    def _run_and_confirm(self, goals: dict[Item, int], with_rollbacks: bool) -> None:
        for item, rounds in goals.items():
            self._bring_to(item, rounds)
            if with_rollbacks:
                self._rounds.try_rollbacks(item)
            self._settler.confirm(item)
            self._show_tallies([item])

    def _settle_timings(self, goals: dict[Item, int], reserved_s: float) -> None:
        for item, rounds in goals.items():
            self._bring_to(item, rounds, reserved_s)
            self._settler.confirm(item)
        for item in goals:
            self._settler.extend(item, reserved_s)

    def _affords_a_repeat(self, item: Item, reserved_s: float) -> bool:
        if not item.check.must_be_ok and item.rounds:  # a repeat must not raise a doubt that there is no time to settle
            reserved_s += self._hazards.confirmation_s()
        return self._budget.allows(self._rounds.cost_s(item), promised=False, reserved_s=reserved_s)

    def _repeat(self, items: Sequence[Item], reserved_s: float) -> None:
        """Spend the spare time on more rounds. Each is chosen anew, by the costs as they were last measured."""
        repeated = []
        while True:
            affordable = [item for item in items if self._affords_a_repeat(item, reserved_s)]
            chosen = plan.next_repeat(affordable, self._rounds.starts)
            if not chosen:
                break
            repeated.append(chosen)
            if chosen.check.must_be_ok:
                self._rounds.next(chosen)
            else:
                self._hazards.repeat(chosen)
        for item in dict.fromkeys(repeated):
            self._settler.confirm(item)
        self._show_tallies(items)

    def _run_hazards(self, goals: dict[Item, int]) -> None:
        self._hazards.run_first_trials(goals)
        self._show_tallies(list(goals))
        if any(item.rounds for item in goals):
            variables = ", ".join(f"{name}={value}" for name, value in HAZARD_ENV.items())
            text = f"Hazards ran with a torch timeout of {self._hazard_timeout_s:g} s and {variables}."
            self._writer.add(Note(text=text))

    def _show_tallies(self, items: Sequence[Item]) -> None:
        """Print a line for each check whose outcomes have changed since its last line."""
        for item in items:
            for name in item.names:
                by_stack = [job_trials.judged_trials(self._writer.run, runner.name, name) for runner in self._runners]
                line = f"  {name:<30} " + " | ".join(tallies.tally(trials) for trials in by_stack)
                if any(by_stack) and self._shown_tallies.get(name) != line:
                    self._shown_tallies[name] = line
                    self._progress.say(line)

    def _explain_missing_checks(self) -> None:
        """Record why each check without a trial has none."""
        for runner in self._runners:
            for check in self._settings.checks:
                if not self._writer.run.of(runner.name, check.name) and not runner.has_skipped(check.name):
                    self._explain_missing(runner, check)

    def _explain_missing(self, runner: StackRunner, check: Check) -> None:
        faulted = any(fault.stack == runner.name for fault in self._writer.run.faults)
        begun = any(item.rounds and check.name in item.names for item in self._items)
        if self._settings.leaves_out(check):
            reason = f"not run: the {self._settings.profile_name} profile leaves it out"
            runner.skip(check.name, SkipCause.PROFILE, reason)
        elif runner.stopped:
            runner.skip(check.name, *runner.stopped)
        elif faulted and begun:
            runner.skip(check.name, SkipCause.FAULT, "not run: the harness failed during it")
        else:
            self._writer.add(self._skip_for_budget(runner.name, check.name))

    def _skip_for_budget(self, stack: str, check: str) -> Skip:
        settings = self._settings
        reason = f"not run: it did not fit in the budget of {units.show_seconds(settings.budget_s)}"
        if check not in settings.promised:
            reason += f", and the {settings.profile_name} profile does not promise it"
            return Skip(stack=stack, check=check, cause=SkipCause.BUDGET, reason=reason)
        enough_s = self._budget_that_would_do_s()
        reason += f"; --budget {enough_s / 60:.0f}m would do"
        return Skip(stack=stack, check=check, cause=SkipCause.BUDGET, reason=reason, enough_budget_s=enough_s)

    def _budget_that_would_do_s(self) -> float:
        """Return what was spent plus what the promised checks still need, rounded up to whole minutes."""
        promised = [item for item in self._items if item.promised]
        lacking_s = sum(self._rounds.cost_s(item) * max(item.needed - item.rounds, 0) for item in promised)
        seconds = SPENT_MARGIN * max(self._budget.spent_s, self._settings.budget_s) + ESTIMATE_MARGIN * lacking_s
        return 60 * math.ceil(seconds / 60)

    def _note_an_overrun(self) -> None:
        settings = self._settings
        spent_s = self._budget.spent_s
        user_set_the_length = settings.budget or settings.trials or settings.rounds
        if user_set_the_length or spent_s <= OVERRUN * settings.budget_s:
            return
        text = (
            f"The run went over the {settings.profile_name} profile's {units.show_seconds(settings.budget_s)} "
            f"a stack, and took {units.show_seconds(spent_s)}, to keep its promise on this host. "
            "--budget sets a limit."
        )
        self._writer.add(Note(text=text))
        self._progress.say(text, "yellow")
