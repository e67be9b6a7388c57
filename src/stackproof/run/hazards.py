"""Which hazard trials to run, and in which order. One that looks worse than on the baseline goes to the front."""

from collections.abc import Iterable, Sequence

from stackproof.judge import acceptance, rates
from stackproof.judge.enums import Change
from stackproof.planning import costs, plan, stages
from stackproof.planning.costs import Pace
from stackproof.planning.plan import Item
from stackproof.planning.settings import Settings
from stackproof.run.budget import Budget
from stackproof.run.pool import Pool, QueuedTrial
from stackproof.run.requests import Request, request_for
from stackproof.run.stack_runner import StackRunner
from stackproof.store import Run, Trial
from stackproof_suites.protocol import Tags

# Fresh trials a side of one hazard: those that may run over a profile's aim, and the most that it ever gets.
PROMISED_FRESH = 12
MOST_FRESH = 40
# On CPU, trials overlap and cost little, so a confirmation brings each side to this many at least.
LEAST_ON_CPU = 10


class Hazards:
    """The hazard trials of one run, and their confirmations."""

    def __init__(
        self,
        items: Sequence[Item],
        runners: Sequence[StackRunner],
        settings: Settings,
        run: Run,
        pool: Pool,
        budget: Budget,
        pace: Pace,
    ) -> None:
        self._items = items
        self._runners = runners
        self._settings = settings
        self._run = run
        self._budget = budget
        self._pace = pace
        self._pool = pool
        self._fresh_at_last_confirmation: dict[Item, int] = {}
        self._last_confirmation = max((trial.look for trial in self._confirming_trials()), default=0)

    def _confirming_trials(self) -> Iterable[Trial]:
        for item in self._items:
            for runner in self._runners:
                yield from (trial for trial in self._run.of(runner.name, item.check.name) if trial.confirming)

    def _round_s(self, item: Item) -> float:
        return plan.round_s(item, self._settings, self._pace)

    def confirmation_s(self) -> float:
        return stages.hazard_confirmation_s(self._items, self._settings, self._pace)

    def _launch_s(self, item: Item) -> float:
        """Return a launch's time as a share for each stack, since the whole run waits for it."""
        return costs.launch_s(item.checks, self._settings, self._pace) / len(self._runners)

    def _queued(
        self, item: Item, numbers: range, runners: Sequence[StackRunner], confirmation: int = 0
    ) -> list[QueuedTrial]:
        return [
            QueuedTrial(runners[place], item, number, confirmation)
            for number in numbers
            for place in plan.turns(len(runners), number)
        ]

    def _bring_to(self, rounds: dict[Item, int]) -> None:
        queue = []
        for item, count in rounds.items():
            queue += self._queued(item, range(item.rounds, count), self._runners)
            item.rounds = count
        self._pool.run(sorted(queue, key=lambda queued: queued.number), self)

    def run_first_trials(self, goals: dict[Item, int]) -> None:
        self._bring_to(goals)
        for item in self._items:
            if not any(self._run.of(runner.name, item.check.name) for runner in self._runners):
                item.rounds = 0

    def repeat(self, behind: Item) -> None:
        """Add trials of this hazard and of all that have had as few, so that they can still run side by side."""
        alike = [item for item in self._items if item.rounds <= behind.rounds]
        more = 1 if self._settings.gpus else LEAST_ON_CPU
        self._bring_to({item: min(item.rounds + more, item.wanted) for item in alike})

    def confirm_the_rest(self) -> None:
        """Confirm what looks worse on a stack that already has a worse hazard, as far as the time allows."""
        for item in self._items:
            queue = self._confirmation(item, self._suspects(item))
            cost_s = len(queue) * self._round_s(item) / len(self._runners)
            if queue and (item.count_is_given or self._budget.allows(cost_s)):
                self._pool.run(self._begin(queue), self)

    def _candidates(self) -> list[StackRunner]:
        return [runner for runner in self._runners if self._run.baseline_of(runner.name) != runner.name]

    def _suspects(self, item: Item) -> list[StackRunner]:
        name = item.check.name
        return [runner for runner in self._candidates() if rates.compare(self._run, runner.name, name).looks_worse]

    def _decided(self, runner: StackRunner) -> bool:
        """Tell whether a hazard has already settled this stack's verdict."""
        for item in self._items:
            by_rate = rates.compare(self._run, runner.name, item.check.name)
            if by_rate.change is not Change.WORSE:
                continue
            if not acceptance.may_be_accepted(
                self._run, runner.name, item.check.name, rates.VERDICTS[by_rate.severity]
            ):
                return True
        return False

    def _fresh_count(self, item: Item) -> int:
        sides = (self._run.of(runner.name, item.check.name) for runner in self._runners)
        return max(sum(trial.confirming for trial in trials) for trials in sides)

    def _affords_fresh(self, item: Item) -> bool:
        promised = item.promised and self._fresh_count(item) <= PROMISED_FRESH
        return item.count_is_given or self._budget.allows(self._launch_s(item), promised)

    def when_done(self, item: Item) -> list[QueuedTrial]:
        undecided = [runner for runner in self._suspects(item) if not self._decided(runner)]
        return self._begin(self._confirmation(item, undecided))

    def _confirmation(self, item: Item, suspects: Sequence[StackRunner]) -> list[QueuedTrial]:
        """Return fresh trials on these stacks and the baseline: enough to be significant, and no fewer than so far."""
        fresh = self._fresh_count(item)
        stalled = self._fresh_at_last_confirmation.get(item) == fresh  # that confirmation could add nothing
        # A rehearsal's comparisons decide nothing, so one confirmation is enough there.
        enough = fresh >= (1 if self._settings.rehearsal else MOST_FRESH)
        if not suspects or stalled or enough or not self._affords_fresh(item):
            return []
        trials = self._run.of(suspects[0].name, item.check.name)
        count = max(rates.trials_to_confirm(self._last_confirmation + 1, len(suspects)) - fresh, fresh)
        if not self._settings.gpus:
            count = max(count, LEAST_ON_CPU - len(trials))
        baselines = {self._run.baseline_of(runner.name) for runner in suspects}
        sides = [runner for runner in self._runners if runner in suspects or runner.name in baselines]
        return self._queued(item, range(count), sides, self._last_confirmation + 1)

    def _begin(self, queue: list[QueuedTrial]) -> list[QueuedTrial]:
        if queue:
            self._last_confirmation += 1
            self._fresh_at_last_confirmation[queue[0].item] = self._fresh_count(queue[0].item)
        return queue

    def request(self, trial: QueuedTrial) -> Request | None:
        tags = Tags(trial.number, trial.confirmation, confirming=bool(trial.confirmation))
        return request_for(trial.item.checks, self._settings, tags) if self._wanted(trial) else None

    def _wanted(self, queued: QueuedTrial) -> bool:
        """Tell whether a trial should still run. The pool asks just before it would start."""
        runner, item, check = queued.runner, queued.item, queued.item.check
        if not runner.can_run(check):
            return False
        if queued.confirmation:
            return self._still_confirming(queued)
        done = any(
            trial.round == queued.number and not trial.confirming for trial in self._run.of(runner.name, check.name)
        )
        if done or runner.hangs.always_hangs(check.name):
            return False
        if queued.number == 0:
            return item.count_is_given or self._budget.allows_first(
                self._launch_s(item), item.promised, self._reserved_s(item)
            )
        return item.count_is_given or self._budget.allows(2 * self._launch_s(item))  # a hang takes twice as long

    def _reserved_s(self, item: Item) -> float:
        """Return the time to leave, so that a hazard which was not promised raises no doubt that cannot be settled."""
        compared = len(self._runners) > 1 and bool(self._settings.gpus)
        return self.confirmation_s() if compared and not item.promised else 0.0

    def _still_confirming(self, queued: QueuedTrial) -> bool:
        item = queued.item
        changes = [rates.compare(self._run, runner.name, item.check.name) for runner in self._candidates()]
        # A confirmation stops early only for want of a finding, which cannot raise the chance of a false one.
        hopeful = any(by_rate.looks_worse or by_rate.change is Change.WORSE for by_rate in changes)
        return hopeful and self._affords_fresh(item)
