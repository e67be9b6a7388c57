"""Which pair of GPUs starts next, and on which stack. The pool runs the starts side by side."""

import statistics
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence, Set
from typing import NamedTuple

from stackproof.diagnose import nodes
from stackproof.judge import gpu_faults
from stackproof.planning import costs, links
from stackproof.planning.costs import Pace
from stackproof.planning.links import Link
from stackproof.planning.plan import Item
from stackproof.planning.settings import Settings
from stackproof.run.budget import Budget
from stackproof.run.gpu_guard import GpuGuard
from stackproof.run.requests import on_gpus
from stackproof.run.stack_runner import StackRunner
from stackproof.store import Trial, UnfitGpu
from stackproof.store.writer import RunWriter
from stackproof_suites.protocol import Outcome, Tags

# A link that has failed is retested on each stack until it has had so many starts, or so many failures.
RETESTED_STARTS = 20
RETESTED_FAILURES = 5
# Where more links than this have failed, it is seldom the links, and each gets fewer starts.
FEW_SUSPECTS = 3
RETESTED_STARTS_OF_MANY = 6
LEAD = 5  # two free GPUs may get this many starts ahead of other links. Then they wait for new partners
SLICE = 50  # where stacks take turns, one may get this many starts ahead of another
HOPELESS_AFTER = 8  # starts of a stack, none of which worked
MOST_TRIES_ALONE = 12
OVERDUE_FACTOR = 2


class PairStart(NamedTuple):
    runner: StackRunner
    link: Link


