"""Names the rank that the others were waiting for, where the evidence shows one."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from stackproof.store import Json, Trial
from stackproof_suites.evidence import failure_order
from stackproof_suites.protocol import PHASES

LISTED_RANKS = 8
# A rank whose innermost Python frame is here is inside torch's own call.
_IN_TORCH = re.compile(r"\((?:.*/)?(?:torch|horovod|stackproof_suites)/[^()]*\)$")


@dataclass(frozen=True)
class Blame:
    ranks: tuple[int, ...] = ()
    text: str = ""
    kind: str = ""  # which rule spoke, for the diagnosis
    nodes: tuple[str, ...] = ()


def name(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    words = list(map(str, numbers))
    if len(numbers) > LISTED_RANKS:
        runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
        words = [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs[:LISTED_RANKS]]
        words += [f"{sum(map(len, runs[LISTED_RANKS:]))} more"] * (len(runs) > LISTED_RANKS)
    return f"rank{'s' * (len(numbers) > 1)} " + " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _without(ranks: Iterable[Json], others: Iterable[Json]) -> list[Json]:
    theirs = set(map(id, others))
    return [rank for rank in ranks if id(rank) not in theirs]


def _say(ranks: Sequence[Json], one: str, many: str | None = None) -> str:
    numbers = {rank["rank"] for rank in ranks}
    return f"{name(numbers)} {one if len(numbers) == 1 or not many else many}"


def _blame(suspects: Sequence[Json], *clauses: str, kind: str = "") -> Blame:
    return Blame(tuple(sorted({rank["rank"] for rank in suspects})), "; ".join(filter(None, clauses)), kind)


def group_stacks(ranks: Sequence[Json]) -> list[list[Json]]:
    """Ranks that are in the same place, the rarest place first."""
    places: dict[tuple[object, ...], list[Json]] = defaultdict(list)
    for rank in ranks:
        state = rank["state"] if rank["state"] in ("stopped", "gone", "uninterruptible") else "alive"
        places[rank["job"], rank["phase"], state, rank["message"], *rank["stack"]].append(rank)
    return sorted(places.values(), key=len)


def _outside_torch(rank: Json) -> bool:
    return bool(rank["stack"]) and not _IN_TORCH.search(rank["stack"][0])


def _reached(rank: Json, group: str) -> int:
    """How many of a group's collectives this rank has handed to the backend."""
    counts = rank["groups"].get(group)
    if not counts:
        return 0
    # A call that blocks on the host, as Gloo's do, has been handed over although it has not returned.
    return int(counts["queued"] if _outside_torch(rank) or rank["state"] == "stopped" else counts["entered"])


def _waits(ranks: Sequence[Json]) -> dict[tuple[str, int], list[Json]]:
    """The ranks that are in each unfinished collective."""
    waits: dict[tuple[str, int], list[Json]] = defaultdict(list)
    for rank in ranks:
        for group, counts in rank["groups"].items():
            if counts["done"] < counts["entered"] == _reached(rank, group):
                waits[group, counts["entered"]].append(rank)
    return waits


def _waiting(ranks: Sequence[Json], group: str, count: int) -> str:
    verb = ("waits", "wait") if any(rank["outcome"] == "hang" for rank in ranks) else ("waited", "waited")
    call = f"in {ranks[0]['groups'][group]['op']} #{count}" + ("" if group == "world" else f" of {group}")
    return _say(ranks, f"{verb[0]} {call}", f"{verb[1]} {call}")


def _in_different_calls(inside: Sequence[Json], group: str, count: int) -> Blame | None:
    """Every rank is in the group's nth call, but not in the same one. The odd ones out are the suspects."""
    for key, kind in (("op", "different calls"), ("site", "different places")):
        calls: dict[object, list[Json]] = defaultdict(list)
        for rank in inside:
            calls[rank["groups"][group].get(key)].append(rank)
        if len(calls) > 1:
            few, *_, many = ordered = sorted(calls.values(), key=len)
            sites = [side[0]["groups"][group].get("site") for side in ordered]
            told = [
                _waiting(side, group, count) + f" at {site}" * bool(site)
                for side, site in zip(ordered, sites, strict=True)
            ]
            return _blame(few if len(few) < len(many) or few[0]["rank"] == 0 else [], *told, kind=kind)
    return None


def _in_collectives(ranks: Sequence[Json]) -> Blame | None:
    waits = _waits(ranks)
    absent: dict[tuple[str, int], list[Json]] = {}
    for (group, count), inside in waits.items():
        listed = inside[0]["groups"][group]["members"]  # None for everyone
        members = [rank for rank in ranks if listed is None or rank["rank"] in listed]
        absent[group, count] = [rank for rank in members if _reached(rank, group) < count]
    busy = [rank for inside in waits.values() for rank in inside]
    # Follow the chain of waits to a rank that is itself waiting for nobody.
    for wait, missing in absent.items():
        if idle := _without(missing, busy):
            return _blame(idle, _waiting(waits[wait], *wait), _say(idle, "never entered it"), kind="absent")
    for (group, count), inside in waits.items():
        if not absent[group, count]:
            if different := _in_different_calls(inside, group, count):
                return different
            # On CUDA a call returns once it is queued, so a rank that is still in the call holds the others up.
            late = [rank for rank in inside if rank["groups"][group]["queued"] < count]
            if queued := _without(inside, late) if late else []:
                return _blame(late, _waiting(queued, group, count), _say(late, "entered it but never queued it"))
            waiting = _waiting(inside, group, count)
            return _blame([], waiting, "every rank entered it, so suspect the transport", kind="transport")
    if waits:
        told = [_waiting(inside, *wait) for wait, inside in waits.items()]
        return _blame([], *told, "they wait for each other", kind="deadlock")
    return None


