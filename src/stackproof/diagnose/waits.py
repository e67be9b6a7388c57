"""The rules for a picture in which ranks wait in collectives."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from stackproof.diagnose import mismatch, stacks
from stackproof.diagnose.mismatch import Side
from stackproof.diagnose.picture import Group, Picture, Source
from stackproof.diagnose.suspects import Blame, BlameKind, Case, at, joined, listed, name, say
from stackproof_suites.evidence import snapshot
from stackproof_suites.evidence.calls import UNNAMED
from stackproof_suites.evidence.failure_order import raised_its_own_error
from stackproof_suites.protocol import Call, GroupKind, Phase


@dataclass(frozen=True)
class Wait:
    """The nth collective of a group, which is not finished."""

    group: Group
    number: int
    inside: tuple[int, ...]
    absent: frozenset[int]  # members that have not made it


def waits_of(picture: Picture) -> list[Wait]:
    found = []
    for group in picture.groups:
        inside: dict[int, list[int]] = defaultdict(list)
        for rank, member in group.seen.items():
            if member.waits_in:
                inside[member.waits_in].append(rank)
        for number, ranks in inside.items():
            absent = frozenset(rank for rank, member in group.seen.items() if member.submitted < number)
            found.append(Wait(group, number, tuple(sorted(ranks)), absent))
    return found


def _call(wait: Wait, picture: Picture) -> Call:
    """The call as those inside made it. A source that only counts leaves its name to their stacks."""
    known = (wait.group.seen[rank].calls.get(wait.number) for rank in wait.inside)
    first = picture.ranks.get(wait.inside[0])
    call = next(filter(None, known), Call(wait.number, (first and stacks.waits_in(first)) or UNNAMED))
    return call._replace(site=call.site or picture.site_of(wait.inside[0]))


def describe(wait: Wait, picture: Picture) -> str:
    """Like "ranks 0 and 2 wait in all_reduce #4 at train.py:13"."""
    call = _call(wait, picture)
    # Stacks have no numbers, and nor have the newest watchdog's lines.
    is_unnumbered = wait.group.source is Source.STACKS or (wait.number, call.op) == (1, UNNAMED)
    where = f"in {call.op}" if is_unnumbered else f"in {call.op.replace(UNNAMED, 'collective')} #{wait.number}"
    if call.op == stacks.GPU_WAIT:
        where = "for the GPU"
    if wait.group.kind is not GroupKind.DEFAULT:
        where += f" of {wait.group.title}"
    where += at(call.site)
    if any(map(picture.is_alive, wait.inside)):
        return say(wait.inside, f"waits {where}", f"wait {where}")
    return say(wait.inside, f"waited {where}")


def _side(ranks: Collection[int], call: Call | None, group: Group, number: int) -> Side:
    known = (each for rank in ranks for each in group.seen[rank].calls.values())
    earlier = frozenset(each._replace(number=0) for each in known if each.number < number)
    return Side(tuple(sorted(ranks)), call, earlier)


def _sides(group: Group, number: int, calls: Mapping[int, Call], key: Callable[[Call], object]) -> list[Side]:
    alike: dict[object, list[int]] = defaultdict(list)
    for rank, call in calls.items():
        alike[key(call)].append(rank)
    if len(alike) < 2:
        return []
    return [_side(ranks, calls[ranks[0]], group, number) for ranks in alike.values()]


def _different_calls(group: Group, picture: Picture) -> Blame | None:
    """The first sequence number at which the backend was handed different calls or sizes."""
    if group.source in (Source.HOOKS, Source.STACKS) or group.kind is GroupKind.CHANNEL:
        return None
    by_number: dict[int, dict[int, Call]] = defaultdict(dict)
    for rank, member in group.seen.items():
        for number, call in member.calls.items():
            by_number[number][rank] = call
    for number, calls in sorted(by_number.items()):
        sized = {rank: call for rank, call in calls.items() if call.size}
        sides = _sides(group, number, calls, lambda call: call.op)
        sides = sides or _sides(group, number, sized, lambda call: call.size)
        if sides:
            return mismatch.between(sides, picture, BlameKind.DIFFERENT_CALLS)
    return None


def _has_left(rank: int, wait: Wait, picture: Picture) -> bool:
    """Whether a rank of the user's job will never make the call. Our own checks make the same calls on every rank."""
    mine, theirs = picture.ranks.get(rank), picture.ranks.get(wait.inside[0])
    if not (mine and theirs and mine.in_user_job) or mine.failed_t:
        return False
    if mine.finished or mine.phase is Phase.TEARDOWN:
        return True
    lines = picture.lines
    return stacks.is_past_the_loop(mine, theirs, lines) and not stacks.may_come_round(mine, theirs, lines)


def whereabouts(ranks: Iterable[int], picture: Picture) -> Blame:
    """The user's lines on which ranks stand. One that waits for a batch is followed into its loader's workers."""
    workers = {each.of_rank: site for each in picture.helpers if (site := stacks.worker_site(each))}
    alike: dict[tuple[str, bool], list[int]] = defaultdict(list)
    loading = False
    for rank in sorted(ranks):
        waits_for_loader = rank in picture.ranks and snapshot.waits_for_loader(picture.ranks[rank])
        loading = loading or waits_for_loader
        if waits_for_loader and rank in workers:
            alike[workers[rank], True].append(rank)
        elif site := picture.site_of(rank):
            alike[site, False].append(rank)
    clauses = [
        f"a loader worker of {name(there)} is{at(site)}" if in_worker else say(there, f"is{at(site)}", f"are{at(site)}")
        for (site, in_worker), there in alike.items()
    ]
    first_site = next((site for site, _ in alike), None)
    return Blame(text=", ".join(listed(clauses)), case=Case.LOADER if loading else Case.GENERAL, site=first_site)


