"""Which pair of GPUs starts next, and on which stack. The pool runs the starts side by side."""

import statistics
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence, Set
from typing import NamedTuple

from stackproof.diagnose import nodes
from stackproof.judge import links as attribution
from stackproof.planning import costs, links
from stackproof.planning.costs import Pace
from stackproof.planning.links import Link
from stackproof.planning.plan import Item
from stackproof.planning.settings import Settings
from stackproof.run import gpu_guard
from stackproof.run.budget import Budget
from stackproof.run.gpu_guard import GpuGuard
from stackproof.run.requests import on_gpus
from stackproof.run.stack_runner import StackRunner
from stackproof.store import Trial, UnfitGpu
from stackproof.store.writer import RunWriter
from stackproof_suites.protocol import Outcome, Tags

# A link that has failed gets this many more starts than failures on each stack, to tell it from the stack.
RETESTS = 3
MOST_RETESTED = 10  # starts of such a link on one stack
LEAD = 5  # a free link may get this many starts ahead of others. Then its GPUs wait for new partners
HOPELESS_AFTER = 8  # starts of a stack, none of which worked
OVERDUE_FACTOR = 2


class PairStart(NamedTuple):
    runner: StackRunner
    link: Link


class PairStarts:
    """The starts on pairs of one run. Each stack goes through all links in turn."""

    def __init__(
        self,
        item: Item,
        runners: Sequence[StackRunner],
        settings: Settings,
        writer: RunWriter,
        budget: Budget,
        guard: GpuGuard,
        pace: Pace,
    ) -> None:
        self.item = item
        self.goal = 0  # the starts that each stack gets even if nothing else is running
        self._runners = runners
        self._settings = settings
        self._writer = writer
        self._budget = budget
        self._guard = guard
        self._links = links.of_gpus(settings)
        self._numbers = {runners[0].gpu_name(number): number for number in range(settings.gpu_count)}
        self._latest_s = [costs.launch_s(item.checks, settings, pace)]
        self._begun = {runner: Counter(map(self._link_of, self._trials(runner))) for runner in runners}
        self._failures: Counter[Link] = Counter()
        self._avoided: set[Link] = set()
        self._has_unexplained_gpus = False
        self._review()

    def _trials(self, runner: StackRunner) -> list[Trial]:
        return self._writer.run.of(runner.name, self.item.check.name)

    def _link_of(self, trial: Trial) -> Link:
        first, second = (self._numbers.get(gpu, -1) for gpu in trial.pair)
        return first, second

    def _review(self) -> None:
        """Count each link's failures, and find the links that are not to be used again."""
        run = self._writer.run
        failed = [trial for runner in self._runners for trial in self._trials(runner) if trial.outcome != Outcome.OK]
        self._failures = Counter(map(self._link_of, failed))
        blamed = attribution.blamed(run)
        unfit = {record.gpu for record in run.unfit_gpus}
        self._has_unexplained_gpus = bool(unfit - {part.gpus[0] for part in blamed if part.failed_alone})
        bad_nodes = {node for stack in run.entries for node in nodes.blamed(run, stack, nodes.SURVEY)}
        names = list(self._numbers)
        self._avoided = set()
        for link in self._links:
            ends = [names[number] for number in link]
            if any(part.is_in(ends) for part in blamed) or any(gpu in unfit or gpu.node in bad_nodes for gpu in ends):
                self._avoided.add(link)

    @property
    def overdue_s(self) -> float:
        """Return the time after which a start is no longer expected to end soon."""
        return OVERDUE_FACTOR * statistics.median(self._latest_s)

    def _goes_on(self, runner: StackRunner) -> bool:
        check = self.item.check
        trials = self._trials(runner)
        hopeless = len(trials) >= HOPELESS_AFTER and not any(trial.outcome is Outcome.OK for trial in trials)
        return runner.can_run(check) and runner.hangs.worth_repeating(check.name) and not hopeless

    def _is_retest(self, start: PairStart) -> bool:
        failures = self._failures[start.link]
        return bool(failures) and self._begun[start.runner][start.link] < min(failures + RETESTS, MOST_RETESTED)

    def _retests(self) -> list[PairStart]:
        suspects = [link for link in self._links if link in self._failures and link not in self._avoided]
        starts = [PairStart(runner, link) for link in suspects for runner in self._runners if self._goes_on(runner)]
        return list(filter(self._is_retest, starts))

    @property
    def has_cleared_the_links(self) -> bool:
        """Tell whether it is known by now which failures are the host's."""
        every_link_once = min(len(self._links), self.item.needed)
        return self.item.rounds >= every_link_once and not (self._retests() or self._has_unexplained_gpus)

    def _affords_a_start(self) -> bool:
        promised = self.item.promised and self.item.rounds < self.item.needed
        cost_s = statistics.median(self._latest_s) / len(self._runners)
        return self.item.count_is_given or self._budget.allows(cost_s, promised)

    def _wanted(self, runners: Sequence[StackRunner], gpus_would_idle: bool) -> list[PairStart]:
        """Return the starts that may come next. A link that has failed is retested whatever the budget."""
        retests = self._retests()
        wanted = [start for start in retests if start.runner in runners]
        if not self._affords_a_start():
            return wanted
        usable = [link for link in self._links if link not in self._avoided]
        starts = [PairStart(runner, link) for runner in filter(self._goes_on, runners) for link in usable]
        untried = [start for start in starts if not self._begun[start.runner][start.link]]
        if self.goal < len(self._links):
            untried = []
        # GPUs that would wait for those go ahead with later starts, which are also the yardstick for a suspect.
        goes_ahead = gpus_would_idle or untried or retests or self._has_unexplained_gpus
        limit = max(self.goal, self.item.needed) if goes_ahead else self.goal
        below_the_limit = {runner for runner in runners if self._begun[runner].total() < limit}
        return [*wanted, *untried, *(start for start in starts if start.runner in below_the_limit)]

    def turns(self, running: Sequence[StackRunner]) -> list[Sequence[StackRunner]]:
        """Return the sets of stacks whose starts may overlap, the preferred one first."""
        if not self._runners[0].supervisor.takes_turns:
            return [self._runners]
        if running:
            return [running[:1]]
        return [[runner] for runner in sorted(self._runners, key=lambda runner: runner.supervisor.resting)]

    def next(
        self, runners: Sequence[StackRunner], free: Set[int], free_soon: Set[int], gpus_would_idle: bool
    ) -> PairStart | None:
        """Return a start for the free GPUs, unless they had better wait for partners that are about to be free."""
        totals = {runner: begun.total() for runner, begun in self._begun.items()}

        def count(start: PairStart) -> int:
            return self._begun[start.runner][start.link]

        def urgency(start: PairStart) -> tuple[bool, bool, int, int]:
            return count(start) > 0, not self._is_retest(start), count(start), totals[start.runner]

        wanted = sorted(self._wanted(runners, gpus_would_idle), key=urgency)
        least_among_the_free = min((count(start) for start in wanted if free >= set(start.link)), default=0)
        available = set(free)
        awaited = set(free_soon)
        for start in wanted:
            gpus = set(start.link)
            if gpus <= available:
                return start
            is_behind = not count(start) or self._is_retest(start) or count(start) + LEAD <= least_among_the_free
            if is_behind and gpus <= available | awaited:
                available -= gpus
                awaited -= gpus
        return None

    def steps(self, start: PairStart) -> Generator[None, None, bool]:
        """Run a start, and yield whenever it waits. Tell whether it failed so that its GPUs had to be proved."""
        runner, link = start
        tags = Tags(self._begun[runner].total(), overlapped=True, pair=list(link))
        was_a_retest = self._is_retest(start)
        self._begun[runner][link] += 1
        began = time.monotonic()
        job = runner.submit([on_gpus(self.item.check, self._settings, link, tags)])
        launches = []
        while not job.over:
            yield
            launches += runner.collect(job)
        harmed = any(launch.may_have_harmed_gpus for launch in launches)
        if harmed:
            yield from self._prove(start)
        else:
            self._latest_s = [*self._latest_s[-len(self._links) :], time.monotonic() - began]
        if was_a_retest or self._has_unexplained_gpus or any(launch.failures for launch in launches):
            self._review()
        self.item.rounds = min(
            (self._begun[other].total() for other in self._runners if self._goes_on(other)), default=self.item.wanted
        )
        return harmed

    def _prove(self, start: PairStart) -> Iterator[None]:
        check = self.item.check.name
        if self._settings.nodes == 1:
            yield from self._guard.drain(start.runner, check, [self._settings.gpus[number] for number in start.link])
        for number in start.link:
            if not (yield from self._guard.works_alone(start.runner, check, number)):
                self._writer.add(UnfitGpu(gpu=start.runner.gpu_name(number), tries=gpu_guard.TRIES))