def _in_phases(ranks: Sequence[Json]) -> Blame:
    stuck = [rank for rank in ranks if rank["outcome"] == "hang"]
    if not stuck:
        return Blame()
    phase = min((rank["phase"] for rank in stuck), key=PHASES.index)
    behind = [rank for rank in stuck if rank["phase"] == phase]
    outside = [rank for rank in behind if _outside_torch(rank)]
    if outside and len(outside) < len(behind):
        others = _without(behind, outside)
        waiting = _say(others, f"waits in {phase}", f"wait in {phase}")
        return _blame(outside, waiting, _say(outside, "never entered it"), kind="outside")
    told = _say(behind, f"is stuck in {phase}", f"are stuck in {phase}")
    if len(behind) == len(ranks):
        return _blame([], told)
    return _blame(behind, told, "the others got further", kind="behind")


def _numbering(ranks: Sequence[Json]) -> Blame | None:
    numbers, world = Counter(rank["rank"] for rank in ranks), ranks[0]["world"]
    if not world:  # a watched job that did not say
        return None
    if outside := [rank for rank in ranks if rank["rank"] >= world]:
        told = _say(outside, f"is outside a world of {world}", f"are outside a world of {world}")
        return _blame(outside, told, kind="numbering")
    if twice := [rank for rank in ranks if numbers[rank["rank"]] > 1]:
        return _blame(twice, _say(twice, "was started twice", "were started twice"), kind="numbering")
    # Once a rank has got past the rendezvous, those that we do not see exist: they are on other hosts.
    met = any(rank.get("joined") for rank in ranks)
    if not met and (missing := sorted(set(range(world)) - set(numbers))):
        return Blame(tuple(missing), f"{name(missing)} never started", "missing")
    return None


def _failure(ranks: Sequence[Json]) -> Blame:
    waiting = "; ".join(
        _waiting(inside, *wait) for wait, inside in _waits([r for r in ranks if r["outcome"] == "hang"]).items()
    )
    if stopped := [rank for rank in ranks if rank["state"] == "stopped"]:
        return _blame(stopped, waiting, _say(stopped, "is stopped", "are stopped"), kind="stopped")
    if killed := [rank for rank in ranks if rank["exit_code"] == -9]:
        return _blame(killed, waiting, _say(killed, "was killed", "were killed"))
    failed = failure_order.in_order(rank for rank in ranks if rank["failed_t"])
    found = _in_collectives(ranks)
    # A rank that failed while waiting for one that lives on is a victim, not a cause.
    alive = [rank for rank in ranks if rank["state"] != "gone"]
    alive += [rank for rank in ranks if rank.get("finished") or rank.get("outlived")]
    if found and found.ranks and (not failed or any(rank["rank"] in found.ranks for rank in alive)):
        return found
    if found and found.kind.startswith("different"):
        return found
    if not failed:
        return found or _in_phases(ranks)
    if any(_outside_torch(rank) and rank["outcome"] == "hang" for rank in ranks):
        return _in_phases(ranks)
    first = failed[0]
    # When all fail, the order is often chance; then only a crash or an error outside any wait points at a rank.
    waited = any(first in inside for inside in _waits(ranks).values()) or first["phase"] == "rendezvous"
    alone = len(failed) == 1 or failure_order.wordless(first) or not waited
    waiting = found.text if found and not alone and not found.ranks else waiting
    message = (first["message"] or first["outcome"]).splitlines()[0][:300]
    return _blame([first] if alone else [], waiting, f"rank {first['rank']} failed first: {message}")


def _wrong(trial: Trial) -> Blame:
    first = trial.wrong[0]
    text = f"rank {first['rank']}: {first['what']}"
    if "index" in first:
        text += f", index {first['index']}: expected {first['expected']}, got {first['actual']}"
    ranks = sorted({entry["rank"] for entry in trial.wrong})
    if len(ranks) >= trial.ranks:
        return Blame((), text + "; every rank has wrong data")
    return Blame(tuple(ranks), text)


def _placed(found: Blame, ranks: Sequence[Json]) -> Blame:
    suspects = set(found.ranks)
    nodes = tuple(dict.fromkeys(rank["node"] for rank in ranks if rank["rank"] in suspects and rank.get("node")))
    if not nodes or len(nodes) > LISTED_RANKS:
        return found
    return replace(found, nodes=nodes, text=f"{found.text} ({name(found.ranks)} on node {', '.join(nodes)})")


def blame(trial: Trial) -> Blame:
    if trial.wrong and trial.check != "bench/nccl_tests":
        return _placed(_wrong(trial), trial.evidence.get("ranks", []))
    ranks = trial.evidence.get("ranks", [])
    if not ranks or trial.check == "bench/nccl_tests":
        return Blame((), trial.wrong[0]["what"] if trial.wrong else "")
    failed = [rank["job"] for rank in ranks if rank["outcome"] != "ok"]
    jobs = [[rank for rank in ranks if rank["job"] == job] for job in failed[:1]]
    if not jobs:
        return Blame()
    # Two jobs' processes may have met in one world.
    whole = jobs[0] if len(jobs[0]) >= (jobs[0][0]["world"] or 0) else ranks
    return _placed(_numbering(whole) or _failure(whole), whole)