def _of_absence(wait: Wait, idle: Collection[int], picture: Picture) -> Blame:
    call = _call(wait, picture)
    if all(_has_left(rank, wait, picture) for rank in idle):
        sides = [_side(wait.inside, call, wait.group, wait.number), _side(idle, None, wait.group, wait.number)]
        return mismatch.between(sides, picture, BlameKind.LEFT)
    found = whereabouts(idle, picture)
    waiting = f"{found.text} while {describe(wait, picture)}" if found.text else describe(wait, picture)
    absent = ("is in no collective", "are in no collective") if call.op == stacks.GPU_WAIT else ("never entered it",)
    text = joined(waiting, say(idle, *absent))
    case = Case.NEW_GROUP if call.op == "new_group" else found.case
    return Blame(tuple(sorted(idle)), text, BlameKind.ABSENT, case=case, site=found.site or call.site)


def _disagreement(wait: Wait, picture: Picture) -> Blame | None:
    """What the hooks or the stacks show of ranks that are all in their nth call."""
    group = wait.group
    if group.source not in (Source.HOOKS, Source.STACKS) or group.kind is GroupKind.CHANNEL:
        return None
    calls = {rank: group.seen[rank].calls[wait.number] for rank in wait.inside}
    # A rank that waits for its GPU may have queued any call.
    if any(call.op == stacks.GPU_WAIT for call in calls.values()):
        return None
    if sides := _sides(group, wait.number, calls, lambda call: call.op):
        kind = BlameKind.DIFFERENT_CALLS if group.source is Source.HOOKS else BlameKind.DIFFERENT_PLACES
        return mismatch.between(sides, picture, kind)
    if sides := _sides(group, wait.number, calls, lambda call: call.site):
        return mismatch.between(sides, picture, BlameKind.DIFFERENT_PLACES)
    return None


def _of_unseen(wait: Wait, picture: Picture) -> Blame:
    unseen = wait.group.unseen
    if picture.ranks and not unseen & set(picture.ranks):
        told = say(unseen, "is elsewhere and unseen: look on its host", "are elsewhere and unseen: look on their hosts")
    else:
        pronoun = "they" if len(unseen) > 1 else "it"
        told = f"{name(unseen)} left nothing in {wait.group.source}, so how far {pronoun} got is unseen"
    # In a log, a few ranks that keep silent while the rest time out did not reach the call.
    suspects = unseen if not picture.ranks and len(unseen) < len(wait.inside) else ()
    text = joined(describe(wait, picture), told)
    return Blame(tuple(sorted(suspects)), text, BlameKind.UNSEEN, site=_call(wait, picture).site)


def _of_all_inside(wait: Wait, picture: Picture) -> Blame:
    """No member that can be seen is absent."""
    group = wait.group
    if found := _disagreement(wait, picture):
        return found
    # On CUDA a call returns once it is queued, so a rank that is still in the call holds the others up.
    late = tuple(rank for rank in wait.inside if not group.seen[rank].returned)
    queued = tuple(rank for rank in wait.inside if group.seen[rank].returned)
    if late and queued:
        waiting = describe(replace(wait, inside=queued), picture)
        return Blame(late, joined(waiting, say(late, "entered it but never queued it")))
    if group.unseen:
        return _of_unseen(wait, picture)
    waiting, site = describe(wait, picture), _call(wait, picture).site
    # torch may have refused the call before the backend saw it, or the work around the call may have failed.
    raised = any(picture.ranks[rank].failed_t for rank in late)
    raised = raised or any(raised_its_own_error(picture.ranks[rank]) for rank in wait.inside if rank in picture.ranks)
    if raised or not group.complete or group.source is Source.STACKS:
        return Blame((), waiting, site=site)
    return Blame((), joined(waiting, "every rank entered it, so suspect the transport"), BlameKind.TRANSPORT, site=site)


def _cycle(waits: Sequence[Wait]) -> Sequence[Wait]:
    """Without the waits of ranks that nobody waits for."""
    while True:
        awaited = {rank for wait in waits for rank in wait.absent}
        kept = [wait for wait in waits if awaited.intersection(wait.inside)]
        if len(kept) in (len(waits), 0):
            return waits
        waits = kept


def _of_a_deadlock(waits: Sequence[Wait], picture: Picture) -> Blame:
    sides = [_side(wait.inside, _call(wait, picture), wait.group, wait.number) for wait in waits]
    clauses = listed([describe(wait, picture) for wait in waits])
    text = joined(*clauses, "they wait for each other")
    if len(sides) < 2:
        return Blame((), text, BlameKind.DEADLOCK)
    # Each side's earlier calls are from another group, so they cannot be compared.
    found = mismatch.between([replace(side, earlier=frozenset()) for side in sides], picture, BlameKind.DEADLOCK)
    return replace(found, text=text)


def judge(picture: Picture) -> Blame | None:
    """None if no rank waits."""
    waits = waits_of(picture)
    if not waits:
        return None
    for group in {id(wait.group): wait.group for wait in waits}.values():
        if found := _different_calls(group, picture):
            return found
    # Follow the chain of waits to a rank that is itself waiting for nobody.
    waiting = {rank for wait in waits for rank in wait.inside}
    for wait in waits:
        if idle := wait.absent - waiting:
            return _of_absence(wait, idle, picture)
    for wait in waits:
        if not wait.absent:
            return _of_all_inside(wait, picture)
    # A rank may have posted a call without waiting for it.
    busy = {rank for rank in waiting if rank in picture.ranks and stacks.is_busy(picture.ranks[rank])}
    for wait in waits:
        if wait.absent & busy and not busy.intersection(wait.inside):
            return _of_absence(wait, wait.absent & busy, picture)
    return _of_a_deadlock(_cycle(waits), picture)
