"""One model of a stuck job, whichever source filled it: how far each rank has got in each process group."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from stackproof.diagnose import ras, stacks, watchdog
from stackproof_suites.evidence import counts
from stackproof_suites.evidence.counts import Groups
from stackproof_suites.protocol import (
    Call,
    Evidence,
    GroupKind,
    GroupProgress,
    Outcome,
    Phase,
    ProcessState,
    RankSnapshot,
    SourceLine,
)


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
    calls: Mapping[int, Call] = field(default_factory=dict)  # number -> call, for the calls that are known
    returned: bool = True  # the rank's last call is queued, and has come back to the caller


@dataclass(frozen=True)
class Group:
    """One process group, as one source shows it."""

    title: str
    kind: GroupKind
    source: Source
    seen: Mapping[int, Member]
    unseen: frozenset[int]  # members of which the source says nothing
    complete: bool = True  # False where its members are not listed, so that there may be more


@dataclass(frozen=True)
class Picture:
    """What one source of evidence shows of a job's process groups, with what is known of its processes."""

    groups: Sequence[Group]
    ranks: Mapping[int, RankSnapshot] = field(default_factory=dict)  # the ranks' stacks and states; a log has none
    helpers: Sequence[RankSnapshot] = ()  # the job's other processes
    lines: Mapping[str, SourceLine] = field(default_factory=dict)

    def site_of(self, rank: int) -> str | None:
        """Return the user's line on which a rank stands."""
        return stacks.own_site(self.ranks[rank]) if rank in self.ranks else None

    def is_alive(self, rank: int) -> bool:
        return rank in self.ranks and self.ranks[rank].outcome is Outcome.HANG


def _by_group(progress: Mapping[int, Groups]) -> list[tuple[str, GroupKind, dict[int, GroupProgress]]]:
    """Turn each rank's groups into each group's title, kind and progress by rank."""
    kinds = {}
    by_group: dict[counts.GroupKey, dict[int, GroupProgress]] = defaultdict(dict)
    for rank, groups in progress.items():
        for title, group in groups.items():
            key = counts.key(title, group)
            kinds[key] = group.kind
            by_group[key][rank] = group
    return [(key[0], kinds[key], by_rank) for key, by_rank in by_group.items()]


def _listed_members(by_rank: Mapping[int, GroupProgress]) -> list[int] | None:
    for progress in by_rank.values():
        if progress.members:
            return progress.members
    return None


def _group(
    title: str, kind: GroupKind, source: Source, seen: dict[int, Member], members: set[int], covered: set[int]
) -> Group:
    """Make a group. `covered` are the ranks of which the source has any data, and `seen` those with an entry for it.

    So a member that is covered but not seen has made no call in this group, and any other member is unseen.
    """
    idle = {rank: Member() for rank in members & covered if rank not in seen}
    unseen = frozenset(members - covered - set(seen))
    return Group(title, kind, source, {**seen, **idle}, unseen)


def _backend_member(progress: GroupProgress, first_unfinished: int) -> Member:
    waits_in = min(first_unfinished, progress.entered) if progress.unfinished else None
    calls = {call.number: call for call in progress.calls}
    if progress.op:
        # RAS and send/recv channels give neither calls nor a site. They count calls of one kind, so their `op` is
        # also the call in which the rank waits. In other sources, `op` is only the last call that was entered.
        counts_one_kind = not (progress.calls or progress.site)
        number = waits_in if waits_in and counts_one_kind else progress.entered
        calls.setdefault(number, Call(number, progress.op, "", progress.site))
    return Member(progress.entered, waits_in, calls)


def _backend_members(by_rank: Mapping[int, GroupProgress]) -> dict[int, Member]:
    """Return the members of one group, each with the call that holds it up."""
    done_by_some_rank = max(progress.done for progress in by_rank.values())
    # If a rank has entered a later call, the group has moved on, and a rank with a lower `done` is merely slow to
    # count. If none has, such a rank really is still in its call, so its count must stand.
    has_moved_on = any(progress.entered > done_by_some_rank for progress in by_rank.values())
    members = {}
    for rank, progress in by_rank.items():
        done = min(progress.entered, done_by_some_rank) if has_moved_on else progress.done
        members[rank] = _backend_member(progress._replace(done=done), first_unfinished=done_by_some_rank + 1)
    return members


def groups_from_backend_counts(source: Source, progress: Mapping[int, Groups], world: int) -> list[Group]:
    """Return the groups of a source that counts what the backend was handed. `progress` has each rank it covers."""
    # First lower the counts: a call is not done until all members have entered it.
    corrected = dict(zip(progress, counts.clamped(list(progress.values())), strict=True))
    groups = []
    for title, kind, by_rank in _by_group(corrected):
        seen = _backend_members(by_rank)
        members = _listed_members(by_rank)
        if not members and kind is not GroupKind.DEFAULT:
            groups.append(Group(title, kind, source, seen, frozenset(), complete=False))
            continue
        # A log may have a rank's line for one group and not for another.
        covered = set(by_rank if source is Source.WATCHDOG else progress)
        groups.append(_group(title, kind, source, seen, set(members or range(world)), covered))
    return groups


