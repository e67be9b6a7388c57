"""Runs hazard trials side by side, since they mostly wait: on GPUs of their own, or overlapping on CPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from stackproof.accelerators.nvidia import Gpu
from stackproof.errors import HarnessFault
from stackproof.planning import plan
from stackproof.planning.plan import Item
from stackproof.planning.settings import Settings
from stackproof.run.stack_runner import HANGS_IN_A_ROW, StackRunner, only_these, request_for
from stackproof.run.supervisor_client import POLL_S
from stackproof.system.progress import Progress
from stackproof_suites.protocol import Tags

LOOKAHEAD = 100  # turns; a soak queues thousands
OVERTAKEN = 4


@dataclass(frozen=True, eq=False)
class Turn:
    """One trial of a hazard on one stack."""

    runner: StackRunner
    item: Item
    number: int
    confirmation: int = 0  # which of the run's confirmations it belongs to, if any


@dataclass
class Running:
    steps: Iterator[None]
    gpus: list[Gpu]


class Pool:
    def __init__(
        self,
        settings: Settings,
        progress: Progress,
        wanted: Callable[[Turn], bool],
        when_done: Callable[[Item], list[Turn]],
    ) -> None:
        """`when_done` is called after an item's last trial, and gives the turns that must follow at once."""
        self._settings = settings
        self._progress = progress
        self._wanted = wanted
        self._when_done = when_done
        self._queue: list[Turn] = []
        self._running: dict[Turn, Running] = {}
        self._faults: dict[StackRunner, tuple[HarnessFault, str]] = {}
        self._calm_at = 0.0
        self._proved_in_part: Turn | None = None  # the last after which only some of the GPUs were proved

    def run(self, turns: Sequence[Turn]) -> None:
        self._queue = list(turns)
        while self._queue or self._running or self._faults:
            if self._faults and not self._running:  # a recovery proves all the GPUs, so they must be free
                runner, (fault, check) = self._faults.popitem()
                runner.recover(fault, check)
            elif turn := self._next():
                self._start(turn)
            else:
                time.sleep(2 * POLL_S)
                self._advance()
        # A few GPUs may not use the switch, and harm to that must not be charged to the next check.
        if last := self._proved_in_part:
            self._proved_in_part = None
            last.runner.after_kill(last.item.check.name)

    def _share(self, turn: Turn) -> float:
        if turn.runner.supervisor.takes_turns:  # another stack's trial would end this one's supervisors
            return 1
        return plan.hazard_share(turn.item.check, self._settings)

    def _next(self) -> Turn | None:
        """The turn that may start now, if any."""
        # On CPU only the waiting overlaps: ranks that compete for cores lose races that they would have won.
        if self._faults or (self._running and time.monotonic() < self._calm_at):
            return None
        room = 1.001 - sum(map(self._share, self._running))
        # The first few trials end before the rest start, so that a check which always hangs can stop early.
        early = {(turn.runner, turn.item) for turn in self._running if turn.number < HANGS_IN_A_ROW}
        # Where a stack must be started again for its turn, the one that is running takes those near the front first.
        front = sorted(self._queue[:OVERTAKEN], key=lambda turn: turn.runner.supervisor.resting)
        for turn in [*front, *self._queue[OVERTAKEN:LOOKAHEAD]]:
            waits = not turn.confirmation and turn.number >= HANGS_IN_A_ROW and (turn.runner, turn.item) in early
            if waits:
                continue
            if self._share(turn) <= room:
                return turn
            if self._settings.gpus:  # or narrow hazards would keep a wide one waiting to the end
                return None
        return None

    def _start(self, turn: Turn) -> None:
        self._queue.remove(turn)
        if not self._wanted(turn):
            self._ended(turn)
            return
        check, settings = turn.item.check, self._settings
        self._progress.doing(f"hazards, {len(self._queue)} trials to go: {check.name} on {turn.runner.name}")
        taken = [gpu for running in self._running.values() for gpu in running.gpus]
        gpus = [gpu for gpu in settings.gpus if gpu not in taken][: plan.hazard_gpus(check, settings)]
        self._running[turn] = Running(self._trial(turn, gpus), gpus)
        self._step(turn)
        if not settings.gpus:
            self._calm_at = time.monotonic() + check.starts * turn.runner.pace.start_s

    def _trial(self, turn: Turn, gpus: list[Gpu]) -> Iterator[None]:
        """Yields whenever it waits. Its GPUs go to no other trial until they are proved again."""
        runner = turn.runner
        check = turn.item.check
        tags = Tags(turn.number, turn.confirmation, confirming=bool(turn.confirmation))
        request = request_for([check], self._settings, tags, plan.hazard_ranks(check, self._settings))
        job = runner.submit([replace(request, env=only_these(gpus, self._settings))])
        launches = []
        while not job.over:
            yield
            launches += runner.collect(job)
        if any(launch.may_have_harmed_gpus for launch in launches):
            yield from runner.prove_gpus(runner, check.name, gpus)
            self._proved_in_part = turn if len(gpus) < len(self._settings.gpus) else None

    def _step(self, turn: Turn) -> None:
        try:
            next(self._running[turn].steps)
            return
        except StopIteration:
            pass
        except HarnessFault as fault:
            self._faults.setdefault(turn.runner, (fault, turn.item.check.name))
        del self._running[turn]
        self._ended(turn)

    def _advance(self) -> None:
        for turn in list(self._running):
            self._step(turn)

    def _ended(self, turn: Turn) -> None:
        if not any(other.item is turn.item for other in (*self._running, *self._queue)):
            self._queue[:0] = self._when_done(turn.item)
