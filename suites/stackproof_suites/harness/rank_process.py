"""One rank of a launch, as seen from outside."""

import collections
import os
import signal
import time
from typing import Deque, Dict, Optional

from stackproof_suites.evidence import snapshot, watchdog
from stackproof_suites.protocol import GroupKind, GroupProgress, Outcome, PlacedSlot, ProcessState, RankSnapshot
from stackproof_suites.system import events, procs

KEPT_LINES = 500
MESSAGE_CHARACTERS = 2000


def stem(folder: str, index: int) -> str:
    """Return what the names of a rank's files begin with."""
    return os.path.join(folder, f"slot-{index}")


class RankProcess:
    def __init__(self, folder: str, index: int, slot: PlacedSlot, remote: bool) -> None:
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
        self._nccl_error: Optional[events.Error] = None
        self._log = events.Tail(self.stem + ".log")

    @property
    def pid(self) -> Optional[int]:
        if self.remote:
            return None
        return self.child or self.history.pid

    @property
    def is_judged(self) -> bool:
        """Whether the rank's fate says anything of the stack. It does not if the check kills, stalls or parks it."""
        return not self.history.excused

    @property
    def failed(self) -> bool:
        return self.outcome() in (Outcome.ERROR, Outcome.CRASH)

    def _has_ended(self) -> bool:
        if self.code is not None or self.gone:
            return True
        # A launcher's child is not ours to reap.
        return self.child is None and self.pid is not None and procs.state(self.pid) is ProcessState.GONE

    def update(self) -> bool:
        """Catch up with the rank, and tell whether it made progress."""
        progressed = False
        if self.ended_t is None and self._has_ended():
            self.ended_t = time.monotonic()
            progressed = True
        for line in self._log.last_lines():
            self.log.append(line)
            if self.slot.device == "cuda" and not self._nccl_error and watchdog.reports_a_failure(line):
                self._nccl_error = events.Error(time.monotonic(), line.strip())
                progressed = True  # the abort follows after torch's own delay
        pid_before = self.history.pid
        progressed |= self.history.update()
        if pid_before and self.history.pid != pid_before:  # a launcher has started the rank again
            self.ended_t = None
        return progressed

    def outcome(self) -> Outcome:
        if not self.is_judged:
            return Outcome.OK
        if self.ended_t is None:
            return Outcome.HANG
        if self.history.error or (self._nccl_error and self.code == -signal.SIGABRT):
            return Outcome.ERROR
        if self.code is None:  # the rank's launcher took its exit status
            return Outcome.OK if self.history.finished else Outcome.CRASH
        if self.code < 0:
            return Outcome.CRASH
        return Outcome.OK if self.code == 0 and self.history.finished else Outcome.ERROR

    @property
    def _error(self) -> Optional[events.Error]:
        return self.history.error or self._nccl_error

    def failed_t(self) -> Optional[float]:
        if not self.failed:
            return None
        return self._error.t if self._error else self.ended_t

    def _how_it_ended(self) -> str:
        if self.code is None:
            return "ended before it finished"
        if self.code < 0:
            return f"killed by signal {-self.code}"
        return f"exit status {self.code}"

    def message(self) -> Optional[str]:
        if self._error:
            return self._error.message[:MESSAGE_CHARACTERS]
        if not self.failed:
            return None
        # After a fatal signal the last lines are faulthandler's dump.
        reasons = [line.strip() for line in self.log if "what():" in line or line.startswith("Fatal Python error")]
        reasons += list(self.log)[-1:]
        return ": ".join([self._how_it_ended(), *reasons[:1]])[:MESSAGE_CHARACTERS]

    def _groups(self) -> Dict[str, GroupProgress]:
        kinds = {}
        for start, event in enumerate(self.history.said("joined")):
            kinds[event["group"]] = GroupKind.DEFAULT if start == 0 else GroupKind.RESTARTED
        groups = self.history.groups
        return {title: group._replace(kind=kinds.get(title, GroupKind.OTHER)) for title, group in groups.items()}

    def snapshot(self, began_t: float) -> RankSnapshot:
        """Return what can be told of the rank without disturbing it, except for its logs."""
        history = self.history
        pid = self.pid if self.ended_t is None else None
        return snapshot.begin(pid, self.outcome(), history.phase)._replace(
            rank=self.slot.rank,
            world=self.slot.world,
            job=self.slot.job,
            node=self.slot.host,
            groups=self._groups(),
            timeline=history.timeline(began_t),
            finished=history.finished,
            excused=history.excused,
            exit_code=self.code,
            failed_t=self.failed_t(),
            died_silently=self.outcome() is Outcome.CRASH or (self.failed and not self._error),
            message=self.message(),
        )
