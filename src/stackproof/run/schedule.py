"""Takes a run through the stages of its plan, as far as the budget allows."""

from collections.abc import Sequence

from stackproof.judge import gpu_faults, job_trials
from stackproof.planning import costs, plan, stages
from stackproof.planning.plan import Item
from stackproof.planning.settings import Settings
from stackproof.planning.stages import Stage
from stackproof.report.words import estimates, hardware, tallies
from stackproof.run import fail_fast, interim, left_out, refusals
from stackproof.run.budget import Budget
from stackproof.run.gpu_guard import GpuGuard
from stackproof.run.hazards import Hazards
from stackproof.run.interim import Interim
from stackproof.run.pair_starts import PairStarts
from stackproof.run.pool import Pool
from stackproof.run.rounds import Rounds
from stackproof.run.settling import Settler
from stackproof.run.stack_runner import HAZARD_ENV, StackRunner
from stackproof.store import Forecast, Note, SkipCause
from stackproof.store.writer import RunWriter
from stackproof.system import units
from stackproof.system.progress import Progress

# Running over the aim by less than this is not worth a word.
OVERRUN = 1.05
PAIR_STARTS_AT_A_TIME = 100  # of those that only spare time pays for


class Schedule:
    """The rounds of one run. All times are per stack, as in `Budget`."""

    def __init__(
        self,
        runners: Sequence[StackRunner],
        settings: Settings,
        writer: RunWriter,
        progress: Progress,
        began: float,
        guard: GpuGuard | None,
        show: interim.Show | None = None,
    ) -> None:
        self._runners = runners
        self._settings = settings
        self._writer = writer
        self._progress = progress
        self._checks = [check for check in settings.checks if any(runner.can_run(check) for runner in runners)]
        self._items = plan.make(self._checks, settings)
        self._budget = Budget(settings, runners, began)
        self._rounds = Rounds(runners, settings, writer, progress, self._budget)
        self._first_pace = pace = self._rounds.pace  # the rounds go on to refine theirs
        self._hazard_timeout_s = costs.hazard_timeout_s(settings, pace)
        self._settler = Settler(self._items, runners, settings, writer.run, self._rounds, self._budget)
        self._pairs: PairStarts | None = None
        for item in self._items:
            if item.check.on_pairs and guard:
                self._pairs = PairStarts(item, runners, settings, writer, self._budget, guard, pace)
        self._pool = Pool(settings, writer.run, progress, self._pairs, self._after_a_launch_in_the_pool)
        hazards = stages.hazards_among(self._items)
        self._hazards = Hazards(hazards, runners, settings, writer.run, self._pool, self._budget, pace)
        self._interim = Interim(writer.run, show)
        self._items_at_an_end: list[Item] = []
        self._last_news = (0, False)
        self._shown_tallies: dict[str, str] = {}  # by check

    def run(self) -> None:
        for runner in self._runners:
            runner.use_common_rules(self._hazard_timeout_s, fork_timed_starts=self._first_pace.can_fork)
        self._announce_the_forecast()
        if not any(runner.healthy for runner in self._runners):
            self.test_the_links()
        for stage in Stage:
            if self._host_is_at_fault():
                break
            self._run_stage(stage)
        spent_s = max(self._budget.spent_s, self._settings.budget_s)
        enough_s = left_out.budget_that_would_do_s(self._items, spent_s, self._rounds.cost_s)
        for runner in self._runners:
            left_out.explain(runner, self._items, self._settings, self._writer, enough_s)
            if self._pairs and (untried := self._pairs.untried_links(runner)):
                left_out.explain_untried_links(runner.name, self._pairs.item, untried, self._writer, enough_s)
        self._note_an_overrun()

    def test_the_links(self) -> None:
        """Start on each pair of GPUs once. Where no stack starts on all GPUs, that may show which one is to blame."""
        goals = stages.goals(Stage.LINKS, self._items, self._settings)
        self._run_side_by_side({item: rounds for item, rounds in goals.items() if item.check.on_pairs})

    def _announce_the_forecast(self) -> None:
        settings = self._settings
        stacks = len(self._runners)
        items = stages.forecast(self._checks, settings, self._first_pace, self._budget.left_s, stacks)
        trials = {name: item.trials for item in items for name in item.names}
        ours = [item for item in items if not item.check.is_workload]
        seconds = stacks * sum(self._rounds.cost_s(item) * item.rounds for item in ours)
        launches = stacks * sum(item.rounds for item in items if item not in ours)
        known_s = None if launches else round(seconds, 1)
        self._writer.add(Forecast(trials=trials, seconds=known_s, largest_bytes=settings.largest_bytes))
        names = " | ".join(runner.name for runner in self._runners)
        self._progress.say(f"Running checks, {estimates.length(seconds, launches)}: {names}")

    def _host_is_at_fault(self) -> bool:
        """If a GPU or a link is at fault, finish the starts on the other pairs and stop. No stack can pass here."""
        bad = gpu_faults.blamed(self._writer.run)
        if not bad:
            return False
        self._progress.say(f"The host is at fault: {hardware.named(bad)}.", "red")
        if len(self._items) == 1:  # the user asked for these starts alone
            self._run_stage(Stage.PAIRS)
        for runner in self._runners:
            if not runner.stopped:
                runner.stop_running_checks(SkipCause.HOST, f"not run: the fault of {hardware.named(bad)} came first")
        return True

    def _links_are_cleared(self) -> bool:
        return not self._pairs or self._pairs.has_cleared_the_links

    def _after_a_launch(self) -> None:
        self._interim.keep_up()
        if self._settings.fail_fast and not self._all_have_stopped():
            slower = self._settler.shown_slower()
            fail_fast.stop_settled(self._writer.run, self._runners, slower, self._links_are_cleared(), self._progress)

    def _after_a_launch_in_the_pool(self) -> None:
        """Such a launch is not timed. So unless it failed, or cleared a link, the run need not be judged again."""
        news = (self._writer.run.failed_trials, self._links_are_cleared())
        if news == self._last_news:
            self._interim.keep_up()
        else:
            self._after_a_launch()
        self._last_news = news

    def _all_have_stopped(self) -> bool:
        return all(runner.stopped for runner in self._runners)

    def _run_stage(self, stage: Stage) -> None:
        goals = stages.goals(stage, self._items, self._settings)
        reserved_s = stages.reserved_s(stage, self._items, self._settings, self._first_pace, len(self._runners))
        match stage:
            case Stage.FIRST_LOOK:
                self._take_a_first_look(goals)
            case Stage.WORKLOADS:
                self._try_the_workloads(goals)
            case Stage.QUICK_ONCE:
                for item, rounds in goals.items():
                    self._bring_to(item, rounds)
            case Stage.QUICK_ROUNDS | Stage.OTHERS_ONCE:
                self._run_and_confirm(goals, with_rollbacks=stage is Stage.OTHERS_ONCE)
            case Stage.LINKS | Stage.SIDE_BY_SIDE | Stage.PAIRS:
                self._run_side_by_side(goals)
            case Stage.TIMINGS | Stage.LAST_TIMINGS:
                self._settle_timings(goals, reserved_s)
            case Stage.REPEATS:
                self._repeat(list(goals), reserved_s)
            case Stage.HAZARDS:
                self._run_hazards(goals)
                self._make_the_least_starts()
            case Stage.LAST_REPEATS:
                self._hazards.confirm_the_rest()
                self._repeat(list(goals), reserved_s)

    def _take_a_first_look(self, goals: dict[Item, int]) -> None:
        """Run one round of each of these, and show the provisional table after them or in time."""
        for item, rounds in goals.items():
            would_be_late = self._budget.spent_s + self._rounds.cost_s(item) > interim.FIRST_WITHIN_S
            if would_be_late and any(other.rounds for other in goals) and not self._interim.has_shown:
                self._interim.show()
            self._bring_to(item, rounds)
        more_will_run = any(item.rounds < item.wanted_rounds for item in self._items) and not self._all_have_stopped()
        if goals and more_will_run:
            self._interim.show()
        else:
            self._interim.show_soon()

    def _run_side_by_side(self, goals: dict[Item, int]) -> None:
        if self._pairs:
            self._pairs.goal = goals.get(self._pairs.item, 0)
        self._rounds.side_by_side({item: goals[item] for item in goals if not item.check.on_pairs}, self._pool)
        for item in goals:
            self._rounds.try_rollbacks(item)
            self._confirm(item)
        self._show_tallies(list(goals))

    def _bring_to(self, item: Item, target_rounds: int, reserved_s: float = 0.0) -> None:
        """Run an item until it has `target_rounds`, or the next round would not leave `reserved_s` of the budget."""
        if item.rounds >= target_rounds:
            return
        # A promised item may run over the aim, unless every candidate is already known to be slower.
        may_overrun = item.promised and not self._settler.all_are_slower()
        while item.rounds < target_rounds and not self._all_have_stopped():
            cost_s = self._rounds.cost_s(item)
            has_run = item.rounds > 0
            if has_run:
                affordable = self._budget.allows(cost_s, may_overrun, reserved_s)
            else:
                affordable = self._budget.allows_first(cost_s, item.promised)
            if not (affordable or item.count_is_given):
                return
            self._rounds.next(item)
            self._after_a_launch()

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
            self._confirm(item)
            self._show_tallies([item])

    def _settle_timings(self, goals: dict[Item, int], reserved_s: float) -> None:
        for item, rounds in goals.items():
            self._bring_to(item, rounds, reserved_s)
            self._confirm(item)
        for item in goals:
            self._settler.extend(item, reserved_s)
            self._after_a_launch()

    def _confirm(self, item: Item) -> None:
        self._settler.confirm(item)
        self._after_a_launch()

    def _affords_a_repeat(self, item: Item, reserved_s: float) -> bool:
        if not item.check.must_be_ok and item.rounds:  # a repeat must not raise a doubt that there is no time to settle
            reserved_s += self._hazards.confirmation_s()
        cost_s = self._rounds.cost_s(item)
        if item.check.must_be_ok and item.measured_s is None:  # in spare time, nothing may be running beside it
            cost_s /= costs.share(item.check, self._settings)
        return self._budget.allows(cost_s, promised=False, reserved_s=reserved_s)

    def _add_a_round(self, item: Item) -> None:
        if item.check.on_pairs:
            before = item.rounds
            self._run_side_by_side({item: min(before + PAIR_STARTS_AT_A_TIME, item.wanted)})
            if item.rounds == before:  # no pair is left that can start
                self._items_at_an_end.append(item)
        elif item.check.must_be_ok:
            self._rounds.next(item)
            self._after_a_launch()
        else:
            self._hazards.repeat(item)

    def _repeat(self, items: Sequence[Item], reserved_s: float) -> None:
        """Spend the spare time on more rounds. Each is chosen anew, by the costs as they were last measured."""
        repeated = []
        while not self._all_have_stopped():
            affordable = [
                item for item in items if item not in self._items_at_an_end and self._affords_a_repeat(item, reserved_s)
            ]
            chosen = stages.next_repeat(affordable, self._rounds.starts)
            if not chosen:
                break
            repeated.append(chosen)
            self._add_a_round(chosen)
        for item in dict.fromkeys(repeated):
            self._confirm(item)
        self._show_tallies(items)

    def _make_the_least_starts(self) -> None:
        """Starts on all ranks give way to those on pairs, but only so far."""
        for item in self._items:
            if self._pairs and item.check.plain_start and self._rounds.starts < stages.LEAST_STARTS:
                lacking = stages.LEAST_STARTS - self._rounds.starts
                self._bring_to(item, min(item.rounds + lacking, item.wanted_rounds))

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
