"""Runs the hazards, which overlap on CPU because they mostly wait."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stackproof import plan
from stackproof.errors import HarnessFault
from stackproof.judge import rates
from stackproof.plan import Item
from stackproof.progress import Progress
from stackproof.run import deadlines
from stackproof.run.driver import HANGS_IN_A_ROW, Driver, request_for
from stackproof.run.session import POLL_S, Job
from stackproof.settings import Settings
from stackproof.store import Run

FIRST_TOP_UP = 10


@dataclass(frozen=True)
class Turn:
    driver: Driver
    item: Item
    number: int
    look: int = 0


class Pool:
    def __init__(
        self, drivers: Sequence[Driver], settings: Settings, run: Run, progress: Progress, left_s: Callable[[], float]
    ) -> None:
        self._drivers = drivers
        self._settings = settings
        self._run = run
        self._progress = progress
        self._left_s = left_s
        self._running: dict[Job, Turn] = {}

    def _share(self, turn: Turn) -> float:
        return 1 / plan.overlap(self._settings, turn.item.checks[0])

    def _wanted(self, turn: Turn) -> bool:
        driver, check = turn.driver, turn.item.checks[0]
        if self._run.resumed and any(trial.round == turn.number for trial in self._run.of(driver.name, check.name)):
            return False
        if not driver.can_run(check) or (driver.always_hangs(check) and not turn.look):
            return False
        worst_s = deadlines.for_hazards(driver.deadlines_s, driver.hazard_timeout_s)["work"]
        worst_s += (check.starts + 1) * driver.pace.start_s
        return turn.item.fixed or worst_s < self._left_s() * len(self._drivers)

    def _poll(self) -> None:
        time.sleep(2 * POLL_S)
        for job, turn in list(self._running.items()):
            if job not in self._running:
                continue
            try:
                turn.driver.collect(job)
            except HarnessFault as fault:
                self._running = {other: each for other, each in self._running.items() if each.driver is not turn.driver}
                turn.driver.recover(fault, turn.item.checks[0].name)
            else:
                if job.over:
                    del self._running[job]

    def _run_turns(self, turns: list[Turn]) -> None:
        queue = deque(turns)
        calm_at = 0.0
        while queue or self._running:
            # Only the waiting overlaps: ranks that compete for cores lose races that they would have won.
            busy = self._running and time.monotonic() < calm_at
            if not queue or busy or sum(map(self._share, [queue[0], *self._running.values()])) > 1.001:
                self._poll()
                continue
            turn = queue.popleft()
            if self._wanted(turn):
                check = turn.item.checks[0]
                self._progress.doing(f"hazards, {len(queue)} trials to go: {check.name} on {turn.driver.name}")
                request = request_for([check], self._settings, {"round": turn.number, "look": turn.look})
                self._running[turn.driver.submit([request])] = turn
                calm_at = time.monotonic() + check.starts * turn.driver.pace.start_s

    def _in_order(self, number: int) -> list[Driver]:
        return [self._drivers[place] for place in plan.turns(len(self._drivers), number)]

    def run_plan(self, items: Sequence[Item]) -> None:
        turns = [
            Turn(driver, item, number)
            for number in range(max(item.count for item in items))
            for item in items
            if number < item.count
            for driver in self._in_order(number)
        ]
        # Fresh interpreters go apart from the rest, whose timeouts must not run out for want of a core.
        for forked in (True, False):
            chosen = [turn for turn in turns if (turn.item.checks[0].launcher == "fork") == forked]
            # The first few trials end before the rest start, so that a check which always hangs can stop early.
            self._run_turns([turn for turn in chosen if turn.number < HANGS_IN_A_ROW])
            self._run_turns([turn for turn in chosen if turn.number >= HANGS_IN_A_ROW])

    def top_up(self, items: Sequence[Item]) -> None:
        """More trials on both sides wherever a candidate looks worse than the baseline."""
        baseline = self._run.manifest.stacks[0].name
        # A rehearsal's comparisons decide nothing, so one top-up is enough there.
        for look in range(1, 2 if self._settings.rehearsal else rates.LOOKS):
            turns = []
            for item in items:
                name = item.checks[0].name
                sides = [
                    d
                    for d in self._drivers
                    if d.name != baseline and rates.compare(self._run, d.name, name).looks_worse
                ]
                sides += [driver for driver in self._drivers if sides and driver.name == baseline]
                have = {d.name: sum(trial.look < look for trial in self._run.of(d.name, name)) for d in sides}
                target = max(FIRST_TOP_UP, 2 * min(have.values(), default=0))
                turns += [
                    Turn(d, item, n, look)
                    for n in range(target)
                    for d in self._in_order(n)
                    if n >= have.get(d.name, target)
                ]
            self._run_turns(sorted(turns, key=lambda turn: turn.number))
