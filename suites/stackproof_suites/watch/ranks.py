"""Finds a watched job's ranks among its processes, whatever launched them, and takes their evidence."""

import contextlib
import glob
import os
import time
from typing import Callable, Dict, List, Optional

from stackproof_suites.api.registry import Json
from stackproof_suites.evidence import snapshot
from stackproof_suites.harness import events
from stackproof_suites.system import procs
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


def _place_in_environment(pid: int) -> Json:
    env = dict(entry.partition("=")[::2] for entry in procs.read(pid, "environ").split("\0"))
    for rank, size in PLACE_VARIABLES:
        # Inside an allocation everything inherits Slurm's variables, ranks or not.
        if env.get(rank, "").isdigit() and not (rank == "SLURM_PROCID" and env[rank] == os.environ.get(rank)):
            return {"rank": int(env[rank]), "world_size": int(env[size]) if env.get(size, "").isdigit() else None}
    return {}


class Process:
    def __init__(self, folder: str, pid: int) -> None:
        self.pid = pid
        self.stem = os.path.join(folder, str(pid))
        self.history = events.History(self.stem + ".events")
        self.began_t = self.alive_t = self.moved_t = time.monotonic()
        self.alive = True
        self.program = ""
        self.given: Json = {}
        self.position: object = None

    def update(self, alive: bool) -> None:
        self.history.update()
        position = (len(self.history.marks), self.counts()) if self.said("place") else None
        if position != self.position:
            self.position, self.moved_t = position, time.monotonic()
        self.alive = alive and procs.state(self.pid) != "gone"
        if self.alive:
            self.alive_t = time.monotonic()
            program = procs.read(self.pid, "comm").strip()
            if program != self.program or self.alive_t - self.began_t < 2:  # it may have become another program
                self.program, self.given = program, _place_in_environment(self.pid) or self.given

    def said(self, kind: str) -> List[Json]:
        return [event for event in self.history.findings if event["kind"] == kind]

    @property
    def place(self) -> Json:
        own = self.said("place")
        return own[-1] if own and own[-1]["rank"] is not None else self.given

    def counts(self) -> bytes:
        with contextlib.suppress(OSError), open(self.stem + ".counts", "rb") as stream:
            return stream.read((len(self.said("counter")) + 1) * SLOT.size)
        return b""

    def groups(self) -> Dict[str, Json]:
        counts, calls = self.counts(), {call["number"]: call for call in self.said("call")}
        found = {}
        for counter in self.said("counter"):
            entered, returned, number = SLOT.unpack_from(counts, counter["slot"] * SLOT.size)
            call = calls.get(number, {"op": "a collective", "site": None})
            found[counter["group"]] = {"members": counter["members"], "op": call["op"], "site": call["site"]}
            found[counter["group"]].update(entered=entered, queued=returned, done=returned)
        return found


def _settle(ranks: List[Json], asynchronous: bool) -> None:
    """A call that has returned may only be queued. It cannot be done before every member has made it."""
    for rank in ranks:
        unfinished = any(entry.get("state") in ("scheduled", "started") for entry in rank["flight_recorder"][-1:])
        for name, own in rank["groups"].items():
            peers = [other["groups"].get(name) for other in ranks if other["rank"] in own["members"]]
            own["done"] = min([own["done"], *(peer["entered"] if peer else 0 for peer in peers)])
            level = [peer for peer in peers if peer and peer["entered"] == own["entered"]]
            differ = any((peer["op"], peer["site"]) != (own["op"], own["site"]) for peer in level)
            if asynchronous and rank["state"] != "gone" and (differ or (unfinished and len(rank["groups"]) == 1)):
                own["done"] = min(own["done"], own["entered"] - 1)


