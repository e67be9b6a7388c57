"""What each rank was doing when a trial failed, taken before anything is killed."""

import collections
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time
from typing import Callable, List, Optional, Tuple

from stackproof_suites.api.registry import Json
from stackproof_suites.evidence import failure_order
from stackproof_suites.harness import events
from stackproof_suites.harness.rank_process import RankProcess
from stackproof_suites.system import procs

STACK_SIGNAL = signal.SIGUSR1
RECORDER_SIGNAL = signal.SIGUSR2
TAIL_CHARACTERS = 8000
LOG_LIMIT_BYTES = 16 << 20
DETAILED_RANKS = 16
NATIVE_LIMIT_S = 20.0
ANSWER_LIMIT_S = 2.0
Target = Tuple[int, str]  # a process, and the stem of its files
_FRAME = re.compile(r'\s+File "(.*)", line (\S+) in (.*)')


def read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as stream:
            return stream.read()
    except OSError:
        return ""


def tail(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        stream.seek(max(os.path.getsize(path) - TAIL_CHARACTERS, 0))
        return stream.read(TAIL_CHARACTERS).decode(errors="replace").lstrip("\0")
    return ""


def trim(path: str) -> None:
    """Keep a flooded log from filling the disk, or in a container the memory."""
    with contextlib.suppress(OSError):
        if os.stat(path).st_blocks * 512 > LOG_LIMIT_BYTES:
            kept = tail(path)
            with open(path, "w", encoding="utf-8") as stream:
                stream.write(kept)


def thin(ranks: List[Json]) -> None:
    """Of many ranks, only the first to fail and those in the rarest places keep their logs."""
    places = collections.Counter((rank["phase"], rank["state"], *rank["stack"]) for rank in ranks)
    telling = failure_order.in_order(sorted(ranks, key=lambda r: places[(r["phase"], r["state"], *r["stack"])]))
    first_of_each = {(rank["phase"], rank["state"], *rank["stack"]): id(rank) for rank in reversed(ranks)}
    kept = {id(rank) for rank in telling[:DETAILED_RANKS]} | set(list(first_of_each.values())[:DETAILED_RANKS])
    for rank in (rank for rank in ranks if id(rank) not in kept):
        rank.update(log="", nccl_log="", threads="", native=[], flight_recorder=[])


def ras_port(ports: List[int], job: int) -> int:
    """Each job has its own: on the shared default port another job might answer."""
    return ports[-1 - job]


def ras_status(port: int) -> Optional[str]:
    chunks: List[bytes] = []
    limit = time.monotonic() + 10
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=8) as connection:
        connection.sendall(b"TIMEOUT 3\n")
        connection.recv(64)
        connection.sendall(b"VERBOSE STATUS\n")
        for chunk in iter(lambda: connection.recv(65536), b""):
            chunks.append(chunk)
            if time.monotonic() > limit:
                break
    return b"".join(chunks).decode(errors="replace")[:TAIL_CHARACTERS] or None


def main_thread(dump: str) -> List[str]:
    """Frames of the main thread, innermost first. faulthandler prints that thread last."""
    threads = [[_FRAME.match(line) for line in block.splitlines()] for block in dump.split("\n\n")]
    stacks = [[f"{m.group(3)} ({m.group(1)}:{m.group(2)})" for m in thread if m] for thread in threads]
    return next((stack for stack in reversed(stacks) if stack), [])


def _native_frames(text: str, pid: Optional[int]) -> List[str]:
    try:
        threads = json.loads(text)
    except ValueError:
        return []
    frames = [frame for thread in threads if thread.get("os_thread_id") == pid for frame in thread["frames"]]
    return ["{} ({})".format(frame["name"][:160], os.path.basename(frame["filename"])) for frame in frames[:60]]


def dump_native(targets: List[Target], py_spy: str, beat: Callable[[], None]) -> None:
    spies = []
    for pid, stem in targets:
        # py-spy may not suit this image or this Python; the Python stacks remain.
        with contextlib.suppress(OSError), open(stem + ".native", "w") as out:
            command = [py_spy, "dump", "--native", "--json", "--pid", str(pid)]
            spies.append(subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL))
    limit = time.monotonic() + NATIVE_LIMIT_S
    for spy in spies:
        with contextlib.suppress(subprocess.TimeoutExpired):
            spy.wait(max(limit - time.monotonic(), 0))
        spy.kill()
        beat()


def ask(targets: List[Target], number: int, suffix: str) -> None:
    for pid, _ in targets:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    limit = time.monotonic() + ANSWER_LIMIT_S
    while time.monotonic() < limit and not all(read(stem + suffix) for _, stem in targets):
        time.sleep(0.02)
    time.sleep(0.05 if targets else 0)  # a dump is written frame by frame


def answers(pid: Optional[int], stem: str) -> Json:
    dump, recorder = read(stem + ".stack"), stem + ".recorder"
    return {
        "stack": main_thread(dump),
        "threads": dump[:TAIL_CHARACTERS],
        "native": _native_frames(read(stem + ".native"), pid),
        "flight_recorder": events.load(recorder)["entries"] if os.path.exists(recorder) else [],
    }


def _snapshot(member: RankProcess, began_t: float) -> Json:
    history, alive = member.history, member.ended_t is None
    return {
        "job": member.slot["job"],
        "rank": member.slot["rank"],
        "node": member.slot["host"],
        "world": member.slot["world"],
        "outcome": member.outcome(),
        "excused": history.excused,
        "finished": history.finished,
        "phase": history.phase,
        "groups": history.groups,
        "timeline": history.timeline(began_t),
        "state": procs.state(member.pid) if alive else "gone",
        "wchan": procs.read(member.pid, "wchan") if alive and member.pid else "",
        "exit_code": member.code,
        "failed_t": member.failed_t(),
        "message": member.message(),
        "log": tail(member.stem + ".log"),
        "nccl_log": tail(member.stem + ".nccl"),
    }


def collect(members: List[RankProcess], hung: bool, job: Json, ports: List[int], beat: Callable[[], None]) -> Json:
    # First what costs nothing and disturbs nothing: a signal can wake a rank from its wait.
    began_t = min(member.history.marks[0][1] for member in members) if members else 0
    ranks = [_snapshot(member, began_t) for member in members]
    alive = [(m.history.pid, m.stem) for m, rank in zip(members, ranks) if rank["state"] != "gone" and m.history.pid]
    beat()
    if hung and job["native_stacks"]:
        dump_native(alive, job["py_spy"], beat)
    able = [target for target in alive if procs.state(target[0]) != "stopped"]
    ask(able, STACK_SIGNAL, ".stack")
    ask(able, RECORDER_SIGNAL, ".recorder")
    for member, rank in zip(members, ranks):
        rank.update(answers(member.pid, member.stem))
    # Last, because before NCCL 2.27.3 the question can crash a rank that is making a communicator.
    ras = ras_status(ras_port(ports, 0)) if alive and job["device"] == "cuda" else None
    beat()
    return {"ranks": ranks, "ras": ras}
