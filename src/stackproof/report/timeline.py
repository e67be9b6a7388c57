"""The ranks of a failed trial against time, and what each was left doing."""

import itertools
from dataclasses import dataclass

from stackproof.diagnose import blame
from stackproof.diagnose.blame import Blame
from stackproof.store import Json

# A start takes milliseconds and the silence after it minutes, so each gets a fixed share of the width.
ACTIVE_PERCENT = 38
EACH_RANK_UP_TO = 8


@dataclass(frozen=True)
class Row:
    label: str
    segments: list[tuple[str, float]]  # a phase, and its width in percent
    ending: str
    role: str  # suspect, waits or over


def _ending(rank: Json, told: Blame) -> tuple[str, str]:
    suspect = rank["rank"] in told.ranks
    call = next((f"{c['op']} #{c['entered']}" for c in rank["groups"].values() if c["done"] < c["entered"]), None)
    if rank["state"] == "gone":
        text = "ended" if rank["outcome"] == "ok" else f"{rank['outcome']} in {call or rank['phase']}"
    elif suspect:
        place = rank["stack"][0].partition(" (")[0] + "()" if rank["stack"] else rank["phase"]
        text = "stopped" if rank["state"] == "stopped" else f"in {call or place}"
    else:
        text = f"waits in {call or rank['phase']}" + (f" for {blame.name(told.ranks)}" if told.ranks else "")
    return f"suspect: {text}" if suspect else text, "suspect" if suspect else "over" if rank[
        "state"
    ] == "gone" else "waits"


def rows(ranks: list[Json], told: Blame) -> tuple[list[Row], float, float]:
    """The rows, the seconds of activity, and the seconds of silence after them."""
    ranks = [rank for rank in ranks if rank.get("timeline")]
    if not ranks:
        return [], 0, 0
    active_s = max(max(rank["timeline"]["last_s"], rank["timeline"]["marks"][-1][1]) for rank in ranks) or 1e-6
    found = []
    for alike in blame.group_stacks(ranks) if len(ranks) > EACH_RANK_UP_TO else [[rank] for rank in ranks]:
        line = alike[0]["timeline"]
        marks = [("", 0.0), *line["marks"], ("", max(line["last_s"], line["marks"][-1][1]))]
        segments = [
            (phase, ACTIVE_PERCENT * (end - t) / active_s) for (phase, t), (_, end) in itertools.pairwise(marks)
        ]
        label = blame.name(rank["rank"] for rank in alike) + " of job 2" * alike[0]["job"]
        if len(nodes := {rank.get("node") for rank in alike}) == 1 and None not in nodes:
            label += f" on {nodes.pop()}"
        found.append(Row(label, [each for each in segments if each[1] > 0], *_ending(alike[0], told)))
    if told.kind == "missing":
        found.append(Row(blame.name(told.ranks), [], "suspect: never started", "suspect"))
    return found, active_s, max(max(rank["timeline"]["now_s"] for rank in ranks) - active_s, 0)
