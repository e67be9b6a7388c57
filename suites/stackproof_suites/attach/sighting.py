"""Two looks at a rank's main thread, and the samples between them."""

import itertools
import re
from typing import Dict, Iterable, List, NamedTuple, Tuple

from stackproof_suites.evidence import frames
from stackproof_suites.evidence.spy import Dump, Spy, Stack
from stackproof_suites.protocol import ProcessState
from stackproof_suites.system import procs


class Sighting(NamedTuple):
    """What a rank's main thread did while it was looked at."""

    stack: List[str]  # at the second look. Empty if py-spy cannot read it
    stayed_in_place: bool  # on one line outside torch and Python's library, with the same counters in its variables
    samples: List[List[str]]  # the innermost frames of each, as far as they are torch's or Python's
    wakeups: int = 0
    writes: int = 0
    native: List[str] = []  # noqa: RUF012 - it is never changed
    has_ended: bool = False


def _outer_frames(stack: Stack) -> Stack:
    return tuple(itertools.dropwhile(lambda frame: frames.is_machinery(frame.file), stack))


def _own_numbers(dump: Dump) -> Dict[Tuple[str, str], int]:
    functions = {frame.function for frame in _outer_frames(dump.stack)}
    return {key: number for key, number in dump.numbers.items() if key[0] in functions}


def compare(first: Dump, last: Dump, samples: Iterable[Stack]) -> Sighting:
    stacks = set(samples)
    places = {_outer_frames(stack) for stack in (first.stack, last.stack, *stacks) if stack}
    inner = {stack[: len(stack) - len(_outer_frames(stack))] for stack in stacks}
    stayed = len(places) == 1 and _own_numbers(first) == _own_numbers(last)
    return Sighting(list(map(str, last.stack)), stayed, [list(map(str, stack)) for stack in inner])


def _wakeups(pid: int) -> int:
    count = re.search(r"^voluntary_ctxt_switches:\s+(\d+)", procs.read(pid, f"task/{pid}/status"), re.MULTILINE)
    return int(count[1]) if count else 0


def observe(spy: Spy, pid: int, first: Dump, seconds: int) -> Tuple[Sighting, Dump]:
    """Sample a rank for some seconds after its `first` dump. Return what it did, and the dump at the end."""
    wakeups_before = _wakeups(pid)
    writes_before = procs.writes(pid) or 0
    samples = spy.samples(pid, seconds)
    wakeups = _wakeups(pid) - wakeups_before
    writes = (procs.writes(pid) or 0) - writes_before
    last = spy.dump(pid)
    seen = compare(first, last, samples)._replace(wakeups=wakeups, writes=writes)
    # Only a rank that seems stuck is paused, and none that could not answer a tracer.
    if seen.stayed_in_place and procs.state(pid) in (ProcessState.RUNNING, ProcessState.SLEEPING):
        seen = seen._replace(native=spy.native(pid))
    return seen._replace(has_ended=procs.state(pid) is ProcessState.GONE), last
