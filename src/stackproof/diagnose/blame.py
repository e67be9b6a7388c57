"""Names the rank that the others were waiting for, where the evidence shows one."""

import itertools
import re
import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from stackproof.store import Trial
from stackproof_suites.evidence import failure_order
from stackproof_suites.protocol import PHASES, GroupProgress, Outcome, Phase, ProcessState, RankSnapshot

LISTED_RANKS = 8
# A rank whose innermost Python frame is here is inside torch's own call.
_IN_TORCH = re.compile(r"\((?:.*/)?(?:torch|horovod|stackproof_suites)/[^()]*\)$")
Ranks = Sequence[RankSnapshot]


class BlameKind(StrEnum):
    """Which rule spoke."""

    OTHER = ""
    NUMBERING = "numbering"  # a rank's number is doubled or out of range
    MISSING = "missing"  # a rank never started
    STOPPED = "stopped"
    ABSENT = "absent"  # a rank has not entered the collective that others wait in
    DIFFERENT_CALLS = "different calls"
    DIFFERENT_PLACES = "different places"  # the same call, from different lines
    TRANSPORT = "transport"  # every rank has queued the same call
    DEADLOCK = "deadlock"  # ranks wait for each other in different groups
    OUTSIDE = "outside"  # a rank is in its own code while the others are in torch's
    BEHIND = "behind"  # a rank is in an earlier phase


@dataclass(frozen=True)
class Blame:
    ranks: tuple[int, ...] = ()
    text: str = ""
    kind: BlameKind = BlameKind.OTHER
    nodes: tuple[str, ...] = ()


class Call(NamedTuple):
    """The nth collective of a process group."""

    group: str
    number: int


def name(ranks: Iterable[int | None]) -> str:
    """Like "rank 3", "ranks 0, 2 and 3" or "ranks 0 to 63 and 70"."""
    numbers = sorted({number for number in ranks if number is not None})
    words = [str(number) for number in numbers]
    if len(numbers) > LISTED_RANKS:
        words = _as_spans(numbers)
    if len(words) > 1:
        words = [", ".join(words[:-1]), words[-1]]
    return ("ranks " if len(numbers) > 1 else "rank ") + " and ".join(words)


def _as_spans(numbers: Sequence[int]) -> list[str]:
    # Consecutive numbers are all equally far ahead of their places in the list.
    grouped = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in span] for _, span in grouped]
    words = [f"{span[0]} to {span[-1]}" if len(span) > 1 else str(span[0]) for span in spans[:LISTED_RANKS]]
    if len(spans) > LISTED_RANKS:
        words.append(f"{sum(map(len, spans[LISTED_RANKS:]))} more")
    return words


def _numbers(ranks: Ranks) -> tuple[int, ...]:
    return tuple(sorted({rank.rank for rank in ranks if rank.rank is not None}))


def _without(ranks: Ranks, others: Ranks) -> list[RankSnapshot]:
    theirs = set(map(id, others))
    return [rank for rank in ranks if id(rank) not in theirs]


def _say(ranks: Ranks, of_one: str, of_many: str | None = None) -> str:
    numbers = _numbers(ranks)
    verb = of_many if len(numbers) > 1 and of_many else of_one
    return f"{name(numbers)} {verb}"


def _blame(suspects: Ranks, *clauses: str, kind: BlameKind = BlameKind.OTHER) -> Blame:
    return Blame(_numbers(suspects), "; ".join(clause for clause in clauses if clause), kind)


def group_stacks(ranks: Ranks) -> list[list[RankSnapshot]]:
    """Ranks that are in the same place, the rarest place first."""
    places: dict[tuple[object, ...], list[RankSnapshot]] = defaultdict(list)
    for rank in ranks:
        state = ProcessState.RUNNING if rank.state is ProcessState.SLEEPING else rank.state
        places[rank.job, rank.phase, state, rank.message, *rank.stack].append(rank)
    return sorted(places.values(), key=len)


def _outside_torch(rank: RankSnapshot) -> bool:
    return bool(rank.stack) and not _IN_TORCH.search(rank.stack[0])


def _submitted(rank: RankSnapshot, group: str) -> int:
    """How many of a group's collectives this rank has handed to the backend."""
    progress = rank.groups.get(group)
    if not progress:
        return 0
    if _outside_torch(rank) or rank.state is ProcessState.STOPPED:
        return progress.queued
    # A call that blocks on the host, as Gloo's do, has been handed over although it has not returned.
    return progress.entered


def _waits(ranks: Ranks) -> dict[Call, list[RankSnapshot]]:
    """The ranks that are in each unfinished collective."""
    waits: dict[Call, list[RankSnapshot]] = defaultdict(list)
    for rank in ranks:
        for group, progress in rank.groups.items():
            if progress.unfinished and progress.entered == _submitted(rank, group):
                waits[Call(group, progress.entered)].append(rank)
    return waits


