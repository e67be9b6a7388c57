"""Names the rank that the others were waiting for, where the evidence shows one."""

import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stackproof.diagnose import stacks, waits
from stackproof.diagnose.picture import Picture, Source, pictures
from stackproof.diagnose.suspects import LISTED_RANKS, Blame, BlameKind, joined, name, say, short
from stackproof.store import Trial
from stackproof.store.soundness import MOST_RANKS
from stackproof_suites.evidence import failure_order
from stackproof_suites.protocol import PHASES, Evidence, Outcome, Phase, ProcessState, RankSnapshot

Ranks = Sequence[RankSnapshot]


def _numbers(ranks: Ranks) -> tuple[int, ...]:
    return tuple(sorted({rank.rank for rank in ranks if rank.rank is not None}))


def _say(ranks: Ranks, of_one: str, of_many: str | None = None) -> str:
    return say(_numbers(ranks), of_one, of_many)


def _blame(suspects: Ranks, *clauses: str, kind: BlameKind = BlameKind.OTHER) -> Blame:
    return Blame(_numbers(suspects), joined(*clauses), kind)


def _gives_way(found: Blame, later: Blame, picture: Picture) -> bool:
    """Whether a later source says more than an earlier one."""
    if found.kind is BlameKind.UNSEEN:
        return bool(later.ranks)
    sources = {group.source for group in picture.groups}
    if not any(rank.in_user_job for rank in picture.ranks.values()):
        # A check's own counts have the names that it gives to its calls and groups.
        return sources == {Source.HOOKS} and (later.kind, later.ranks) == (found.kind, found.ranks)
    # The hooks do not see what DDP sends from C++, so a rank that seems absent may be in such a call.
    unrecorded = not any(rank.flight_recorder for rank in picture.ranks.values())
    return unrecorded and found.kind is BlameKind.ABSENT and later.kind is BlameKind.DIFFERENT_PLACES


def _in_collectives(ranks: Ranks, evidence: Evidence) -> tuple[Blame | None, Picture]:
    """What the most telling source shows, if any rank waits in a collective."""
    found: Blame | None = None
    chosen = Picture([])
    for picture in pictures(ranks, evidence):
        later = waits.judge(picture)
        if not found or (later and _gives_way(found, later, picture)):
            found, chosen = later, picture
    return found, chosen


def _with_lines(found: Blame, ranks: Ranks, picture: Picture) -> Blame:
    """Led by the user's lines on which these ranks stand."""
    there = waits.whereabouts(_numbers(ranks), picture)
    return replace(found, text=joined(there.text, found.text), case=there.case, site=there.site)


def _in_phases(ranks: Ranks, picture: Picture) -> Blame:
    """What the phases of the hung ranks show."""
    stuck = [rank for rank in ranks if rank.outcome is Outcome.HANG]
    if not stuck:
        return Blame()
    phase = min((rank.phase for rank in stuck), key=PHASES.index)
    behind = [rank for rank in stuck if rank.phase is phase]
    outside = [rank for rank in behind if stacks.outside_torch(rank)]
    inside = [rank for rank in behind if not stacks.outside_torch(rank)]
    elsewhere = set(range(ranks[0].world or 0)) - set(_numbers(ranks))
    if elsewhere and phase is Phase.WORK and all(rank.stack and not stacks.waits_in(rank) for rank in behind):
        told = _say(behind, "is in no collective", "are in no collective")
        unseen = say(elsewhere, "is elsewhere and unseen", "are elsewhere and unseen")
        return _with_lines(_blame(behind, told, unseen, kind=BlameKind.OUTSIDE), behind, picture)
    if outside and inside and not (phase is Phase.WORK and ranks[0].in_user_job):
        place = "a call of torch" if phase is Phase.WORK else phase
        waiting = _say(inside, f"waits in {place}", f"wait in {place}")
        found = _blame(outside, waiting, _say(outside, "never entered it"), kind=BlameKind.OUTSIDE)
        return _with_lines(found, outside, picture)
    when = "after start-up" if phase is Phase.WORK else f"in {phase}"
    told = _say(behind, f"is stuck {when}", f"are stuck {when}")
    if len(behind) == len(ranks):
        return _with_lines(_blame([], told), behind, picture)
    return _with_lines(_blame(behind, told, "the others got further", kind=BlameKind.BEHIND), behind, picture)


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