class Job:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._began_t = time.monotonic()
        self._processes: Dict[int, Process] = {}

    def update(self) -> object:
        """Returns something that changes whenever a rank makes a call or enters a phase."""
        alive = set(procs.descendants(os.getpid()))
        spoke = {int(name[:-7]) for name in os.listdir(self._folder) if name.endswith(".events")}
        for pid in sorted((alive | spoke) - set(self._processes)):
            self._processes[pid] = Process(self._folder, pid)
        for process in [process for process in self._processes.values() if process.alive]:
            process.update(process.pid in alive)
            if not process.alive:
                process.history.update()
                if not process.said("place") and not (process.given and process.history.error):
                    self._forget(process)
        return [process.position for process in self._processes.values() if process.position]

    def _forget(self, process: Process) -> None:
        del self._processes[process.pid]
        for path in glob.glob(glob.escape(process.stem) + ".*"):
            os.unlink(path)

    def ranks(self) -> List[Process]:
        everyone = [process for process in self._processes.values() if process.place]
        joined = [process for process in everyone if process.said("place")]
        # After a restart, or in a script that runs one job after another, only the last generation counts.
        newest = max((process.began_t for process in joined), default=0.0)
        over = [process for process in joined if not process.alive and process.alive_t < newest]
        again = {process.place["rank"] for process in joined if process not in over}
        restarted = any(process.place["rank"] in again for process in over)
        chosen = [process for process in joined if not (restarted and process in over)]
        # A rank's shell and its data loaders have its variables too. The first Python process, or else the last.
        for process in sorted(everyone, key=lambda p: (0, p.began_t) if p.history.pid else (1, -p.pid)):
            if process not in joined and all(other.place["rank"] != process.place["rank"] for other in chosen):
                chosen.append(process)
        return sorted(chosen, key=lambda process: process.place["rank"])

    def any_alive(self) -> bool:
        return any(process.alive for process in self._processes.values())

    def observed(self) -> Json:
        said = [event for process in self._processes.values() for event in process.said("observed")]
        return {key: value for key, value in said[0].items() if key not in ("kind", "t", "check")} if said else {}

    def is_waiting(self) -> bool:
        """Whether a rank is known to be blocked by the others at this moment."""
        ranks = [self._snapshot(process, None) for process in self.ranks() if process.alive]
        _settle(ranks, False)
        behind = any(each["done"] < each["entered"] for rank in ranks for each in rank["groups"].values())
        return behind or any(rank["phase"] == "rendezvous" for rank in ranks)

    def _snapshot(self, process: Process, first_error_t: Optional[float]) -> Json:
        history, place = process.history, process.place
        finished = not history.error and (history.finished or (not process.alive and history.phase == "teardown"))
        # A launcher ends the other ranks once one has failed, and that is not their failure.
        outlived = not history.error and first_error_t is not None and process.alive_t > first_error_t
        vanished = not (process.alive or finished or outlived or history.error)
        outcome = "hang" if process.alive else "error" if history.error else "crash" if vanished else "ok"
        message = history.error["message"] if history.error else "it was killed, or crashed" if vanished else None
        return {
            "job": 0,
            "rank": place.get("rank"),
            "world": place.get("world_size"),
            "pid": process.pid,
            "program": process.program,
            "joined": any(event.get("backend") for event in process.said("place")) or not process.said("place"),
            "outcome": outcome,
            "excused": False,
            "finished": finished,
            "outlived": outlived,
            "phase": "teardown" if history.finished and not history.error else history.phase if history.pid else "work",
            "groups": process.groups(),
            "timeline": dict(history.timeline(self._began_t), last_s=round(process.moved_t - self._began_t, 4)),
            "sites": [call["site"] for call in process.said("call")][:200],
            "state": procs.state(process.pid) if process.alive else "gone",
            "wchan": procs.read(process.pid, "wchan") if process.alive else "",
            "exit_code": None,
            "failed_t": history.error["t"] if history.error else process.alive_t if vanished else None,
            "message": message,
            "log": "",
            "nccl_log": snapshot.tail(process.stem + ".nccl"),
            "flight_recorder": [],
        }

    def _question(self, processes: List[Process], py_spy: str, beat: Callable[[], None]) -> None:
        snapshot.dump_native([(process.pid, process.stem) for process in processes], py_spy, beat)
        # The signal would end a process that has since become another program.
        able = [p for p in processes if procs.catches(p.pid, STACK_SIGNAL) and procs.state(p.pid) != "stopped"]
        able = [process for process in able if process.history.pid]
        for process in able:
            open(process.stem + ".stack", "w").close()
            open(process.stem + ".ask", "w").close()
        snapshot.ask([(process.pid, process.stem) for process in able], STACK_SIGNAL, ".stack")
        snapshot.ask([(p.pid, p.stem) for p in able if p.history.phase == "work"], 0, ".recorder")

    def evidence(self, hung: bool, py_spy: str, beat: Callable[[], None]) -> Json:
        ranks = self.ranks()
        others = [p for p in self._processes.values() if p.alive and p not in ranks][:MOST_OTHERS] if hung else []
        first_error_t = min((p.history.error["t"] for p in ranks if p.history.error), default=None)
        snapshots = [self._snapshot(process, first_error_t) for process in ranks + others]
        if hung:
            self._question([process for process in ranks + others if process.alive], py_spy, beat)
        for process, taken in zip(ranks + others, snapshots):
            taken.update(snapshot.answers(process.pid, process.stem))
        backends = {event.get("backend") for process in ranks for event in process.said("place")}
        _settle(snapshots[: len(ranks)], bool(backends & {"nccl", "horovod"}))
        return {"ranks": snapshots[: len(ranks)], "processes": snapshots[len(ranks) :], "used_nccl": "nccl" in backends}