def _waiting(ranks: Ranks, call: Call) -> str:
    """Like "ranks 0 and 2 wait in all_reduce #4"."""
    where = f"in {ranks[0].groups[call.group].op} #{call.number}"
    if call.group != "world":
        where += f" of {call.group}"
    if any(rank.outcome is Outcome.HANG for rank in ranks):
        return _say(ranks, f"waits {where}", f"wait {where}")
    return _say(ranks, f"waited {where}")


def _differing(inside: Ranks, call: Call, key: Callable[[GroupProgress], object], kind: BlameKind) -> Blame | None:
    """If the ranks in one collective differ by `key`, the odd ones out are the suspects."""
    by_key: dict[object, list[RankSnapshot]] = defaultdict(list)
    for rank in inside:
        by_key[key(rank.groups[call.group])].append(rank)
    if len(by_key) == 1:
        return None
    sides = sorted(by_key.values(), key=len)
    clauses = []
    for side in sides:
        site = side[0].groups[call.group].site
        clauses.append(f"{_waiting(side, call)} at {site}" if site else _waiting(side, call))
    # In a tie, code that only rank 0 runs is the usual mistake.
    is_odd = len(sides[0]) < len(sides[-1]) or sides[0][0].rank == 0
    return _blame(sides[0] if is_odd else [], *clauses, kind=kind)


def _all_inside(inside: Ranks, call: Call) -> Blame:
    """Every member of the group is in its nth collective."""
    different = _differing(inside, call, lambda progress: progress.op, BlameKind.DIFFERENT_CALLS)
    different = different or _differing(inside, call, lambda progress: progress.site, BlameKind.DIFFERENT_PLACES)
    if different:
        return different
    # On CUDA a call returns once it is queued, so a rank that is still in the call holds the others up.
    late = [rank for rank in inside if rank.groups[call.group].queued < call.number]
    queued = _without(inside, late)
    if late and queued:
        return _blame(late, _waiting(queued, call), _say(late, "entered it but never queued it"))
    return _blame(
        [], _waiting(inside, call), "every rank entered it, so suspect the transport", kind=BlameKind.TRANSPORT
    )


def _absent_from(call: Call, inside: Ranks, ranks: Ranks) -> list[RankSnapshot]:
    listed = inside[0].groups[call.group].members
    members = [rank for rank in ranks if listed is None or rank.rank in listed]
    return [rank for rank in members if _submitted(rank, call.group) < call.number]


def _in_collectives(ranks: Ranks) -> Blame | None:
    """What the counts of collectives show, if any rank waits in one."""
    waits = _waits(ranks)
    if not waits:
        return None
    absent = {call: _absent_from(call, inside, ranks) for call, inside in waits.items()}
    waiting = [rank for inside in waits.values() for rank in inside]
    # Follow the chain of waits to a rank that is itself waiting for nobody.
    for call, inside in waits.items():
        idle = _without(absent[call], waiting)
        if idle:
            return _blame(idle, _waiting(inside, call), _say(idle, "never entered it"), kind=BlameKind.ABSENT)
    for call, inside in waits.items():
        if not absent[call]:
            return _all_inside(inside, call)
    clauses = [_waiting(inside, call) for call, inside in waits.items()]
    return _blame([], *clauses, "they wait for each other", kind=BlameKind.DEADLOCK)


def _in_phases(ranks: Ranks) -> Blame:
    """What the phases of the hung ranks show."""
    stuck = [rank for rank in ranks if rank.outcome is Outcome.HANG]
    if not stuck:
        return Blame()
    phase = min((rank.phase for rank in stuck), key=PHASES.index)
    behind = [rank for rank in stuck if rank.phase is phase]
    outside = [rank for rank in behind if _outside_torch(rank)]
    if 0 < len(outside) < len(behind):
        waiting = _say(_without(behind, outside), f"waits in {phase}", f"wait in {phase}")
        return _blame(outside, waiting, _say(outside, "never entered it"), kind=BlameKind.OUTSIDE)
    told = _say(behind, f"is stuck in {phase}", f"are stuck in {phase}")
    if len(behind) == len(ranks):
        return _blame([], told)
    return _blame(behind, told, "the others got further", kind=BlameKind.BEHIND)


