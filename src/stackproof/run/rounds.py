"""Runs one round of a check, in which the stacks take turns, and learns what it costs."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from stackproof.judge.sequential import Step
from stackproof.planning import costs, plan, stages
from stackproof.planning.costs import Pace
from stackproof.planning.plan import Item
from stackproof.planning.settings import Settings, ladder
from stackproof.run import resume
from stackproof.run.budget import Budget
from stackproof.run.handover import Handover
from stackproof.run.pool import Pool, QueuedTrial
from stackproof.run.requests import Request, request_for
from stackproof.run.stack_runner import StackRunner
from stackproof.store.writer import RunWriter
from stackproof.system.progress import Progress
from stackproof_suites.protocol import Tags, Timing

# On CPU a start-up mostly waits. So after the first of a turn, trials overlap and only their outcome counts.
UNTIMED_LANES = 3


def _in_turn(runners: Sequence[StackRunner], item: Item, round_number: int) -> list[StackRunner]:
    """Return the stacks in this round's order. Where that decides nothing, one that must be restarted comes last."""
    order = [runners[place] for place in plan.turns(len(runners), round_number)]
    if any(check.timing is not Timing.NONE or check.hands_over for check in item.checks):
        return order
    return sorted(order, key=lambda runner: runner.supervisor.resting)


