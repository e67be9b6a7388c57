"""Finds a watched job's ranks among its processes, whatever launched them."""

import glob
import os
import time
from typing import Dict, List, Optional, Tuple

from stackproof_suites.protocol import Observed, from_json
from stackproof_suites.system import procs
from stackproof_suites.watch.process import Process


def _likeliest_first(process: Process) -> Tuple[int, float]:
    """Order processes that share a rank's variables. The rank is the first Python process, or else the last of all."""
    if process.history.pid:
        return 0, process.began_t
    return 1, -process.pid


def _latest_job(joined: List[Process]) -> List[Process]:
    """Leave out the ranks of earlier jobs, after a restart or in a script that runs several."""
    newest_t = max((process.began_t for process in joined), default=0.0)
    earlier = [process for process in joined if not process.alive and process.alive_t < newest_t]
    later = [process for process in joined if process not in earlier]
    restarted = {process.rank for process in earlier} & {process.rank for process in later}
    return later if restarted else joined


class Job:
    """All the processes below this one."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.began_t = time.monotonic()
        self._processes: Dict[int, Process] = {}

    def update(self) -> None:
        """Catch up with the processes."""
        # In this order, or a process that starts between the two lines would be taken for one that has ended.
        with_events = {int(name[: -len(".events")]) for name in os.listdir(self.folder) if name.endswith(".events")}
        alive = set(procs.descendants(os.getpid()))
        # A search of /proc can miss a process whose parent ends meanwhile.
        alive.update(process.pid for process in self.alive() if process.was_found)
        for pid in sorted((alive | with_events) - set(self._processes)):
            self._processes[pid] = Process(self.folder, pid)
        for process in self.alive():
            process.update(process.pid in alive)
            if not process.alive:
                process.history.update()
                if not process.has_begun_to_join and not (process.given and process.history.error):
                    self._forget(process)

    def _forget(self, process: Process) -> None:
        del self._processes[process.pid]
        for path in glob.glob(glob.escape(process.stem) + ".*"):
            os.unlink(path)

    def alive(self) -> List[Process]:
        return [process for process in self._processes.values() if process.alive]

    def joined(self) -> List[Process]:
        """Return every process that has called init_process_group, in any job and whether or not it is alive."""
        return [process for process in self._processes.values() if process.has_begun_to_join]

    def ranks(self) -> List[Process]:
        """Return one process per rank, including the ranks that have not joined yet."""
        placed = [process for process in self._processes.values() if process.place]
        ranks = _latest_job([process for process in placed if process.has_begun_to_join])
        for process in sorted(placed, key=_likeliest_first):
            if not process.has_begun_to_join and all(other.rank != process.rank for other in ranks):
                ranks.append(process)
        return sorted(ranks, key=lambda process: process.rank)

    def ancestors(self, process: Process) -> List[Process]:
        """Return the processes of the job that are above this one, its parent first."""
        ancestors: List[Process] = []
        while process.parent in self._processes and self._processes[process.parent] not in ancestors:
            process = self._processes[process.parent]
            ancestors.append(process)
        return ancestors

    def joined_and_ancestors(self) -> List[Process]:
        """Return each process that has joined a job, followed by its launchers."""
        return [process for rank in self.joined() for process in (rank, *self.ancestors(rank))]

    def goes_on(self) -> bool:
        """Tell whether any of the job is left. A helper that outlives its ranks and their launchers does not count."""
        if not self.joined():
            return bool(self.alive())
        return any(process.alive for process in self.joined_and_ancestors())

    def timeout_s(self) -> Optional[float]:
        """The shortest of torch's timeouts in the ranks that are at work."""
        by_process = [process.history.said("timeout") for process in self.alive() if process.is_working]
        return min((events[-1]["seconds"] for events in by_process if events), default=None)

    def observed(self) -> Observed:
        events = [event for process in self._processes.values() for event in process.history.said("observed")]
        return from_json(Observed, events[0]["value"]) if events else Observed()
