"""The ranks of a failed trial against time, and what each was left doing."""

import itertools
from dataclasses import dataclass

from stackproof.diagnose import blame
from stackproof.diagnose.blame import Blame
from stackproof.store import Json
from stackproof_suites.protocol import Outcome

# A start takes milliseconds and the silence after it minutes, so each gets a fixed share of the width.
ACTIVE_PERCENT = 38
EACH_RANK_UP_TO = 8


@dataclass(frozen=True)
class Row:
    """One rank, or several that are in the same place."""

    label: str
    segments: list[tuple[str, float]]  # a phase, and its width in percent
    ending: str
    role: str  # suspect, waits or over


def _unfinished_call(rank: Json) -> str | None:
    for counts in rank.groups.values():
        if counts["done"] < counts["entered"]:
            return f"{counts['op']} #{counts['entered']}"
    return None


def _doing(rank: Json, blamed: Blame) -> str:
    """What a rank was left doing."""
    call = _unfinished_call(rank)
    if rank.state == "gone":
        return "ended" if rank.outcome == Outcome.OK else f"{rank.outcome} in {call or rank.phase}"
    if rank.rank not in blamed.ranks:
        waits = f"waits in {call or rank.phase}"
        return f"{waits} for {blame.name(blamed.ranks)}" if blamed.ranks else waits
    if rank.state == "stopped":
        return "stopped"
    place = rank.stack[0].partition(" (")[0] + "()" if rank.stack else rank.phase
    return f"in {call or place}"


def _last_activity_s(rank: Json) -> float:
    return float(max(rank.timeline.last_s, rank.timeline.marks[-1][1]))


def _segments(rank: Json, active_s: float) -> list[tuple[str, float]]:
    marks = [("", 0.0), *rank.timeline.marks, ("", _last_activity_s(rank))]
    return [
        (phase, ACTIVE_PERCENT * (end - start) / active_s)
        for (phase, start), (_, end) in itertools.pairwise(marks)
        if end > start
    ]


def _label(alike: list[Json]) -> str:
    label = blame.name(rank.rank for rank in alike)
    if alike[0].job:
        label += " of job 2"
    nodes = {rank.node for rank in alike}
    if len(nodes) == 1 and None not in nodes:
        label += f" on {nodes.pop()}"
    return label


def _row(alike: list[Json], blamed: Blame, active_s: float) -> Row:
    first = alike[0]
    segments = _segments(first, active_s)
    doing = _doing(first, blamed)
    if first["rank"] in blamed.ranks:
        return Row(_label(alike), segments, f"suspect: {doing}", "suspect")
    return Row(_label(alike), segments, doing, "over" if first["state"] == "gone" else "waits")


def rows(ranks: list[Json], blamed: Blame) -> tuple[list[Row], float, float]:
    """The rows, the seconds of activity, and the seconds of silence after them."""
    ranks = [rank for rank in ranks if rank.timeline]
    if not ranks:
        return [], 0, 0
    active_s = max(map(_last_activity_s, ranks)) or 1e-6
    groups = blame.group_stacks(ranks) if len(ranks) > EACH_RANK_UP_TO else [[rank] for rank in ranks]
    found = [_row(alike, blamed, active_s) for alike in groups]
    if blamed.kind == "missing":
        found.append(Row(blame.name(blamed.ranks), [], "suspect: never started", "suspect"))
    now_s = max(rank.timeline.now_s for rank in ranks)
    return found, active_s, max(now_s - active_s, 0)
