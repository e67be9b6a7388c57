"""One model of a stuck job, whichever source filled it: how far each rank has got in each process group."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from stackproof.diagnose import ras, stacks, watchdog
from stackproof_suites.evidence import counts, recording
from stackproof_suites.evidence.counts import Groups
from stackproof_suites.protocol import (
    Call,
    Evidence,
    GroupProgress,
    Outcome,
    Phase,
    ProcessState,
    RankSnapshot,
    SourceLine,
)

WORLD = "world"


class Source(StrEnum):
    RECORDER = "the flight recorder"
    HOOKS = "the hooks' counts"
    RAS = "NCCL's RAS"
    WATCHDOG = "the watchdog's lines"
    STACKS = "the stacks"


@dataclass(frozen=True)
class Member:
    """One rank in one group."""

    submitted: int = 0  # how many calls it has handed to the backend
    waits_in: int | None = None  # the number of the call that holds it up
    calls: Mapping[int, Call] = field(default_factory=dict)  # those that are known, by their numbers
    returned: bool = True  # its last call is queued, and has come back to the caller


@dataclass(frozen=True)
class Group:
    title: str
    source: Source
    seen: Mapping[int, Member]
    unseen: frozenset[int]  # members of which the source says nothing
    complete: bool = True  # False where its members are not listed, so that there may be more

    @property
    def is_default(self) -> bool:
        return self.title == WORLD or self.title.endswith("default group")


@dataclass(frozen=True)
class Picture:
    groups: Sequence[Group]
    ranks: Mapping[int, RankSnapshot] = field(default_factory=dict)  # their stacks and states; a log has none
    helpers: Sequence[RankSnapshot] = ()  # the job's other processes
    lines: Mapping[str, SourceLine] = field(default_factory=dict)

    def site_of(self, rank: int) -> str | None:
        """The user's line on which a rank stands."""
        return stacks.own_site(self.ranks[rank]) if rank in self.ranks else None

    def is_alive(self, rank: int) -> bool:
        return rank in self.ranks and self.ranks[rank].outcome is Outcome.HANG


def _parts(progress: Mapping[int, Groups]) -> dict[counts.GroupKey, dict[int, GroupProgress]]:
    found: dict[counts.GroupKey, dict[int, GroupProgress]] = defaultdict(dict)
    for rank, groups in progress.items():
        for title, group in groups.items():
            found[counts.key(title, group)][rank] = group
    return found


def _group(title: str, source: Source, seen: dict[int, Member], members: set[int], covered: set[int]) -> Group:
    """A member that the source covers, but that has no entry for the group, has made no call in it."""
    idle = {rank: Member() for rank in members & covered if rank not in seen}
    return Group(title, source, {**seen, **idle}, frozenset(members - covered - set(seen)))


def _recorded_member(progress: GroupProgress, front: int) -> Member:
    waits_in = min(front, progress.entered) if progress.unfinished else None
    calls = {call.number: call for call in progress.calls}
    if progress.op:
        # RAS and a channel count calls of one kind. Of the others only the last is known here.
        number = progress.entered if progress.calls or progress.site else waits_in or progress.entered
        calls.setdefault(number, Call(number, progress.op, "", progress.site))
    return Member(progress.entered, waits_in, calls)


def of_records(source: Source, progress: Mapping[int, Groups], world: int) -> list[Group]:
    """From a source that counts what the backend was handed. `progress` has each rank that it covers."""
    corrected = dict(zip(progress, counts.clamped(list(progress.values())), strict=True))
    groups = []
    for (title, _), part in _parts(corrected).items():
        # A rank may be slow to mark a call as done, but all have made one that any has finished.
        front = max(each.done for each in part.values()) + 1
        if any(each.entered >= front for each in part.values()):
            part = {rank: each._replace(done=min(each.entered, front - 1)) for rank, each in part.items()}
        seen = {rank: _recorded_member(each, front) for rank, each in part.items()}
        listed = next((each.members for each in part.values() if each.members), None)
        if not listed and not title.endswith("default group"):
            groups.append(Group(title, source, seen, frozenset(), complete=False))
            continue
        # A log may have a rank's line for one group and not for another.
        covered = set(part if source is Source.WATCHDOG else progress)
        groups.append(_group(title, source, seen, set(listed or range(world)), covered))
    return groups


