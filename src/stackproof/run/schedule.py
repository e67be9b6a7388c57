"""The order in which a run spends its time: what the verdict needs, then what looks worse, then breadth and starts."""

import math
from collections.abc import Sequence

from stackproof.judge import job_trials
from stackproof.planning import plan
from stackproof.planning.plan import Item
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

# On what has been spent and on estimates of the rest, when a budget is named that would do.
SPENT_MARGIN = 1.1
ESTIMATE_MARGIN = 1.75
# Running over the aim by less than this is not worth a word.
OVERRUN = 1.05


class Schedule:
    def __init__(
        self, runners: Sequence[StackRunner], settings: Settings, writer: RunWriter, progress: Progress, began: float
    ) -> None:
        self._runners = runners
        self._settings = settings
        self._writer = writer
        self._progress = progress
        self._checks = [check for check in settings.checks if any(runner.can_run(check) for runner in runners)]
        self._items = plan.make(self._checks, settings)
        self._correct = [item for item in self._items if item.check.must_be_ok]
        self._budget = Budget(settings, runners, began)
        self._rounds = Rounds(runners, settings, writer, progress, self._budget)
        self._settler = Settler(self._items, runners, settings, writer.run, self._rounds, self._budget)
        hazards = [item for item in self._items if not item.check.must_be_ok]
        self._hazards = Hazards(hazards, runners, settings, writer.run, progress, self._budget, self._rounds.pace)
        self._said: dict[str, str] = {}

    def run(self) -> None:
        self._announce()
        self._try_the_workloads()
        self._run_quick_checks()
        self._run_each_once()
        self._settle_timings(reserved_s=self._hazards.first_trials_s())
        # A hazard may harm a GPU, so whatever is sure to fit runs before them.
        self._repeat(self._correct, reserved_s=self._hazards.all_trials_s())
        self._run_hazards()
        self._spend_the_rest()
        self._close()

    def _announce(self) -> None:
        settings, pace = self._settings, self._rounds.pace
        for runner in self._runners:
            runner.hazard_timeout_s = plan.hazard_timeout_s(settings, pace)
            runner.fork_timed_starts = pace.can_fork
        items = plan.forecast(self._checks, settings, pace, self._budget.left_s)
        trials = {name: item.trials for item in items for name in item.names}
        seconds = sum(self._rounds.cost_s(item) * item.rounds for item in items) * len(self._runners)
        self._writer.add(Forecast(trials=trials, seconds=round(seconds, 1), largest_bytes=settings.largest_bytes))
        names = " | ".join(runner.name for runner in self._runners)
        self._progress.say(f"Running checks, about {units.show_seconds(seconds)}: {names}")

    def _bring_to(self, item: Item, rounds: int, reserved_s: float = 0.0) -> None:
        # Further rounds serve only to compare, so once the verdicts are in they no longer run over the aim.
        owed = item.promised and item.rounds < rounds and not self._settler.all_are_slower()
        while item.rounds < rounds:
            cost_s = self._rounds.cost_s(item)
            if item.rounds:
                affordable = self._budget.allows(cost_s, owed, reserved_s)
            else:
                affordable = self._budget.allows_first(cost_s, item.promised)
            if not (affordable or item.fixed):
                return
            self._rounds.next(item)

    def _say_the_limit(self, check: str) -> None:
        workload = self._settings.workloads[check]
        if not workload.for_s:
            limit = units.show_seconds(workload.limit_s(self._settings.budget))
            self._progress.say(f"Each launch of {check} has a time limit of {limit}. --for sets another.")

    def _try_the_workloads(self) -> None:
        """Before all else, so that a command which cannot count stops the run at once."""
        for item in self._correct:
            if item.check.is_workload:
                self._say_the_limit(item.check.name)
                self._bring_to(item, 1)
                refusals.stop_if_it_never_starts(self._writer.run, item.check.name)

    def _run_quick_checks(self) -> None:
        quick = [item for item in self._correct if item.check.in_quick]
        for item in quick:
            self._bring_to(item, 1)
        for item in reversed(quick):  # the all-reduce's rounds first, as each of them is a start too
            self._bring_to(item, item.needed if item.fixed else min(item.needed, plan.NEEDED_ROUNDS))
            self._settler.confirm(item)
            self._say([item])

    def _run_each_once(self) -> None:
        for item in self._correct:
            if not item.check.in_quick:
                self._bring_to(item, item.needed if item.fixed else 1)
                self._rounds.try_rollbacks(item)
                self._settler.confirm(item)
                self._say([item])

    def _settle_timings(self, reserved_s: float) -> None:
        compared = [item for item in self._correct if item.needed > 1 and item.rounds]
        for item in compared:
            self._bring_to(item, item.needed, reserved_s)
            self._settler.confirm(item)
        for item in compared:
            self._settler.narrow(item, reserved_s)

    def _fits(self, item: Item, reserved_s: float) -> bool:
        if not item.check.must_be_ok and item.rounds:  # a repeat must not raise a doubt that there is no time to settle
            reserved_s += self._hazards.confirmation_s()
        return self._budget.allows(self._rounds.cost_s(item), False, reserved_s)

    def _repeat(self, items: Sequence[Item], reserved_s: float = 0.0) -> None:
        """Plans anew after every round, from the costs as they were last measured."""
        repeated = []
        while True:
            item = plan.next_repeat((item for item in items if self._fits(item, reserved_s)), self._rounds.starts)
            if not item:
                break
            repeated.append(item)
            if not item.check.must_be_ok:
                self._hazards.repeat(item)
            else:
                self._rounds.next(item)
        for item in dict.fromkeys(repeated):
            self._settler.confirm(item)
        self._say(self._correct)

    def _run_hazards(self) -> None:
        self._hazards.run_needed()
        self._say(self._hazards.items)
        if any(item.rounds for item in self._hazards.items):
            variables = ", ".join(f"{name}={value}" for name, value in HAZARD_ENV.items())
            timeout_s = self._runners[0].hazard_timeout_s
            self._writer.add(Note(text=f"Hazards ran with a torch timeout of {timeout_s:g} s and {variables}."))

    def _spend_the_rest(self) -> None:
        self._settle_timings(reserved_s=0)
        self._hazards.confirm_the_rest()
        self._repeat(self._items)
        self._say(self._hazards.items)

    def _say(self, items: Sequence[Item]) -> None:
        for name in (name for item in items for name in item.names):
            trials = [job_trials.judged_trials(self._writer.run, runner.name, name) for runner in self._runners]
            line = f"  {name:<30} " + " | ".join(tallies.tally(each) for each in trials)
            if any(trials) and self._said.get(name) != line:
                self._said[name] = line
                self._progress.say(line)

    def _budget_that_would_do_s(self) -> float:
        """In whole minutes: what was spent, and the rounds that the promised checks still need."""
        promised = [item for item in self._items if item.promised]
        lacking_s = sum(self._rounds.cost_s(item) * max(item.needed - item.rounds, 0) for item in promised)
        seconds = SPENT_MARGIN * max(self._budget.spent_s, self._settings.budget_s) + ESTIMATE_MARGIN * lacking_s
        return 60 * math.ceil(seconds / 60)

    def _cut(self, stack: str, check: str) -> Skip:
        settings = self._settings
        reason = f"not run: it did not fit in the budget of {units.show_seconds(settings.budget_s)}"
        if check not in settings.promised:
            reason += f", and the {settings.profile_name} profile does not promise it"
            return Skip(stack=stack, check=check, cause=SkipCause.BUDGET, reason=reason)
        enough_s = self._budget_that_would_do_s()
        reason += f"; --budget {enough_s / 60:.0f}m would do"
        return Skip(stack=stack, check=check, cause=SkipCause.BUDGET, reason=reason, enough_budget_s=enough_s)

    def _close(self) -> None:
        """Say why each check without a trial has none, and whether the run went over its aim."""
        run, settings = self._writer.run, self._settings
        begun = {name for item in self._items if item.rounds for name in item.names}
        for runner in self._runners:
            faulted = any(fault.stack == runner.name for fault in run.faults)
            for check in settings.checks:
                if run.of(runner.name, check.name) or check.name in runner.skipped:
                    continue
                if settings.leaves_out(check):
                    reason = f"not run: the {settings.profile_name} profile leaves it out"
                    runner.skip(check.name, SkipCause.PROFILE, reason)
                elif runner.stopped:
                    runner.skip(check.name, *runner.stopped)
                elif faulted and check.name in begun:
                    runner.skip(check.name, SkipCause.FAULT, "not run: the harness failed during it")
                else:
                    self._writer.add(self._cut(runner.name, check.name))
        spent_s = self._budget.spent_s
        if spent_s > OVERRUN * settings.budget_s and not (settings.budget or settings.trials or settings.rounds):
            text = (
                f"The run went over the {settings.profile_name} profile's {units.show_seconds(settings.budget_s)} "
                f"a stack, and took {units.show_seconds(spent_s)}, to keep its promise on this host. "
                "--budget sets a limit."
            )
            self._writer.add(Note(text=text))
            self._progress.say(text, "yellow")
