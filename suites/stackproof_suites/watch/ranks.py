"""Finds a watched job's ranks among its processes, whatever launched them, and takes their evidence."""

import contextlib
import glob
import os
import time
from typing import Callable, Dict, List, NamedTuple, Optional, Tuple

from stackproof_suites.evidence import snapshot
from stackproof_suites.protocol import (
    Evidence,
    GroupProgress,
    Observed,
    Outcome,
    Phase,
    ProcessState,
    RankSnapshot,
    from_json,
)
from stackproof_suites.system import events, files, procs
from stackproof_suites.watch.tracker import SLOT, STACK_SIGNAL

# Those of torchrun, Horovod, Open MPI, MPICH and Slurm.
PLACE_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
MOST_OTHERS = 16
MOST_SITES = 200


class Place(NamedTuple):
    """Who a process is in its job."""

    rank: int
    world: Optional[int]


def _place_in_environment(pid: int) -> Optional[Place]:
    env = {}
    for entry in procs.read(pid, "environ").split("\0"):
        name, _, value = entry.partition("=")
        env[name] = value
    for rank, size in PLACE_VARIABLES:
        # Inside an allocation everything inherits Slurm's variables, ranks or not.
        inherited = rank == "SLURM_PROCID" and env.get(rank) == os.environ.get(rank)
        if env.get(rank, "").isdigit() and not inherited:
            return Place(int(env[rank]), int(env[size]) if env.get(size, "").isdigit() else None)
    return None


class Process:
    """One process of the job, which may or may not be a rank."""

    def __init__(self, folder: str, pid: int) -> None:
        self.pid = pid
        self.stem = os.path.join(folder, str(pid))
        self.history = events.History(self.stem + ".events")
        self.began_t = self.alive_t = self.moved_t = time.monotonic()
        self.alive = True
        self.program = ""
        self.given: Optional[Place] = None  # by its launcher's variables
        self.position: object = None  # changes whenever it makes a call or enters a phase

    @property
    def has_begun_to_join(self) -> bool:
        return bool(self.history.said("place"))

    @property
    def backends(self) -> List[str]:
        """Of the jobs that it has joined."""
        return [event["backend"] for event in self.history.said("place") if event.get("backend")]

    @property
    def place(self) -> Optional[Place]:
        said = self.history.said("place")
        if said and said[-1]["rank"] is not None:
            return Place(said[-1]["rank"], said[-1]["world_size"])
        return self.given

    @property
    def rank(self) -> int:
        assert self.place
        return self.place.rank

    def update(self, alive: bool) -> None:
        self.history.update()
        position = (len(self.history.marks), self._counts()) if self.has_begun_to_join else None
        if position != self.position:
            self.position = position
            self.moved_t = time.monotonic()
        self.alive = alive and procs.state(self.pid) is not ProcessState.GONE
        if not self.alive:
            return
        self.alive_t = time.monotonic()
        program = procs.read(self.pid, "comm").strip()
        if program != self.program or self.alive_t - self.began_t < 2:  # it may have become another program
            self.program = program
            self.given = _place_in_environment(self.pid) or self.given

    def _counts(self) -> bytes:
        with contextlib.suppress(OSError), open(self.stem + ".counts", "rb") as stream:
            return stream.read((len(self.history.said("counter")) + 1) * SLOT.size)
        return b""

    def _groups(self) -> Dict[str, GroupProgress]:
        counts = self._counts()
        calls = {call["number"]: call for call in self.history.said("call")}
        found = {}
        for counter in self.history.said("counter"):
            entered, returned, number = SLOT.unpack_from(counts, counter["slot"] * SLOT.size)
            call = calls.get(number, {"op": "a collective", "site": None})
            progress = GroupProgress(counter["members"], call["op"], entered, returned, returned, call["site"])
            found[counter["group"]] = progress
        return found

    def _phase(self) -> Phase:
        if self.history.finished and not self.history.error:
            return Phase.TEARDOWN
        return self.history.phase if self.history.pid else Phase.WORK  # without a pid, it is not Python

    def snapshot(self, job_began_t: float, first_error_t: Optional[float]) -> RankSnapshot:
        history = self.history
        taken = RankSnapshot(
            rank=self.place.rank if self.place else None,
            world=self.place.world if self.place else None,
            outcome=Outcome.HANG if self.alive else Outcome.OK,
            phase=self._phase(),
            state=procs.state(self.pid if self.alive else None),
            wchan=procs.read(self.pid, "wchan") if self.alive else "",
            groups=self._groups(),
            timeline=history.timeline(job_began_t)._replace(last_s=round(self.moved_t - job_began_t, 4)),
            nccl_log=files.tail(self.stem + ".nccl"),
            pid=self.pid,
            program=self.program,
            joined=bool(self.backends) or not self.has_begun_to_join,
            sites=[call["site"] for call in history.said("call")][:MOST_SITES],
        )
        if history.error:
            outcome = Outcome.HANG if self.alive else Outcome.ERROR
            return taken._replace(outcome=outcome, failed_t=history.error.t, message=history.error.message)
        finished = history.finished or (not self.alive and history.phase is Phase.TEARDOWN)
        # A launcher ends the other ranks once one has failed, and that is not their failure.
        outlived = first_error_t is not None and self.alive_t > first_error_t
        if self.alive or finished or outlived:
            return taken._replace(finished=finished, outlived=outlived)
        message = "it was killed, or crashed"
        return taken._replace(outcome=Outcome.CRASH, failed_t=self.alive_t, died_silently=True, message=message)