def _hooked_member(progress: GroupProgress, rank: RankSnapshot) -> Member:
    # A call that blocks on the host, as Gloo's do, has been handed over although it has not returned.
    is_held_elsewhere = stacks.outside_torch(rank) or rank.state is ProcessState.STOPPED
    submitted = progress.queued if is_held_elsewhere else progress.entered
    waits = progress.unfinished and submitted == progress.entered
    call = Call(progress.entered, progress.op, "", progress.site)
    return Member(submitted, submitted if waits else None, {call.number: call}, progress.queued == progress.entered)


def _of_hooks(ranks: Mapping[int, RankSnapshot], world: int) -> list[Group]:
    groups = []
    for (title, _), part in _parts({number: rank.groups for number, rank in ranks.items()}).items():
        seen = {number: _hooked_member(each, ranks[number]) for number, each in part.items()}
        members = next(iter(part.values())).members or range(world)
        groups.append(_group(title, Source.HOOKS, seen, set(members), set(ranks)))
    return groups


def _recordings(ranks: Mapping[int, RankSnapshot]) -> dict[int, Groups]:
    # Without entries there is only a backend's count, in which some releases include each rank's sends.
    has_messages = any(recording.is_channel(title) for rank in ranks.values() for title in rank.groups)
    found = {}
    for number, rank in ranks.items():
        if rank.recorded is not None:
            found[number] = {
                # Not every dump lists the members of the whole world, so none does here.
                title: group._replace(members=None) if title.endswith("default group") else group
                for title, group in rank.recorded.items()
                if group.op or not has_messages
            }
    return found


def _with_unrecorded(recorded: list[Group], hooked: list[Group]) -> list[Group]:
    """The recorder does not see new_group, monitored_barrier or Gloo's messages."""
    waiting = {rank for group in recorded for rank, member in group.seen.items() if member.waits_in}

    def shows_more(group: Group) -> bool:
        waits = {rank: member for rank, member in group.seen.items() if member.waits_in}
        if recording.is_channel(group.title):
            return bool(waits)
        return any(not member.returned and rank not in waiting for rank, member in waits.items())

    carried = list(filter(shows_more, hooked))
    titles = {group.title for group in carried}
    return [*(group for group in recorded if group.title not in titles), *carried]


def _of_stacks(ranks: Mapping[int, RankSnapshot], world: int) -> list[Group]:
    """Stacks have no numbers, so each rank that waits is taken to be in the first call of one group."""
    if any(not rank.in_user_job or rank.phase in (Phase.IMPORT, Phase.RENDEZVOUS) for rank in ranks.values()):
        return []
    seen = {}
    for number, rank in ranks.items():
        op = stacks.waits_in(rank) if rank.phase is not Phase.TEARDOWN else None
        if op:
            seen[number] = Member(1, 1, {1: Call(1, op, "", stacks.own_site(rank))})
        elif rank.stack or rank.finished:
            seen[number] = Member()
    return [Group(WORLD, Source.STACKS, seen, frozenset(set(range(world)) - set(seen)))]


def _from_each_source(ranks: Mapping[int, RankSnapshot], evidence: Evidence) -> Iterator[list[Group]]:
    world = max(max(number + 1, rank.world or 0) for number, rank in ranks.items())
    hooked = _of_hooks(ranks, world)
    recorded = _with_unrecorded(of_records(Source.RECORDER, _recordings(ranks), world), hooked)
    # Only a check's own counts say which of several starts it was.
    has_restarted = any(group.title.startswith(f"{WORLD} ") for group in hooked)
    yield recorded if any(group.source is Source.RECORDER for group in recorded) and not has_restarted else []
    yield hooked
    yield of_records(Source.RAS, ras.progress(evidence.ras or "", ranks.values(), world), world)
    yield of_records(Source.WATCHDOG, watchdog.progress(evidence.launcher_log), world)
    yield _of_stacks(ranks, world)


def pictures(ranks: Sequence[RankSnapshot], evidence: Evidence) -> Iterator[Picture]:
    """What each source shows of these ranks, the most telling source first."""
    by_number = {rank.rank: rank for rank in ranks if rank.rank is not None}
    lines = {line.site: line for line in evidence.source}
    if by_number:
        for groups in _from_each_source(by_number, evidence):
            yield Picture(groups, by_number, evidence.processes, lines)
