"""One rank of a trial, as its runner sees it."""

import collections
import os
import re
import signal
import time
from typing import Deque, Optional

from stackproof_suites.api.registry import Json
from stackproof_suites.harness import events
from stackproof_suites.system import procs

KEPT_LINES = 500
# After such a line torch aborts on purpose: that is its way to raise on NCCL.
NCCL_FAILURE = re.compile(
    r"Watchdog caught collective operation timeout|Operation timed out after|Aborting process on rank"
    r"|watchdog got stuck for|NCCL error|nccl(?:Remote|System|Internal|UnhandledCuda)Error"
)


def stem(folder: str, index: int) -> str:
    return os.path.join(folder, f"slot-{index}")


class RankProcess:
    def __init__(self, folder: str, index: int, slot: Json, remote: bool) -> None:
        self.index = index
        self.remote = remote  # on another node, which relays its files and says when it is gone
        self.gone = False
        self.slot = slot
        self.stem = stem(folder, index)
        self.history = events.History(self.stem + ".events")
        self.child: Optional[int] = None  # set unless a launcher started it
        self.code: Optional[int] = None
        self.ended_t: Optional[float] = None
        self.log: Deque[str] = collections.deque(maxlen=KEPT_LINES)
        self.nccl_failure: Optional[Json] = None
        self._log = events.Tail(self.stem + ".log")

    @property
    def pid(self) -> Optional[int]:
        return None if self.remote else self.child or self.history.pid

    @property
    def counts(self) -> bool:
        """A rank that the check itself kills, stalls or parks says nothing about the stack."""
        return not self.history.excused

    def update(self) -> bool:
        """Catch up with the rank. True if it made progress."""
        progressed = False
        if self.ended_t is None:
            orphan_gone = self.child is None and self.pid is not None and procs.state(self.pid) == "gone"
            if self.code is not None or self.gone or orphan_gone:
                self.ended_t = time.monotonic()
                progressed = True
        for line in self._log.last_lines():
            self.log.append(line)
            if self.slot["device"] == "cuda" and not self.nccl_failure and NCCL_FAILURE.search(line):
                self.nccl_failure = {"t": time.monotonic(), "message": line.strip()}
                progressed = True  # the abort follows after torch's own delay
        return self.history.update() or progressed

    def outcome(self) -> str:
        if not self.counts:
            return "ok"
        if self.ended_t is None:
            return "hang"
        if self.history.error or (self.nccl_failure and self.code == -signal.SIGABRT):
            return "error"
        if self.code is None:  # its launcher took the status
            return "ok" if self.history.finished else "crash"
        if self.code < 0:
            return "crash"
        return "ok" if self.code == 0 and self.history.finished else "error"

    def failed_t(self) -> Optional[float]:
        if self.outcome() not in ("error", "crash"):
            return None
        failure = self.history.error or self.nccl_failure
        return failure["t"] if failure else self.ended_t

    def message(self) -> Optional[str]:
        failure = self.history.error or self.nccl_failure
        if failure:
            return str(failure["message"])[:2000]
        if self.outcome() not in ("error", "crash"):
            return None
        # After a fatal signal the last lines are faulthandler's dump.
        said = [line.strip() for line in self.log if "what():" in line or line.startswith("Fatal Python error")]
        said += list(self.log)[-1:]
        if self.code is None:
            how = "ended before it finished"
        else:
            how = f"killed by signal {-self.code}" if self.code < 0 else f"exit status {self.code}"
        return ": ".join([how, *said[:1]])[:2000]