def _still_waiting(picture: Picture) -> str:
    clauses = []
    for wait in waits.waits_of(picture)[:LISTED_RANKS]:
        hung = tuple(rank for rank in wait.inside if picture.is_alive(rank))
        if hung:
            clauses.append(waits.describe(replace(wait, inside=hung), picture))
    return joined(*clauses)


def _signalled(ranks: Ranks, picture: Picture) -> Blame | None:
    stopped = [rank for rank in ranks if rank.state is ProcessState.STOPPED]
    if stopped:
        told = _say(stopped, "is stopped", "are stopped")
        return _blame(stopped, _still_waiting(picture), told, kind=BlameKind.STOPPED)
    killed = [rank for rank in ranks if rank.exit_code == -signal.SIGKILL]
    if killed:
        return _blame(killed, _still_waiting(picture), _say(killed, "was killed", "were killed"))
    return None


def _explains_the_failures(found: Blame, ranks: Ranks) -> bool:
    """A rank that failed while it waited for one that lived on is a victim, not a cause."""
    if found.kind in (BlameKind.DIFFERENT_CALLS, BlameKind.DIFFERENT_PLACES, BlameKind.LEFT):
        return True
    lived_on = [rank for rank in ranks if rank.state is not ProcessState.GONE or rank.finished or rank.outlived]
    return any(rank.rank in found.ranks for rank in lived_on)


def _first_to_fail(failed: Ranks, found: Blame | None, picture: Picture) -> Blame:
    first = failed[0]
    # When all fail, the order is often chance; then only a crash or an error outside any wait points at a rank.
    waited = first.phase is Phase.RENDEZVOUS or any(first.rank in wait.inside for wait in waits.waits_of(picture))
    was_lost = failure_order.raised_its_own_error(first) and all(map(failure_order.lost_a_peer, failed[1:]))
    is_suspect = len(failed) == 1 or first.died_silently or was_lost or not waited
    waiting = _still_waiting(picture)
    if found and not is_suspect and not found.ranks:
        waiting = found.text
    message = (first.message or first.outcome).splitlines()[0][:300]
    return _blame([first] if is_suspect else [], waiting, f"rank {first.rank} failed first: {message}")


def _all_alike(ranks: Ranks, picture: Picture) -> Blame | None:
    """Ranks that all raise one error of their own wait for nobody, whatever calls they leave unfinished."""
    errors = {(rank.message or "").partition("\n")[0] for rank in ranks}
    if len(ranks) < 2 or len(errors) > 1 or not all(map(failure_order.raised_its_own_error, ranks)):
        return None
    who = "every rank" if len(ranks) >= (ranks[0].world or 0) else name(_numbers(ranks))
    return _with_lines(_blame([], f"{who} raised the same error: {errors.pop()[:300]}"), ranks, picture)


def _by_progress(ranks: Ranks, found: Blame | None, picture: Picture) -> Blame:
    failed = failure_order.in_order([rank for rank in ranks if rank.failed_t])
    if not failed:
        return found or _in_phases(ranks, picture)
    if found and _explains_the_failures(found, ranks):
        return found
    if alike := _all_alike(ranks, picture):
        return alike
    if any(rank.outcome is Outcome.HANG and stacks.outside_torch(rank) for rank in ranks):
        return _in_phases(ranks, picture)
    return _first_to_fail(failed, found, picture)


def _with_source_text(found: Blame, picture: Picture) -> Blame:
    line = picture.lines.get(found.site or "")
    if not line or not line.text:
        return found
    return replace(found, text=f"{found.text}; {short(line.site)} reads `{line.text}`")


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


def _believable(rank: RankSnapshot) -> RankSnapshot:
    """A job's RANK and WORLD_SIZE may hold anything, and the rules list every rank up to them."""
    world = rank.world if (rank.world or 0) <= MOST_RANKS else None
    return rank._replace(rank=rank.rank if (rank.rank or 0) <= MOST_RANKS else None, world=world)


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
    ranks = _failed_job(list(map(_believable, trial.evidence.ranks)))
    if not ranks:
        return Blame()
    waiting, picture = _in_collectives(ranks, trial.evidence)
    found = _misnumbered(ranks) or _signalled(ranks, picture) or _by_progress(ranks, waiting, picture)
    return _with_source_text(_with_nodes(found, ranks), picture)
