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
    workers: List[Process]  # the worker processes of the rank's DataLoaders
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
    """Tell whether a stack is a launcher's. A forked rank has its launcher's frames too, outside torch's `_wrap`."""
    return not dump.is_in("_wrap") and any(_LAUNCHERS.search(frame.file) for frame in dump.stack)


def _number_without_a_launcher(process: Process, dump: Dump) -> Optional[int]:
    """Look for a rank's number in its command, in LOCAL_RANK, and then in its variables from the outermost."""
    option = _RANK_OPTION.search(" ".join(process.command))
    if option:
        return int(option[1])
    if process.env.get("LOCAL_RANK", "").isdigit():  # Lightning starts its own ranks with no RANK
        return int(process.env["LOCAL_RANK"])
    for frame in reversed(dump.stack):
        number = dump.numbers.get((frame.function, "rank"), -1)
        if number >= 0:
            return number
    return None


def _place(process: Process, dump: Dump) -> Optional[Place]:
    if ("_wrap", "i") in dump.numbers:  # the index that torch.multiprocessing.spawn passes
        return Place(dump.numbers["_wrap", "i"], None)
    place = places.in_environment(process.pid)
    if place:
        return place
    number = _number_without_a_launcher(process, dump)
    if number is None:
        return None
    size = process.env.get("WORLD_SIZE", "")
    return Place(number, int(size) if size.isdigit() else None)


def _is_rank(process: Process, dumps: Mapping[int, Dump], ranks_above: Sequence[Process]) -> bool:
    dump = dumps[process.pid]
    if _is_launcher(dump) or dump.is_in("_worker_loop"):
        return False
    place = _place(process, dump)
    if ranks_above:  # a helper inherits its rank's variables, and maybe its sockets
        return place is not None and all(place != _place(rank, dumps[rank.pid]) for rank in ranks_above)
    return place is not None or any(socket.is_connected for socket in process.sockets)


def _rank_processes(processes: Sequence[Process], dumps: Mapping[int, Dump]) -> List[Process]:
    ancestors = {process.pid: list(_ancestors(process.pid)) for process in processes}
    parents_first = sorted(processes, key=lambda process: (len(ancestors[process.pid]), process.pid))
    ranks: List[Process] = []
    for process in parents_first:
        ranks_above = [rank for rank in ranks if rank.pid in ancestors[process.pid]]
        if _is_rank(process, dumps, ranks_above):
            ranks.append(process)
    return ranks


def ranks_among(processes: Sequence[Process], dumps: Mapping[int, Dump]) -> List[Rank]:
    """Return the ranks among a job's processes. A rank that shows no number gets the lowest that is free."""
    rank_processes = _rank_processes(processes, dumps)
    place_of = {process.pid: _place(process, dumps[process.pid]) for process in rank_processes}
    known = [place for place in place_of.values() if place]
    world = max((place.world for place in known if place.world), default=None)
    used_numbers = {place.rank for place in known}
    free_numbers = (number for number in itertools.count() if number not in used_numbers)
    # A rank that alone has no number started the others, as Lightning's rank 0 does.
    must_guess = len(rank_processes) - len(known) > 1
    all_workers = [process for process in processes if dumps[process.pid].is_in("_worker_loop")]
    ranks = []
    for process in rank_processes:
        place = place_of[process.pid]
        number = place.rank if place else next(free_numbers)
        workers = [worker for worker in all_workers if worker.parent == process.pid]
        ranks.append(Rank(process, Place(number, world), workers, guessed=must_guess and not place))
    return sorted(ranks, key=lambda rank: rank.number)


def ended_ranks(ranks: Sequence[Rank]) -> List[int]:
    """Return the ranks that torchrun started here and that are gone. They ended well, or it would end the rest."""
    env = ranks[0].process.env
    local_rank = env.get("LOCAL_RANK", "")
    local_size = env.get("LOCAL_WORLD_SIZE", "")
    if not ("TORCHELASTIC_RUN_ID" in env and local_rank.isdigit() and local_size.isdigit()):
        return []
    launcher = procs.read(ranks[0].process.parent or 0, "cmdline")
    if not re.search(r"torchrun|torch\.distributed|accelerate", launcher):
        return []
    first = ranks[0].number - int(local_rank)
    return sorted(set(range(first, first + int(local_size))) - {rank.number for rank in ranks})
