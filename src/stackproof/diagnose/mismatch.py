"""Where ranks disagree about a collective: which of them depart from the rest, and in what way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stackproof.diagnose import stacks
from stackproof.diagnose.picture import Picture
from stackproof.diagnose.suspects import Blame, BlameKind, Case, at, joined, listed, say
from stackproof_suites.evidence.calls import BACKWARD
from stackproof_suites.protocol import Call


@dataclass(frozen=True)
class Side:
    """Ranks that did the same at the point of disagreement."""

    ranks: tuple[int, ...]
    call: Call | None  # None: they made no call
    earlier: frozenset[Call] = frozenset()  # the calls before it that are known, without their numbers

    @property
    def places(self) -> set[tuple[str, str | None]]:
        return {(call.op, call.site) for call in self.earlier}


def _site(side: Side, picture: Picture) -> str | None:
    """A call from autograd's thread has no line of its own."""
    return (side.call and side.call.site) or picture.site_of(side.ranks[0])


def _extra_call(side: Side, sides: Sequence[Side]) -> Call | None:
    """An earlier call from a line that only this side has. It was paired with another call, and the counts drifted."""
    others = [other for other in sides if other is not side]
    theirs = set().union(*(other.places for other in others))
    if not all(other.earlier for other in others) or theirs - side.places:
        return None
    own = sorted(call for call in side.earlier if call.site and (call.op, call.site) not in theirs)
    return own[0] if own else None


def _is_from_a_new_line(side: Side, sides: Sequence[Side]) -> bool:
    return side.call is not None and all((side.call.op, side.call.site) not in each.places for each in sides)


def _has_a_new_size(side: Side, sides: Sequence[Side]) -> bool:
    return side.call is not None and all(side.call._replace(number=0) not in each.earlier for each in sides)


def _is_a_step_short(side: Side, sides: Sequence[Side], picture: Picture) -> bool:
    """The others make one of the loop's calls once more, while it has left the loop or has ended."""
    others = [other for other in sides if other is not side and other.call]
    if not others or any(side.earlier and _is_from_a_new_line(other, sides) for other in others):
        return False
    mine = picture.ranks.get(side.ranks[0])
    theirs = picture.ranks.get(others[0].ranks[0])
    if mine and theirs and stacks.is_past_the_loop(mine, theirs, picture.lines):
        return True
    made_it_before = bool(side.earlier) or (mine is not None and _site(others[0], picture) in mine.sites)
    return side.call is None and made_it_before


def _is_barrier(side: Side) -> bool:
    return side.call is not None and side.call.op == "barrier"


def _is_backward(side: Side) -> bool:
    return side.call is not None and side.call.op == BACKWARD


def _departing(sides: Sequence[Side], picture: Picture) -> list[Side]:
    """The first test that tells the sides apart decides."""
    largest = max(len(side.ranks) for side in sides)
    calls = [side.call for side in sides if side.call]
    lines_differ = len(calls) < len(sides) or len({(call.op, call.site) for call in calls}) > 1
    tests: list[Callable[[Side], bool]] = [
        lambda side: len(sides) == 2 and _extra_call(side, sides) is not None,
        lambda side: len(side.ranks) < largest,
        lambda side: len(sides) == 2 and _is_a_step_short(side, sides, picture),
        lambda side: len(sides) == 2 and _is_from_a_new_line(side, sides),
        lambda side: len(sides) == 2 and _has_a_new_size(side, sides),
        # Every rank makes DDP's calls in backward, step after step.
        lambda side: len(calls) == len(sides) and not _is_backward(side),
        # A barrier is where the others wait for work that they think is local.
        lambda side: len(calls) == len(sides) and not _is_barrier(side),
        # Code that only rank 0 runs is the usual mistake.
        lambda side: lines_differ and 0 in side.ranks,
    ]
    for test in tests:
        chosen = list(filter(test, sides))
        if 0 < len(chosen) < len(sides):
            return chosen
    return []


def _only_sizes_differ(sides: Sequence[Side]) -> bool:
    calls = [side.call for side in sides if side.call and side.call.size]
    return len(calls) == len(sides) and len({call.op for call in calls}) == 1


def _clause(side: Side, sides: Sequence[Side], picture: Picture) -> str:
    where = at(_site(side, picture))
    if not side.call:
        if where and not picture.ranks[side.ranks[0]].finished:
            return say(side.ranks, f"has gone on and is{where}", f"have gone on and are{where}")
        return say(side.ranks, "reached its end", "reached their end")
    if side.call.op in (BACKWARD, stacks.GPU_WAIT):
        return say(side.ranks, f"is in {side.call.op}{where}", f"are in {side.call.op}{where}")
    size = f" of {side.call.size}" if _only_sizes_differ(sides) else ""
    return say(side.ranks, f"called {side.call.op}{size}{where}")


def _case(sides: Sequence[Side], kind: BlameKind) -> Case:
    calls = [side.call for side in sides if side.call]
    if any(call.op == "new_group" for call in calls):
        return Case.NEW_GROUP
    if kind is BlameKind.DEADLOCK:
        return Case.ORDER
    if _only_sizes_differ(sides) and len({call.site for call in calls}) == 1:
        return Case.SIZES
    if any(side.earlier and _is_from_a_new_line(side, sides) and not _is_barrier(side) for side in sides):
        return Case.ONE_SIDED
    return Case.GENERAL


def between(sides: Sequence[Side], picture: Picture, kind: BlameKind) -> Blame:
    departing = _departing(sides, picture)
    ordered = [*departing, *(side for side in sides if side not in departing)]
    first, *others = listed([_clause(side, sides, picture) for side in ordered])
    text = f"{first} while {', and '.join(others)}"
    suspects = tuple(sorted(rank for side in departing for rank in side.ranks))
    site = _site(ordered[0], picture) or _site(ordered[1], picture)
    if len(sides) > 2:
        return Blame(suspects, text, kind, case=_case(sides, kind), site=site)

    extra = _extra_call(ordered[0], sides)
    if extra:
        if (extra.op, extra.site) == (ordered[0].call and ordered[0].call.op, site):
            return Blame(suspects, text, kind, case=Case.ONE_SIDED, site=site)
        drift = say(suspects, f"alone called {extra.op}{at(extra.site)}")
        return Blame(suspects, f"{drift}, so later {text}", kind, case=Case.ONE_SIDED, site=extra.site)
    short = next((side for side in ordered if _is_a_step_short(side, sides, picture)), None)
    if short:
        text = joined(text, say(short.ranks, "is a step short", "are a step short"))
        return Blame(suspects, text, kind, case=Case.UNEVEN, site=site)
    return Blame(suspects, text, kind, case=_case(sides, kind), site=site)
