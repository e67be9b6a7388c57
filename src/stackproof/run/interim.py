"""When a run that is still going shows what it has found."""

import time
from collections.abc import Callable

from stackproof.store import Run

FIRST_WITHIN_S = 180.0  # for each stack
EVERY_S = 30.0
MOST_SHARE = 0.02  # of a run's time, since a report on many stacks takes seconds
Show = Callable[[Run], None]


class Interim:
    """The provisional results of one run. They are shown between launches, so that they disturb no timing."""

    def __init__(self, run: Run, show: Show | None) -> None:
        self._run = run
        self._show = show
        self._due_at: float | None = None
        self.has_shown = False

    def show(self) -> None:
        began = time.monotonic()
        if self._show:
            self._show(self._run)
        self.has_shown = True
        ended = time.monotonic()
        self._due_at = ended + max(EVERY_S, (ended - began) / MOST_SHARE)

    def show_soon(self) -> None:
        """Begin to follow a run that has nothing worth showing yet."""
        self._due_at = time.monotonic() + EVERY_S

    def keep_up(self) -> None:
        if self._due_at is not None and time.monotonic() >= self._due_at:
            self.show()
