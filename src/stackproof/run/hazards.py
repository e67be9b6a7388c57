"""Which hazard trials to run, and in which order. One that looks worse than on the baseline goes to the front."""

from collections.abc import Iterable, Sequence

from stackproof.judge import rates
from stackproof.planning import plan
from stackproof.planning.plan import Item, Pace
from stackproof.planning.settings import Settings
from stackproof.run.budget import Budget
from stackproof.run.pool import Pool, Turn
from stackproof.run.stack_runner import StackRunner
from stackproof.store import Run, Trial
from stackproof.system.progress import Progress

# Fresh trials a side of one hazard: those that may run over a profile's aim, and the most that it ever gets.
PROMISED_FRESH = 12
MOST_FRESH = 40
# On CPU, trials overlap and cost little, so a confirmation brings each side to this many at least.
LEAST_ON_CPU = 10
# For the time that is held back: a confirmation takes about this many trials, each of which may be a hang.
CONFIRMATION_LAUNCHES = 12


class Hazards:
    def __init__(
        self,
        items: Sequence[Item],
        runners: Sequence[StackRunner],
        settings: Settings,
        run: Run,
        progress: Progress,
        budget: Budget,
        pace: Pace,
    ) -> None:
        self.items = items
        self._runners = runners
        self._settings = settings
        self._run = run
        self._budget = budget
        self._pace = pace
        self._pool = Pool(settings, progress, self._wanted, self._when_done)
        self._fresh_when_begun: dict[Item, int] = {}
        self._last_confirmation = max((trial.look for trial in self._confirming_trials()), default=0)

    def _confirming_trials(self) -> Iterable[Trial]:
        for item in self.items:
            for runner in self._runners:
                yield from (trial for trial in self._run.of(runner.name, item.check.name) if trial.confirming)

    def _round_s(self, item: Item) -> float:
        return plan.round_s(item, self._settings, self._pace)

    def first_trials_s(self) -> float:
        """The time to hold back so that every hazard runs. It ends with the last, when the others have left."""
        last_s = max((self._launch_s(item) for item in self.items), default=0)
        return sum(self._round_s(item) * item.needed for item in self.items) + last_s

    def confirmation_s(self) -> float:
        """The same for confirming one hazard."""
        return CONFIRMATION_LAUNCHES * max(map(self._round_s, self.items), default=0)

    def all_trials_s(self) -> float:
        return sum(self._round_s(item) * item.wanted for item in self.items) + self.confirmation_s()

    def _launch_s(self, item: Item) -> float:
        """Per stack, though it is the whole run that waits for the launch."""
        return plan.launch_s(item.checks, self._settings, self._pace) / len(self._runners)

    def _turns(self, item: Item, numbers: range, runners: Sequence[StackRunner], confirmation: int = 0) -> list[Turn]:
        return [
            Turn(runners[place], item, number, confirmation)
            for number in numbers
            for place in plan.turns(len(runners), number)
        ]

    def _bring_to(self, rounds: dict[Item, int]) -> None:
        turns = []
        for item, count in rounds.items():
            turns += self._turns(item, range(item.rounds, count), self._runners)
            item.rounds = count
        self._pool.run(sorted(turns, key=lambda turn: turn.number))

    def run_needed(self) -> None:
        # On CPU the trials overlap, so a few more take little longer than one.
        on_cpu = not self._settings.gpus
        self._bring_to({item: max(item.needed, min(item.wanted, 2) if on_cpu else 1) for item in self.items})
        for item in self.items:
            if not any(self._run.of(runner.name, item.check.name) for runner in self._runners):
                item.rounds = 0

    def repeat(self, behind: Item) -> None:
        """More trials of this hazard and of all that have had as few, so that they can still run side by side."""
        alike = [item for item in self.items if item.rounds <= behind.rounds]
        more = 1 if self._settings.gpus else LEAST_ON_CPU
        self._bring_to({item: min(item.rounds + more, item.wanted) for item in alike})

    def confirm_the_rest(self) -> None:
        """What looks worse on a stack that already has a worse hazard, as far as the time allows."""
        for item in self.items:
            turns = self._confirmation(item, self._suspects(item))
            cost_s = len(turns) * self._round_s(item) / len(self._runners)
            if turns and (item.fixed or self._budget.allows(cost_s)):
                self._pool.run(self._begin(turns))

    def _suspects(self, item: Item) -> list[StackRunner]:
        candidates = [runner for runner in self._runners if self._run.baseline_of(runner.name) != runner.name]
        return [runner for runner in candidates if rates.compare(self._run, runner.name, item.check.name).looks_worse]

    def _decided(self, runner: StackRunner) -> bool:
        """Whether a hazard has already settled this stack's verdict."""
        for name in (item.check.name for item in self.items):
            found = rates.compare(self._run, runner.name, name)
            if found.change == "worse" and not runner.accepts(name, rates.VERDICTS[found.severity]):
                return True
        return False

    def _fresh(self, item: Item) -> int:
        sides = (self._run.of(runner.name, item.check.name) for runner in self._runners)
        return max(sum(trial.confirming for trial in trials) for trials in sides)

    def _affords_fresh(self, item: Item) -> bool:
        promised = item.promised and self._fresh(item) <= PROMISED_FRESH
        return item.fixed or self._budget.allows(self._launch_s(item), promised)

    def _when_done(self, item: Item) -> list[Turn]:
        undecided = [runner for runner in self._suspects(item) if not self._decided(runner)]
        return self._begin(self._confirmation(item, undecided))

    def _confirmation(self, item: Item, suspects: Sequence[StackRunner]) -> list[Turn]:
        """Fresh trials on these stacks and the baseline: enough to be significant, and at least as many as so far."""
        fresh = self._fresh(item)
        stalled = self._fresh_when_begun.get(item) == fresh  # the last one could add nothing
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
        return self._turns(item, range(count), sides, self._last_confirmation + 1)

    def _begin(self, turns: list[Turn]) -> list[Turn]:
        if turns:
            self._last_confirmation += 1
            self._fresh_when_begun[turns[0].item] = self._fresh(turns[0].item)
        return turns

    def _wanted(self, turn: Turn) -> bool:
        """Asked just before a trial would start."""
        runner, item, check = turn.runner, turn.item, turn.item.check
        if not runner.can_run(check):
            return False
        if turn.confirmation:
            return self._still_confirming(turn)
        done = any(
            trial.round == turn.number and not trial.confirming for trial in self._run.of(runner.name, check.name)
        )
        if done or runner.always_hangs(check):
            return False
        if turn.number == 0:
            return item.fixed or self._budget.allows_first(self._launch_s(item), item.promised, self._reserved_s(item))
        return item.fixed or self._budget.allows(2 * self._launch_s(item))  # a hang takes twice as long

    def _reserved_s(self, item: Item) -> float:
        """A hazard that was not promised must not raise a doubt that there is no time to settle."""
        compared = len(self._runners) > 1 and bool(self._settings.gpus)
        return self.confirmation_s() if compared and not item.promised else 0.0

    def _still_confirming(self, turn: Turn) -> bool:
        item, run = turn.item, self._run
        candidates = [runner.name for runner in self._runners if run.baseline_of(runner.name) != runner.name]
        changes = [rates.compare(run, name, item.check.name) for name in candidates]
        # It stops early only for want of a finding, which cannot raise the chance of a false one.
        hopeful = any(each.looks_worse or each.change == "worse" for each in changes)
        return hopeful and self._affords_fresh(item)