def _hooked_member(progress: GroupProgress, rank: RankSnapshot) -> Member:
    # The hooks count a call as queued only when it returns, but a blocking call (Gloo's) is with the backend before
    # then. So an entered call counts as submitted, unless the rank is stopped or outside torch.
    is_held_elsewhere = stacks.outside_torch(rank) or rank.state is ProcessState.STOPPED
    submitted = progress.queued if is_held_elsewhere else progress.entered
    waits = progress.unfinished and submitted == progress.entered
    call = Call(progress.entered, progress.op, "", progress.site)
    return Member(
        submitted=submitted,
        waits_in=submitted if waits else None,
        calls={call.number: call},
        returned=progress.queued == progress.entered,
    )


def _hooked_groups(ranks: Mapping[int, RankSnapshot], world: int) -> list[Group]:
    groups = []
    for title, kind, by_rank in _by_group({number: rank.groups for number, rank in ranks.items()}):
        seen = {number: _hooked_member(progress, ranks[number]) for number, progress in by_rank.items()}
        members = _listed_members(by_rank) or range(world)
        groups.append(_group(title, kind, Source.HOOKS, seen, set(members), set(ranks)))
    return groups


def _recordings(ranks: Mapping[int, RankSnapshot]) -> dict[int, Groups]:
    """Return what the flight recorder of each rank says, as far as the ranks can be compared by it."""
    uses_send_recv = any(group.kind is GroupKind.CHANNEL for rank in ranks.values() for group in rank.groups.values())
    recordings: dict[int, Groups] = {}
    for number, rank in ranks.items():
        if rank.recorded is None:
            continue
        recordings[number] = {}
        for title, group in rank.recorded.items():
            # Without entries there is only a backend's count, in which some releases include each rank's sends.
            has_no_entries = not group.op
            if uses_send_recv and has_no_entries:
                continue
            # Only some dumps list the default group's members. Drop that list, so that all ranks' groups get one key.
            members = None if group.kind is GroupKind.DEFAULT else group.members
            recordings[number][title] = group._replace(members=members)
    return recordings


def _add_unrecorded_waits(recorded: list[Group], hooked: list[Group]) -> list[Group]:
    """Add the waits that only the hooks see: those in new_group, monitored_barrier and Gloo's messages."""
    waiting = {rank for group in recorded for rank, member in group.seen.items() if member.waits_in}

    def shows_more(group: Group) -> bool:
        waits = {rank: member for rank, member in group.seen.items() if member.waits_in}
        if group.kind is GroupKind.CHANNEL:
            return bool(waits)
        return any(not member.returned and rank not in waiting for rank, member in waits.items())

    added = list(filter(shows_more, hooked))
    replaced = {group.title for group in added}
    return [group for group in recorded if group.title not in replaced] + added


def _groups_from_stacks(ranks: Mapping[int, RankSnapshot], world: int) -> list[Group]:
    """Take each rank that waits to be in the first call of the default group, since stacks have no numbers."""
    if any(not rank.in_user_job or rank.phase in (Phase.IMPORT, Phase.RENDEZVOUS) for rank in ranks.values()):
        return []
    seen = {}
    for number, rank in ranks.items():
        op = stacks.waits_in(rank) if rank.phase is not Phase.TEARDOWN else None
        if op:
            seen[number] = Member(submitted=1, waits_in=1, calls={1: Call(1, op, "", stacks.own_site(rank))})
        elif rank.stack or rank.finished:
            seen[number] = Member()
    unseen = frozenset(range(world)).difference(seen)
    return [Group("world", GroupKind.DEFAULT, Source.STACKS, seen, unseen)]


def _from_each_source(ranks: Mapping[int, RankSnapshot], evidence: Evidence) -> Iterator[list[Group]]:
    world = max(max(number + 1, rank.world or 0) for number, rank in ranks.items())
    hooked = _hooked_groups(ranks, world)
    recorded = _add_unrecorded_waits(groups_from_backend_counts(Source.RECORDER, _recordings(ranks), world), hooked)
    has_recorder = any(group.source is Source.RECORDER for group in recorded)
    # Only a check's own counts say which of several starts it was.
    has_restarted = any(group.kind is GroupKind.RESTARTED for group in hooked)
    yield recorded if has_recorder and not has_restarted else []
    yield hooked
    yield groups_from_backend_counts(Source.RAS, ras.progress(evidence.ras or "", ranks.values(), world), world)
    yield groups_from_backend_counts(Source.WATCHDOG, watchdog.progress(evidence.launcher_log), world)
    yield _groups_from_stacks(ranks, world)


def pictures(ranks: Sequence[RankSnapshot], evidence: Evidence) -> Iterator[Picture]:
    """Yield what each source shows of these ranks, the most telling source first."""
    by_number = {rank.rank: rank for rank in ranks if rank.rank is not None}
    lines = {line.site: line for line in evidence.source}
    if by_number:
        for groups in _from_each_source(by_number, evidence):
            yield Picture(groups, by_number, evidence.processes, lines)