def _really_done(rank: RankSnapshot, name: str, ranks: List[RankSnapshot], asynchronous: bool) -> int:
    """A call that has returned may only be queued. It cannot be done before every member has made it."""
    own = rank.groups[name]
    members = own.members or []
    peers = [other.groups.get(name, GroupProgress(None)) for other in ranks if other.rank in members]
    done = min([own.done, *(peer.entered for peer in peers)])
    if not asynchronous or rank.state is ProcessState.GONE:
        return done
    level = [peer for peer in peers if peer.entered == own.entered and peer.members is not None]
    differ = any((peer.op, peer.site) != (own.op, own.site) for peer in level)
    recorded_as_unfinished = any(entry.get("state") in ("scheduled", "started") for entry in rank.flight_recorder[-1:])
    if differ or (recorded_as_unfinished and len(rank.groups) == 1):
        return min(done, own.entered - 1)
    return done


def _with_true_counts(ranks: List[RankSnapshot], asynchronous: bool) -> List[RankSnapshot]:
    corrected = []
    for rank in ranks:
        groups = {
            name: own._replace(done=_really_done(rank, name, ranks, asynchronous)) for name, own in rank.groups.items()
        }
        corrected.append(rank._replace(groups=groups))
    return corrected


def _likeliest_first(process: Process) -> Tuple[int, float]:
    """A rank's shell and its data loaders have its variables too. It is the first Python process, or else the last."""
    if process.history.pid:
        return 0, process.began_t
    return 1, -process.pid


class Job:
    """All the processes below this one."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._began_t = time.monotonic()
        self._processes: Dict[int, Process] = {}

    def update(self) -> object:
        """Catch up with the processes. Returns something that changes whenever a rank makes progress."""
        alive = set(procs.descendants(os.getpid()))
        spoke = {int(name[: -len(".events")]) for name in os.listdir(self._folder) if name.endswith(".events")}
        for pid in sorted((alive | spoke) - set(self._processes)):
            self._processes[pid] = Process(self._folder, pid)
        for process in [process for process in self._processes.values() if process.alive]:
            process.update(process.pid in alive)
            if not process.alive:
                process.history.update()
                if not process.has_begun_to_join and not (process.given and process.history.error):
                    self._forget(process)
        return [process.position for process in self._processes.values() if process.position]

    def _forget(self, process: Process) -> None:
        del self._processes[process.pid]
        for path in glob.glob(glob.escape(process.stem) + ".*"):
            os.unlink(path)

    def ranks(self) -> List[Process]:
        """One process per rank. After a restart, or in a script that runs several jobs, only the last job counts."""
        placed = [process for process in self._processes.values() if process.place]
        joined = [process for process in placed if process.has_begun_to_join]
        newest_t = max((process.began_t for process in joined), default=0.0)
        earlier = [process for process in joined if not process.alive and process.alive_t < newest_t]
        later = [process for process in joined if process not in earlier]
        restarted = {process.rank for process in earlier} & {process.rank for process in later}
        chosen = later if restarted else list(joined)
        for process in sorted(placed, key=_likeliest_first):
            if process not in joined and all(other.rank != process.rank for other in chosen):
                chosen.append(process)
        return sorted(chosen, key=lambda process: process.rank)

    def any_alive(self) -> bool:
        return any(process.alive for process in self._processes.values())

    def observed(self) -> Observed:
        said = [event for process in self._processes.values() for event in process.history.said("observed")]
        return from_json(Observed, said[0]["value"]) if said else Observed()

    def is_waiting(self) -> bool:
        """Whether a rank is known to be blocked by the others at this moment."""
        alive = [process.snapshot(self._began_t, None) for process in self.ranks() if process.alive]
        ranks = _with_true_counts(alive, asynchronous=False)
        behind = any(group.unfinished for rank in ranks for group in rank.groups.values())
        return behind or any(rank.phase is Phase.RENDEZVOUS for rank in ranks)

    def _question(self, processes: List[Process], py_spy: str, beat: Callable[[], None]) -> None:
        def targets(chosen: List[Process]) -> List[snapshot.Target]:
            return [snapshot.Target(process.pid, process.stem) for process in chosen]

        snapshot.dump_native(targets(processes), py_spy, beat)
        able = []
        for process in processes:
            # The signal would end a process that has since become another program.
            listens = process.history.pid and procs.catches(process.pid, STACK_SIGNAL)
            if listens and procs.state(process.pid) is not ProcessState.STOPPED:
                able.append(process)
                open(process.stem + ".stack", "w").close()
                open(process.stem + ".ask", "w").close()
        snapshot.ask(targets(able), STACK_SIGNAL, ".stack")
        # A thread of the rank answers the .ask file, so these need no signal.
        snapshot.ask(targets([process for process in able if process.history.phase is Phase.WORK]), 0, ".recorder")

    def evidence(self, hung: bool, py_spy: str, beat: Callable[[], None]) -> Evidence:
        ranks = self.ranks()
        others = []
        if hung:
            others = [process for process in self._processes.values() if process.alive and process not in ranks]
        processes = ranks + others[:MOST_OTHERS]
        first_error_t = min((process.history.error.t for process in ranks if process.history.error), default=None)
        before = [process.snapshot(self._began_t, first_error_t) for process in processes]
        if hung:
            self._question([process for process in processes if process.alive], py_spy, beat)
        taken = [snapshot.with_answers(each, process.pid, process.stem) for each, process in zip(before, processes)]
        backends = {backend for process in ranks for backend in process.backends}
        return Evidence(
            ranks=_with_true_counts(taken[: len(ranks)], asynchronous=bool(backends & {"nccl", "horovod"})),
            processes=taken[len(ranks) :],
            used_nccl="nccl" in backends,
        )
