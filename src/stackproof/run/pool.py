"""Runs hazard trials side by side, since they mostly wait: on GPUs of their own, or overlapping on CPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from stackproof.accelerators.nvidia import Gpu
from stackproof.errors import HarnessFault
from stackproof.planning import plan
from stackproof.planning.plan import Item
from stackproof.planning.settings import Settings
from stackproof.run.hangs import HANGS_IN_A_ROW
from stackproof.run.requests import only_these, request_for
from stackproof.run.stack_runner import StackRunner
from stackproof.run.supervisor_client import POLL_S
from stackproof.system.progress import Progress
from stackproof_suites.protocol import Tags

LOOKAHEAD = 100  # trials; a soak queues thousands
OVERTAKEN = 4  # so many trials at the front of the queue may change places


@dataclass(frozen=True, eq=False)
class QueuedTrial:
    """One trial of a hazard on one stack."""

    runner: StackRunner
    item: Item
    number: int
    confirmation: int = 0  # which of the run's confirmations it belongs to, if any


@dataclass
class Running:
    """A trial that is under way, and the GPUs that it holds."""

    steps: Iterator[None]
    gpus: list[Gpu]


class Pool:
    """A queue of hazard trials, which start as soon as there is room for them."""

    def __init__(
        self,
        settings: Settings,
        progress: Progress,
        wanted: Callable[[QueuedTrial], bool],
        when_done: Callable[[Item], list[QueuedTrial]],
    ) -> None:
        """Make an empty pool. After an item's last trial, `when_done` gives the trials that must follow at once."""
        self._settings = settings
        self._progress = progress
        self._wanted = wanted
        self._when_done = when_done
        self._queue: list[QueuedTrial] = []
        self._running: dict[QueuedTrial, Running] = {}
        self._faults: dict[StackRunner, tuple[HarnessFault, str]] = {}
        self._calm_at = 0.0  # on CPU, when the latest trial will have got through its start
        self._proved_in_part: QueuedTrial | None = None  # the last trial after which only some GPUs were proved

    def run(self, trials: Sequence[QueuedTrial]) -> None:
        self._queue = list(trials)
        while self._queue or self._running or self._faults:
            if self._faults and not self._running:  # a recovery proves all the GPUs, so they must be free
                runner, (fault, check) = self._faults.popitem()
                runner.recover(fault, check)
            elif trial := self._next():
                self._start(trial)
            else:
                time.sleep(2 * POLL_S)
                self._advance()
        # A few GPUs may not use the switch, and harm to that must not be charged to the next check.
        if last := self._proved_in_part:
            self._proved_in_part = None
            last.runner.after_kill(last.item.check.name)

    def _share(self, trial: QueuedTrial) -> float:
        if trial.runner.supervisor.takes_turns:  # another stack's trial would end this one's supervisors
            return 1
        return plan.hazard_share(trial.item.check, self._settings)

    def _next(self) -> QueuedTrial | None:
        """Return the trial that may start now, if any."""
        # On CPU only the waiting overlaps: ranks that compete for cores lose races that they would have won.
        if self._faults or (self._running and time.monotonic() < self._calm_at):
            return None
        room = 1.001 - sum(map(self._share, self._running))
        # The first few trials end before the rest start, so that a check which always hangs can stop early.
        early = {(trial.runner, trial.item) for trial in self._running if trial.number < HANGS_IN_A_ROW}
        # Where a stack must be started again for its turn, the one that is running takes those near the front first.
        front = sorted(self._queue[:OVERTAKEN], key=lambda trial: trial.runner.supervisor.resting)
        for trial in [*front, *self._queue[OVERTAKEN:LOOKAHEAD]]:
            waits = not trial.confirmation and trial.number >= HANGS_IN_A_ROW and (trial.runner, trial.item) in early
            if waits:
                continue
            if self._share(trial) <= room:
                return trial
            if self._settings.gpus:  # or narrow hazards would keep a wide one waiting to the end
                return None
        return None

    def _start(self, trial: QueuedTrial) -> None:
        self._queue.remove(trial)
        if not self._wanted(trial):
            self._ended(trial)
            return
        check, settings = trial.item.check, self._settings
        self._progress.doing(f"hazards, {len(self._queue)} trials to go: {check.name} on {trial.runner.name}")
        in_use = [gpu for running in self._running.values() for gpu in running.gpus]
        gpus = [gpu for gpu in settings.gpus if gpu not in in_use][: plan.hazard_gpus(check, settings)]
        self._running[trial] = Running(self._steps(trial, gpus), gpus)
        self._step(trial)
        if not settings.gpus:
            self._calm_at = time.monotonic() + check.starts * trial.runner.pace.start_s

    def _steps(self, trial: QueuedTrial, gpus: list[Gpu]) -> Iterator[None]:
        """Run a trial, and yield whenever it waits. Its GPUs go to no other trial until they are proved again."""
        runner = trial.runner
        check = trial.item.check
        tags = Tags(trial.number, trial.confirmation, confirming=bool(trial.confirmation))
        request = request_for([check], self._settings, tags, plan.hazard_ranks(check, self._settings))
        job = runner.submit([replace(request, env=only_these(gpus, self._settings))])
        launches = []
        while not job.over:
            yield
            launches += runner.collect(job)
        if any(launch.may_have_harmed_gpus for launch in launches):
            yield from runner.prove_gpus(check.name, gpus)
            self._proved_in_part = trial if len(gpus) < len(self._settings.gpus) else None

    def _step(self, trial: QueuedTrial) -> None:
        try:
            next(self._running[trial].steps)
            return
        except StopIteration:
            pass
        except HarnessFault as fault:
            self._faults.setdefault(trial.runner, (fault, trial.item.check.name))
        del self._running[trial]
        self._ended(trial)

    def _advance(self) -> None:
        for trial in list(self._running):
            self._step(trial)

    def _ended(self, trial: QueuedTrial) -> None:
        if not any(other.item is trial.item for other in (*self._running, *self._queue)):
            self._queue[:0] = self._when_done(trial.item)