class PairStarts:
    """The starts on pairs of one run. Each stack goes through all links in turn.

    A stage sets `goal`, the starts that each stack must have when the stage ends. GPUs that would otherwise idle go on
    to `item.needed`, which is the run's whole count. `item.rounds` follows the stack that has had the fewest starts.
    """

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
        self.goal = 0
        self._runners = runners
        self._settings = settings
        self._writer = writer
        self._budget = budget
        self._guard = guard
        self._links = links.of_gpus(settings)
        self._names = [runners[0].gpu_name(number) for number in range(settings.gpu_count)]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._latest_s = [costs.launch_s(item.checks, settings, pace)]
        self._begun = Counter(self._as_start(runner, trial) for runner in runners for trial in self._trials(runner))
        self._totals = Counter({runner: len(self._trials(runner)) for runner in runners})
        self._failures: Counter[PairStart] = Counter()
        self._suspects: set[Link] = set()
        self._avoided: set[PairStart] = set()
        self._review()
        self._count_rounds()

    # What has happened so far.

    def _trials(self, runner: StackRunner) -> list[Trial]:
        return self._writer.run.of(runner.name, self.item.check.name)

    def _as_start(self, runner: StackRunner, trial: Trial) -> PairStart:
        first, second = (self._numbers.get(gpu, -1) for gpu in trial.pair)
        return PairStart(runner, (first, second))

    def _review(self) -> None:
        """Count the failures, and find the starts that are not to be made again."""
        run = self._writer.run
        self._failures = Counter(
            self._as_start(runner, trial)
            for runner in self._runners
            for trial in self._trials(runner)
            if trial.outcome is not Outcome.OK
        )
        failed_links = {start.link for start in self._failures}
        # A GPU that has failed with two partners may do so with all.
        partners = Counter(number for link in failed_links for number in link)
        self._suspects = {link for link in self._links if link in failed_links or max(partners[n] for n in link) > 1}
        blamed = gpu_faults.blamed(run)
        bad_nodes = {node for stack in run.entries for node in nodes.blamed(run, stack, nodes.SURVEY)}
        self._avoided = set()
        for link in self._links:
            ends = [self._names[number] for number in link]
            parts = [part for part in blamed if part.is_in(ends)]
            is_out = any(gpu.node in bad_nodes for gpu in ends) or any(part.failed_alone for part in parts)
            # A stack that has yet to try a blamed part may still clear it.
            stacks = {stack for part in parts for stack in part.stacks}
            self._avoided |= {PairStart(runner, link) for runner in self._runners if is_out or runner.name in stacks}

    def _going(self) -> list[StackRunner]:
        """Return the stacks that may have more starts."""
        going = []
        check = self.item.check
        for runner in self._runners:
            trials = self._trials(runner)
            hopeless = len(trials) >= HOPELESS_AFTER and not any(trial.outcome is Outcome.OK for trial in trials)
            if runner.can_run(check) and runner.hangs.worth_repeating(check.name) and not hopeless:
                going.append(runner)
        return going

    def _count_rounds(self) -> None:
        self.item.rounds = min((self._totals[runner] for runner in self._going()), default=self.item.rounds)

    def _possible(self, runner: StackRunner) -> list[PairStart]:
        return [start for link in self._links if (start := PairStart(runner, link)) not in self._avoided]

    def _is_retest(self, start: PairStart) -> bool:
        most = RETESTED_STARTS if len(self._suspects) <= FEW_SUSPECTS else RETESTED_STARTS_OF_MANY
        return start.link in self._suspects and self._begun[start] < most and self._failures[start] < RETESTED_FAILURES

    def _retests(self) -> list[PairStart]:
        starts = [PairStart(runner, link) for link in sorted(self._suspects) for runner in self._going()]
        return [start for start in starts if start not in self._avoided and self._is_retest(start)]

    def untried_links(self, runner: StackRunner) -> int:
        """Count the links that a stack could have started on and has not, unless the user gave a count."""
        if self.item.count_is_given or runner not in self._going():
            return 0
        return sum(not self._begun[start] for start in self._possible(runner))

    @property
    def has_cleared_the_links(self) -> bool:
        """Tell whether it is known by now which failures are the host's."""
        return self.item.rounds >= min(len(self._links), self.item.needed) and not self._retests()

    @property
    def overdue_s(self) -> float:
        """Return the time after which a start is no longer expected to end soon."""
        return OVERDUE_FACTOR * statistics.median(self._latest_s)

    # What comes next.

    def _affords_a_start(self) -> bool:
        promised = self.item.promised and self.item.rounds < self.item.needed
        cost_s = statistics.median(self._latest_s) / len(self._runners)
        return self.item.count_is_given or self._budget.allows(cost_s, promised)

    def _wanted(self, gpus_would_idle: bool) -> list[PairStart]:
        """Return the starts that may come next. A link that has failed is retested whatever the budget."""
        retests = self._retests()
        if not self._affords_a_start():
            return retests
        possible = [start for runner in self._going() for start in self._possible(runner)]
        must_try_every_link = self.goal >= len(self._links)
        untried = [start for start in possible if must_try_every_link and not self._begun[start]]
        # While those few links are busy, the other GPUs would idle. And their starts are the yardstick for a suspect.
        limit = max(self.goal, self.item.needed) if gpus_would_idle or untried or retests else self.goal
        return [*retests, *untried, *(start for start in possible if self._totals[start.runner] < limit)]

    def _in_this_turn(self, wanted: list[PairStart], running: Sequence[StackRunner]) -> list[PairStart]:
        """Where stacks take turns, keep the starts of one: the one that is awake, until it is a slice ahead."""
        if not (wanted and self._runners[0].supervisor.takes_turns):
            return wanted
        waiting = list(dict.fromkeys(start.runner for start in wanted))
        behind = min(waiting, key=self._totals.__getitem__)
        awake = [runner for runner in waiting if not runner.supervisor.resting]
        chosen = next((runner for runner in awake if self._totals[runner] < self._totals[behind] + SLICE), behind)
        if running and running[0] is not chosen:
            return []
        return [start for start in wanted if start.runner is chosen]

    def _urgency(self, start: PairStart) -> tuple[bool, bool, int, int]:
        """Sort links that are untried first, then retests, then the link and the stack with the fewest starts."""
        return self._begun[start] > 0, not self._is_retest(start), self._begun[start], self._totals[start.runner]

    def choose(
        self, running: Sequence[StackRunner], free: Set[int], free_soon: Set[int], gpus_would_idle: bool
    ) -> PairStart | None:
        """Return a start for the free GPUs, unless they had better wait for partners that are about to be free.

        Without that waiting, two GPUs that come free together would start with each other for ever.
        """
        wanted = sorted(self._in_this_turn(self._wanted(gpus_would_idle), running), key=self._urgency)
        least_among_the_free = min((self._begun[start] for start in wanted if free >= set(start.link)), default=0)
        set_aside: set[int] = set()  # for more urgent starts, which wait for one of their GPUs
        for start in wanted:
            gpus = set(start.link)
            if gpus & set_aside:
                continue
            if gpus <= free:
                return start
            begun = self._begun[start]
            is_urgent = not begun or self._is_retest(start) or begun + LEAD <= least_among_the_free
            if is_urgent and gpus <= free | free_soon:
                set_aside |= gpus
        return None

    # Running a start.

    def steps(self, start: PairStart) -> Generator[None, None, bool]:
        """Run a start, and yield whenever it waits. Tell whether it failed so that its GPUs had to be proved."""
        runner, link = start
        tags = Tags(self._totals[runner], overlapped=True, pair=list(link))
        was_a_retest = self._is_retest(start)
        self._begun[start] += 1
        self._totals[runner] += 1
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
        if was_a_retest or any(launch.failures for launch in launches):
            self._review()
        self._count_rounds()
        return harmed

    def _prove(self, start: PairStart) -> Iterator[None]:
        if self._settings.nodes == 1:
            gpus = [self._settings.gpus[number] for number in start.link]
            yield from self._guard.drain(start.runner, self.item.check.name, gpus)
        for number in start.link:
            yield from self._prove_alone(start.runner, number)

    def _prove_alone(self, culprit: StackRunner, number: int) -> Iterator[None]:
        """Try a GPU by itself until it works, or has failed more often than the stacks do elsewhere."""
        gpu = culprit.gpu_name(number)
        witnesses: list[str] = []
        while len(witnesses) < MOST_TRIES_ALONE:
            failed = yield from self._guard.try_alone(culprit, self.item.check.name, number)
            if not failed:
                return
            witnesses += failed
            if gpu_faults.fails_alone(self._writer.run, gpu, witnesses):
                self._writer.add(UnfitGpu(gpu=gpu, tries=len(witnesses)))
                return
        culprit.hangs.give_up(self.item.check.name)  # it fails nearly everywhere, and has shown enough
