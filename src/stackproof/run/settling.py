"""Adds rounds where a timing looks worse than the baseline's, or is not yet shown to be as good."""

from collections.abc import Sequence

from stackproof.judge import acceptance, compare, launches, memory, sequential
from stackproof.judge.compare import Comparison
from stackproof.judge.enums import Verdict
from stackproof.planning.plan import Item
from stackproof.planning.settings import Settings
from stackproof.run.budget import Budget
from stackproof.run.rounds import Rounds
from stackproof.run.stack_runner import StackRunner
from stackproof.store import Run
from stackproof_suites.protocol import Timing

# Where timings on CPU are too noisy to settle anything, `quick` spends only this long per stack on trying.
CPU_SPARE_S = 10.0
CONFIRMATIONS_AT_ONCE = 3
MOST_MEMORY_ROUNDS = 4  # the most rounds that are added to settle a rise in memory


class Settler:
    """The extensions and confirmations of one run's timings and memory readings."""

    def __init__(
        self,
        items: Sequence[Item],
        runners: Sequence[StackRunner],
        settings: Settings,
        run: Run,
        rounds: Rounds,
        budget: Budget,
    ) -> None:
        self._items = items
        self._runners = runners
        self._settings = settings
        self._run = run
        self._rounds = rounds
        self._budget = budget
        self._timings = launches.Timings(run)
        self._spare_s = CPU_SPARE_S if settings.brief else float("inf")

    def _decides(self, item: Item) -> bool:
        timed = item.check.timing not in (Timing.NONE, Timing.REFERENCE)
        return timed and not self._settings.rehearsal and len(self._run.manifest.stacks) > 1

    def _compare(self) -> list[Comparison]:
        # Benchmarks that are still to run will tighten the correction, and a finding must hold then too.
        growing = any(item.check.runs_in_rounds and not item.rounds for item in self._items)
        return self._timings.comparisons(compare.PRIMARY_LIMIT if growing else 0)

    def _confirmation(self, item: Item) -> sequential.Step | None:
        return sequential.confirmation(self._compare(), item.names, self._run.baseline_of)

    def shown_slower(self) -> set[tuple[str, str]]:
        """Return the stacks and checks whose slowdown will hold, whatever is still to run."""
        return compare.shown_worse(self._compare())

    def all_are_slower(self) -> bool:
        """Tell whether a slowdown has already settled the verdict on every candidate."""
        run = self._run
        settled = set()
        for stack, check in self.shown_slower():
            if not acceptance.may_be_accepted(run, stack, check, Verdict.REGRESSES):
                settled.add(stack)
        candidates = {runner.name for runner in self._runners if run.baseline_of(runner.name) != runner.name}
        return bool(candidates) and candidates <= settled

    def _affords(self, item: Item, step: sequential.Step | None = None) -> bool:
        """Tell whether a round can be added. A count that the user gave allows it, so as never to hide a slowdown."""
        cost_s = self._rounds.cost_of_step_s(item, step) if step else self._rounds.cost_s(item) / item.per_round
        return item.count_is_given or self._budget.allows(cost_s, item.promised)

    def _looking_heavier(self, item: Item) -> set[str]:
        """Return the stacks on which this item seems to take more memory, with their baselines."""
        stacks = set()
        for runner in self._runners:
            if any(memory.unsettled(memory.uses(self._run, runner.name, name)) for name in item.names):
                stacks |= {runner.name, self._run.baseline_of(runner.name)}
        return stacks

    def _confirm_memory(self, item: Item) -> None:
        while item.additions < MOST_MEMORY_ROUNDS:
            stacks = self._looking_heavier(item)
            if not stacks or not self._affords(item):
                return
            item.additions += 1
            step = sequential.Step(frozenset(item.names), frozenset(stacks), rounds=1, confirmation=item.additions)
            self._rounds.added(item, step, item.additions)

    def confirm(self, item: Item) -> None:
        """If this item looks worse on some stack, settle that now: by its own rounds, and then by fresh ones."""
        if item.check.takes_readings:
            self._confirm_memory(item)
        if not self._decides(item):
            return
        for _ in range(CONFIRMATIONS_AT_ONCE):
            step = self._confirmation(item)
            if step and item.check.runs_in_rounds and item.rounds < item.needed:
                while item.rounds < item.needed and self._affords(item):
                    self._rounds.next(item)
                step = self._confirmation(item)
            if not step or not self._run_confirmation(item, step):
                return

    def _run_confirmation(self, item: Item, step: sequential.Step) -> bool:
        """Run fresh rounds until they are enough or have cleared the suspects. Tell whether the budget lasted."""
        for number in range(step.rounds):
            if not self._affords(item, step):
                return False
            if number == compare.LEAST_FRESH and not sequential.may_end_in_a_finding(self._compare(), step):
                break
            self._rounds.added(item, step, number)
        return True

    def extend(self, item: Item, reserved_s: float) -> None:
        """Add rounds while a slowdown is neither shown nor ruled out. A count that the user gave stands."""
        if item.count_is_given or item.rounds < item.needed or not self._decides(item):
            return
        while step := sequential.extension(self._compare(), item.names, item.additions + 1, self._run.baseline_of):
            cost_s = step.rounds * self._rounds.cost_of_step_s(item, step)
            # Without one extension, chance alone would leave a good stack undecided too often.
            # A start varies more, and gets up to the profile's timed starts.
            owed = 2 if item.check.plain_start and item.needed < self._settings.profile.timed_startups else 1
            promised = item.promised and step.extension <= owed and not self.all_are_slower()
            if cost_s > self._spare_s or not self._budget.allows(cost_s, promised, reserved_s):
                return
            self._spare_s -= cost_s
            item.additions = step.extension
            for number in range(step.rounds):
                self._rounds.added(item, step, number)
            self.confirm(item)