class Rounds:
    """The rounds of the checks that must be ok, and the pace that they have shown."""

    def __init__(
        self, runners: Sequence[StackRunner], settings: Settings, writer: RunWriter, progress: Progress, budget: Budget
    ) -> None:
        self._runners = runners
        self._settings = settings
        self._run = writer.run
        self._handover = Handover(runners, settings, writer)
        self._progress = progress
        self._budget = budget
        self.pace: Pace = costs.slowest([runner.pace for runner in runners])
        if not self.pace.start_s:  # every first start hung, so none was timed
            typical = costs.TYPICAL_PACE[settings.device]
            self.pace = replace(self.pace, start_s=typical.start_s, context_s=typical.context_s)

    def cost_s(self, item: Item) -> float:
        return plan.round_s(item, self._settings, self.pace)

    def cost_of_step_s(self, item: Item, step: Step) -> float:
        """Return what one added round costs, which has only some of the item's checks."""
        some = [check for check in item.checks if check.name in step.checks]
        part_s, whole_s = (costs.launch_s(checks, self._settings, self.pace) for checks in (some, item.checks))
        return self.cost_s(item) / item.per_round * (part_s / whole_s if whole_s else 1)

    @property
    def starts(self) -> int:
        """Return the starts of the stack that has had the most, as a stack that stopped early will get no more."""
        return max(len(self._run.starts[runner.name]) for runner in self._runners)

    def next(self, item: Item) -> None:
        """Run the next of the rounds that the profile or the user wants."""
        numbers = range(item.trials, min(item.trials + item.per_round, item.wanted))
        before_s = self._budget.spent_s
        tags = Tags(round=item.rounds)
        whole = self._round(item, item.names, self._runners, numbers, tags)
        item.rounds += 1
        if whole:
            self._learn(item, self._budget.spent_s - before_s)

    def added(self, item: Item, step: Step, number: int) -> None:
        """Run one of the rounds that settle a comparison, on just the checks and stacks that it concerns."""
        runners = [runner for runner in self._runners if runner.name in step.stacks]
        if sum(not runner.stopped for runner in runners) < 2:  # nothing is left to compare
            return
        # The field `look` holds the number of either kind of step, and `confirming` tells which.
        tags = Tags(number, look=step.confirmation or step.extension, confirming=step.confirmation is not None)
        self._round(item, step.checks, runners, range(1), tags)

    def side_by_side(self, goals: dict[Item, int], pool: Pool) -> None:
        """Bring items that take only some of the GPUs to these rounds, all at once."""
        queue = []
        for item, rounds in goals.items():
            self._handover.write_again(item.checks)
            for number in range(item.rounds, rounds):
                queue += [QueuedTrial(runner, item, number) for runner in self._runners]
        pool.run(queue, self)

    def request(self, trial: QueuedTrial) -> Request | None:
        """Return the launch of a queued trial, if the budget allows its round and the stack has yet to make it."""
        runner, item = trial.runner, trial.item
        if trial.number >= item.rounds:  # the round's first turn decides for all stacks
            cost_s = costs.launch_s(item.checks, self._settings, self.pace)
            if not (item.count_is_given or self._budget.allows_first(cost_s, item.promised)):
                return None
            item.rounds = trial.number + 1
        self._handover.before_turn(runner, item.checks)
        wanted = request_for(item.checks, self._settings, Tags(round=trial.number, overlapped=True))
        return next(iter(runner.runnable(resume.remaining(self._run, runner.name, [wanted]))), None)

    def when_done(self, item: Item) -> list[QueuedTrial]:
        return []

    def try_rollbacks(self, item: Item) -> None:
        """Have the baseline read what each candidate wrote in these checks, while there is time."""
        for candidate, check in self._handover.lacking_rollbacks(item.checks):
            if item.count_is_given or self._budget.allows(
                costs.launch_s([check], self._settings, self.pace), item.promised
            ):
                self._progress.doing(f"{check.name}, back from {candidate.name}")
                self._handover.roll_back(candidate, check)

    def _learn(self, item: Item, seconds: float) -> None:
        """Take what a round cost as the estimate of the next."""
        first = item.measured_s is None
        item.measured_s = seconds
        check = item.check
        if item.per_round > 1:
            return
        # These two correct the estimates of every check that has not run yet.
        if check.plain_start and self.pace.can_fork:
            self.pace = replace(self.pace, start_s=seconds)
        elif first and check.launcher == "cold" and check.starts == 1 and plan.is_a_start(check):
            self.pace = replace(self.pace, import_s=max(seconds - self.pace.start_s, self.pace.import_s))

    def _startup_ranks(self, item: Item, numbers: range, tags: Tags) -> list[int]:
        """Return how many ranks each of these trials of the plain start has."""
        most = self._settings.ranks
        counts = ladder(2, most, 2)
        if len(numbers) > 1 and not self._settings.gpus:  # the first is the timed trial, and the others overlap
            return [most, *(counts[(number - 1) % len(counts)] for number in numbers[1:])]
        # Only a start on all ranks counts towards the pooled rate, so smaller starts wait until there are enough.
        is_spare = self.starts >= stages.ENOUGH_STARTS and tags.round >= item.needed
        may_be_smaller = not tags.look and (item.count_is_given or is_spare)
        ranks = []
        for number in numbers:
            every_fourth = number % 4 == 3
            ranks.append(counts[number // 4 % len(counts)] if may_be_smaller and every_fourth else most)
        return ranks

    def _requests(self, item: Item, names: Collection[str], numbers: range, tags: Tags) -> list[Request]:
        settings = self._settings
        checks = [check for check in item.checks if check.name in names]
        if item.check.runs_on_each_shape:
            return [request_for(checks, settings, tags, *shape) for _ in numbers for shape in settings.shapes]
        if not item.check.plain_start:
            return [request_for(checks, settings, tags) for _ in numbers]
        requests = [request_for(checks, settings, tags, ranks) for ranks in self._startup_ranks(item, numbers, tags)]
        if not settings.gpus:
            requests[1:] = [replace(request, tags=tags._replace(overlapped=True)) for request in requests[1:]]
        return requests

    def _round(
        self, item: Item, names: Collection[str], runners: Sequence[StackRunner], numbers: range, tags: Tags
    ) -> bool:
        """Run a round. Tell whether it was whole and on all ranks, and so shows what the next will cost."""
        title = item.check.name if len(item.checks) == 1 else f"{item.check.group}/ ({len(names)} checks)"
        wanted = self._requests(item, names, numbers, tags)
        whole = not item.check.plain_start or wanted[0].ranks == self._settings.ranks
        for runner in _in_turn(runners, item, tags.round):
            self._progress.doing(f"{title}, round {tags.round + 1}: {runner.name}")
            self._handover.before_turn(runner, item.checks)
            requests = resume.remaining(self._run, runner.name, wanted)
            whole &= len(requests) == len(wanted)
            runner.run([request for request in requests if not request.tags.overlapped])
            runner.run([request for request in requests if request.tags.overlapped], UNTIMED_LANES)
        return whole
