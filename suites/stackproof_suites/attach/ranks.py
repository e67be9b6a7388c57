"""Tells a job's ranks from its launchers and workers, and finds their numbers."""

import itertools
import re
from typing import Iterator, List, Mapping, NamedTuple, Optional, Sequence

from stackproof_suites.attach.jobs import Process
from stackproof_suites.evidence import places
from stackproof_suites.evidence.places import Place
from stackproof_suites.evidence.spy import Dump
from stackproof_suites.system import procs

_LAUNCHERS = re.compile(r"/(?:torch/distributed/run|torch/multiprocessing/spawn|launcher/(?:api|launch))\.py$")
_RANK_OPTION = re.compile(r"(?:^| )--(?:global[-_])?rank[= ](\d+)(?: |$)")


class Rank(NamedTuple):
    process: Process
    place: Place
    workers: List[Process]  # those of its DataLoaders
    guessed: bool = False  # nothing gave its number

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def number(self) -> int:
        return self.place.rank


def _ancestors(pid: int) -> Iterator[int]:
    above = procs.parent(pid)
    while above:
        yield above
        above = procs.parent(above)


def _is_launcher(dump: Dump) -> bool:
    """A forked rank still has its launcher's frames, outside torch's `_wrap`."""
    return not dump.is_in("_wrap") and any(_LAUNCHERS.search(frame.file) for frame in dump.stack)


def _by_local_rank(env: Mapping[str, str]) -> Optional[int]:
    """Lightning starts its own ranks with no RANK."""
    return int(env["LOCAL_RANK"]) if env.get("LOCAL_RANK", "").isdigit() else None


def _place(process: Process, dump: Dump) -> Optional[Place]:
    size = process.env.get("WORLD_SIZE", "")
    if ("_wrap", "i") in dump.numbers:  # the index that torch.multiprocessing.spawn passes
        return Place(dump.numbers["_wrap", "i"], None)
    place = places.in_environment(process.pid)
    if place:
        return place
    option = _RANK_OPTION.search(" ".join(process.command))
    outermost = [dump.numbers.get((frame.function, "rank")) for frame in reversed(dump.stack)]
    numbers = (int(option[1]) if option else None, _by_local_rank(process.env), *outermost)
    number = next((each for each in numbers if each is not None and each >= 0), None)
    return None if number is None else Place(number, int(size) if size.isdigit() else None)


def _is_rank(process: Process, dumps: Mapping[int, Dump], above: Sequence[Process]) -> bool:
    """`above` has the ranks among its ancestors. A helper inherits its rank's variables, and maybe its sockets."""
    dump = dumps[process.pid]
    if _is_launcher(dump) or dump.is_in("_worker_loop"):
        return False
    place = _place(process, dump)
    if above:
        return place is not None and all(place != _place(each, dumps[each.pid]) for each in above)
    return place is not None or any(each.is_connected for each in process.sockets)


def ranks_among(processes: Sequence[Process], dumps: Mapping[int, Dump]) -> List[Rank]:
    ancestors = {process.pid: list(_ancestors(process.pid)) for process in processes}
    found: List[Process] = []
    for process in sorted(processes, key=lambda each: (len(ancestors[each.pid]), each.pid)):
        if _is_rank(process, dumps, [each for each in found if each.pid in ancestors[process.pid]]):
            found.append(process)

    known = {process.pid: _place(process, dumps[process.pid]) for process in found}
    taken = {place.rank for place in known.values() if place}
    world = max((place.world for place in known.values() if place and place.world), default=None)
    free = (number for number in itertools.count() if number not in taken)
    # One that alone has no number started the others, as Lightning's rank 0 does.
    is_guess = list(known.values()).count(None) > 1
    ranks = []
    for process in found:
        place = known[process.pid]
        workers = [each for each in processes if each.parent == process.pid and dumps[each.pid].is_in("_worker_loop")]
        ranks.append(Rank(process, Place(place.rank if place else next(free), world), workers, is_guess and not place))
    return sorted(ranks, key=lambda rank: rank.number)


def ended_ranks(ranks: Sequence[Rank]) -> List[int]:
    """The ranks that torchrun started here and that are gone. They ended well, or it would have ended the rest."""
    env = ranks[0].process.env
    local = [env.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    if "TORCHELASTIC_RUN_ID" not in env or not all(map(str.isdigit, local)):
        return []
    launcher = procs.read(ranks[0].process.parent or 0, "cmdline")
    if not re.search(r"torchrun|torch\.distributed|accelerate", launcher):
        return []
    first = ranks[0].number - int(local[0])
    return sorted(set(range(first, first + int(local[1]))) - {rank.number for rank in ranks})