def _misnumbered(ranks: Ranks) -> Blame | None:
    world = ranks[0].world
    if not world:  # a watched job that did not say
        return None
    outside = [rank for rank in ranks if (rank.rank or 0) >= world]
    if outside:
        told = _say(outside, f"is outside a world of {world}", f"are outside a world of {world}")
        return _blame(outside, told, kind=BlameKind.NUMBERING)
    numbers = Counter(rank.rank for rank in ranks)
    twice = [rank for rank in ranks if numbers[rank.rank] > 1]
    if twice:
        return _blame(twice, _say(twice, "was started twice", "were started twice"), kind=BlameKind.NUMBERING)
    missing = tuple(number for number in range(world) if number not in numbers)
    # Once a rank has got past the rendezvous, those that we do not see exist: they are on other hosts.
    if missing and not any(rank.joined for rank in ranks):
        return Blame(missing, f"{name(missing)} never started", BlameKind.MISSING)
    return None


def _still_waiting(ranks: Ranks) -> str:
    hung = [rank for rank in ranks if rank.outcome is Outcome.HANG]
    return "; ".join(_waiting(inside, call) for call, inside in _waits(hung).items())


def _signalled(ranks: Ranks) -> Blame | None:
    stopped = [rank for rank in ranks if rank.state is ProcessState.STOPPED]
    if stopped:
        told = _say(stopped, "is stopped", "are stopped")
        return _blame(stopped, _still_waiting(ranks), told, kind=BlameKind.STOPPED)
    killed = [rank for rank in ranks if rank.exit_code == -signal.SIGKILL]
    if killed:
        return _blame(killed, _still_waiting(ranks), _say(killed, "was killed", "were killed"))
    return None


def _explains_the_failures(found: Blame, ranks: Ranks) -> bool:
    """A rank that failed while it waited for one that lived on is a victim, not a cause."""
    if found.kind in (BlameKind.DIFFERENT_CALLS, BlameKind.DIFFERENT_PLACES):
        return True
    lived_on = [rank for rank in ranks if rank.state is not ProcessState.GONE or rank.finished or rank.outlived]
    return any(rank.rank in found.ranks for rank in lived_on)


def _first_to_fail(ranks: Ranks, failed: Ranks, found: Blame | None) -> Blame:
    first = failed[0]
    # When all fail, the order is often chance; then only a crash or an error outside any wait points at a rank.
    waited = first.phase is Phase.RENDEZVOUS or any(first in inside for inside in _waits(ranks).values())
    is_suspect = len(failed) == 1 or first.died_silently or not waited
    waiting = _still_waiting(ranks)
    if found and not is_suspect and not found.ranks:
        waiting = found.text
    message = (first.message or first.outcome).splitlines()[0][:300]
    return _blame([first] if is_suspect else [], waiting, f"rank {first.rank} failed first: {message}")


def _by_progress(ranks: Ranks) -> Blame:
    found = _in_collectives(ranks)
    failed = failure_order.in_order([rank for rank in ranks if rank.failed_t])
    if not failed:
        return found or _in_phases(ranks)
    if found and _explains_the_failures(found, ranks):
        return found
    if any(rank.outcome is Outcome.HANG and _outside_torch(rank) for rank in ranks):
        return _in_phases(ranks)
    return _first_to_fail(ranks, failed, found)


def _wrong(trial: Trial) -> Blame:
    first = trial.wrong[0]
    text = f"rank {first.rank}: {first.what}"
    if first.index is not None:
        text += f", index {first.index}: expected {first.expected}, got {first.actual}"
    ranks = sorted({value.rank for value in trial.wrong})
    if len(ranks) >= trial.ranks:
        return Blame((), text + "; every rank has wrong data")
    return Blame(tuple(ranks), text)


def _with_nodes(found: Blame, ranks: Ranks) -> Blame:
    suspects = set(found.ranks)
    nodes = tuple(dict.fromkeys(rank.node for rank in ranks if rank.rank in suspects and rank.node))
    if not nodes or len(nodes) > LISTED_RANKS:
        return found
    return replace(found, nodes=nodes, text=f"{found.text} ({name(found.ranks)} on node {', '.join(nodes)})")


def _failed_job(ranks: Ranks) -> Ranks:
    """The ranks of the first job with a failure, or all of them where two jobs' processes met in one world."""
    failed = [rank for rank in ranks if rank.outcome is not Outcome.OK]
    if not failed:
        return []
    job = [rank for rank in ranks if rank.job == failed[0].job]
    return job if len(job) >= (job[0].world or 0) else ranks


def blame(trial: Trial, sees_ranks: bool = True) -> Blame:
    """`sees_ranks` is False for a check that runs another program, whose ranks leave no evidence."""
    if not sees_ranks:
        return Blame((), trial.wrong[0].what if trial.wrong else "")
    if trial.wrong:
        return _with_nodes(_wrong(trial), trial.evidence.ranks)
    ranks = _failed_job(trial.evidence.ranks)
    if not ranks:
        return Blame()
    return _with_nodes(_misnumbered(ranks) or _signalled(ranks) or _by_progress(ranks), ranks)
