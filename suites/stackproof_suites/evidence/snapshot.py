"""Makes the snapshot of a rank, and asks ranks for their stacks and flight recorders before anything is killed."""

import collections
import contextlib
import os
import re
import signal
import subprocess
import time
from typing import Callable, List, NamedTuple, Optional

from stackproof_suites.evidence import failure_order, flight_recorder, frames, spy
from stackproof_suites.evidence.frames import Frame
from stackproof_suites.evidence.recording import Recording
from stackproof_suites.protocol import Outcome, Phase, ProcessState, RankSnapshot
from stackproof_suites.system import procs
from stackproof_suites.system.files import TAIL_CHARACTERS, read

STACK_SIGNAL = signal.SIGUSR1
RECORDER_SIGNAL = signal.SIGUSR2
DETAILED_RANKS = 16
NATIVE_LIMIT_S = 20.0
ANSWER_LIMIT_S = 3.0
BEGUN_LIMIT_S = 20.0  # a full flight recorder takes seconds to dump on a busy host
_OUTERMOST = re.compile(r"(?: in <module>| in _run_module_as_main| \.\.\.|<no Python frame>)\n+\Z")
_FRAME = re.compile(r'\s+File "(.*)", line (\d+) in (.*)')


class Target(NamedTuple):
    pid: int
    stem: str  # what the names of its files begin with


def begin(pid: Optional[int], outcome: Outcome, phase: Phase) -> RankSnapshot:
    """Return a snapshot of what the kernel says of a process, to which the caller adds. With no pid, it is gone."""
    wchan = procs.read(pid, "wchan") if pid else ""
    return RankSnapshot(rank=None, world=None, outcome=outcome, phase=phase, state=procs.state(pid), wchan=wchan)


def with_recording(rank: RankSnapshot, recording: Optional[Recording]) -> RankSnapshot:
    if recording is None:
        return rank
    return rank._replace(flight_recorder=recording.entries, recorded=recording.groups)


def _place(rank: RankSnapshot) -> object:
    return (rank.phase, rank.state, *rank.stack)


def _brief(rank: RankSnapshot) -> RankSnapshot:
    """Keep only what the rules need. They compare ranks at the first call that each has not finished."""
    brief = rank._replace(log="", nccl_log="", threads="", native=[], flight_recorder=[])
    if rank.recorded is None:
        return brief
    recorded = {}
    for title, group in rank.recorded.items():
        recorded[title] = group._replace(calls=[call for call in group.calls if call.number == group.done + 1])
    return brief._replace(recorded=recorded)


def thinned(ranks: List[RankSnapshot]) -> List[RankSnapshot]:
    """Drop the logs of all ranks but the first to fail, those in the rarest places, and one in each place."""
    ranks_in = collections.Counter(map(_place, ranks))
    rarest_first = sorted(ranks, key=lambda rank: ranks_in[_place(rank)])
    most_telling = failure_order.in_order(rarest_first)[:DETAILED_RANKS]
    first_by_place = {_place(rank): rank for rank in reversed(ranks)}
    examples = list(first_by_place.values())[:DETAILED_RANKS]
    kept = set(map(id, most_telling + examples))
    return [rank if id(rank) in kept else _brief(rank) for rank in ranks]


def main_thread(dump: str) -> List[str]:
    """Return the frames of the main thread, the innermost first. faulthandler prints that thread last."""
    for thread in reversed(dump.split("\n\n")):
        matches = [match for match in map(_FRAME.match, thread.splitlines()) if match]
        if matches:
            return [str(Frame(function=match[3], file=match[1], line=int(match[2]))) for match in matches]
    return []


def waits_for_loader(rank: RankSnapshot) -> bool:
    """Tell whether a rank waits for a batch from a DataLoader's workers."""
    return any(frame.function.endswith("_try_get_data") for frame in frames.parse(rank.stack))


def dump_native(targets: List[Target], py_spy: str, beat: Callable[[], None]) -> None:
    """Have py-spy write the native stacks of all targets at once, each to the target's own file."""
    dumpers = []
    for pid, stem in targets:
        # py-spy may not suit this image or this Python; the Python stacks remain.
        with contextlib.suppress(OSError), open(stem + ".native", "w") as out:
            command = spy.Spy(py_spy).native_command(pid)
            dumpers.append(subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL))
    limit = time.monotonic() + NATIVE_LIMIT_S
    for dumper in dumpers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            dumper.wait(max(limit - time.monotonic(), 0))
        dumper.kill()
        beat()


def _has_answered(stem: str, suffix: str) -> bool:
    answer = read(stem + suffix)
    if suffix == ".stack":  # a stack is written frame by frame, and the main thread's outermost frame comes last
        return bool(_OUTERMOST.search(answer))
    return bool(answer)


def _may_yet_answer(stem: str, suffix: str, waited_s: float) -> bool:
    begun = os.path.exists(stem + suffix + flight_recorder.BEGUN)
    return waited_s < (BEGUN_LIMIT_S if begun else ANSWER_LIMIT_S) and not _has_answered(stem, suffix)


def ask(targets: List[Target], signal_number: int, suffix: str) -> None:
    """Send each process a signal, and wait until each has answered in its file with this suffix."""
    for pid, _ in targets:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal_number)
    asked_t = time.monotonic()
    while any(_may_yet_answer(stem, suffix, time.monotonic() - asked_t) for _, stem in targets):
        time.sleep(0.02)
    if targets:
        time.sleep(0.05)  # a module that is being imported ends a line like that too


def question(alive: List[Target], py_spy: Optional[str], beat: Callable[[], None]) -> None:
    """Have the ranks of a check write their stacks and flight recorders, which `with_answers` reads."""
    beat()
    if py_spy:
        dump_native(alive, py_spy, beat)
    awake = [target for target in alive if procs.state(target.pid) is not ProcessState.STOPPED]
    ask(awake, STACK_SIGNAL, ".stack")
    ask(awake, RECORDER_SIGNAL, flight_recorder.ANSWER)
    beat()


def with_answers(rank: RankSnapshot, pid: Optional[int], stem: str) -> RankSnapshot:
    """Add the stacks and the flight recorder that are in a process's files."""
    dump = read(stem + ".stack")
    native = spy.native_frames(read(stem + ".native"), pid)
    rank = rank._replace(stack=main_thread(dump), threads=dump[:TAIL_CHARACTERS], native=native)
    return with_recording(rank, flight_recorder.left_by(stem))
