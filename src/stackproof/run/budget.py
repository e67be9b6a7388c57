"""The time that a run has spent, and whether it can afford more."""

import time
from collections.abc import Sequence

from stackproof.planning.settings import Settings
from stackproof.run.stack_runner import StackRunner

SAFETY = 1.2


class Budget:
    """The time that each stack has. The user's --budget is a limit, and a profile's own time only an aim."""

    def __init__(self, settings: Settings, runners: Sequence[StackRunner], began: float) -> None:
        self._settings = settings
        self._runners = runners
        self._began = began

    @property
    def spent_s(self) -> float:
        """Return the time spent, without waits for a cluster or hangs, for which no stack's checks should be cut."""
        left_out_s = sum(runner.hangs.lost_s + runner.supervisor.queued_s for runner in self._runners)
        return (time.monotonic() - self._began - left_out_s) / len(self._runners)

    @property
    def left_s(self) -> float:
        return self._settings.budget_s - self.spent_s

    def allows(self, cost_s: float, promised: bool = False, reserved_s: float = 0.0) -> bool:
        """Tell whether this cost fits, with `reserved_s` to spare. What is promised may run over a profile's aim."""
        if promised and not self._settings.budget:
            return True
        return SAFETY * (cost_s + reserved_s) <= self.left_s

    def allows_first(self, cost_s: float, promised: bool, reserved_s: float = 0.0) -> bool:
        """Tell whether a first trial fits. Its cost is a guess, on which no promise should be broken."""
        return self.allows(cost_s / 2 if promised else cost_s, promised, reserved_s)
