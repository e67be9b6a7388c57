"""The collectives that carry pickled Python objects."""

from typing import Any, Callable, Dict, List, Tuple

from stackproof_suites.api.lazy import dist
from stackproof_suites.api.patterns import Mismatch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.conform import calls

Objects = Tuple[List[Any], List[Any]]  # what this rank got, and what it should have


def _object(rank: Rank, owner: int) -> Dict[str, Any]:
    """Return an object whose length differs on each rank, since torch pads them to the longest."""
    return {"owner": owner, "seed": rank.plan.seed, "nested": [(0.5, None), {"text": "\u00e9" * 300 * owner}]}


def _all_objects(rank: Rank) -> List[Any]:
    return [_object(rank, owner) for owner in range(rank.size)]


def _all_gather(rank: Rank, root: int) -> Objects:
    got = [None] * rank.size
    dist.all_gather_object(got, _object(rank, rank.rank))
    return got, _all_objects(rank)


def _broadcast(rank: Rank, root: int) -> Objects:
    got = _all_objects(rank) if rank.rank == root else [None] * rank.size
    dist.broadcast_object_list(got, root)
    return got, _all_objects(rank)


def _gather(rank: Rank, root: int) -> Objects:
    got = [None] * rank.size
    dist.gather_object(_object(rank, rank.rank), got if rank.rank == root else None, root)
    return (got, _all_objects(rank)) if rank.rank == root else ([], [])


def _scatter(rank: Rank, root: int) -> Objects:
    got = [None]
    dist.scatter_object_list(got, _all_objects(rank), root)
    return got, [_object(rank, rank.rank)]


CALLS: Dict[str, Callable[[Rank, int], Objects]] = {
    "all_gather_object": _all_gather,
    "broadcast_object_list": _broadcast,
    "gather_object": _gather,
    "scatter_object_list": _scatter,
}


def _try(rank: Rank, name: str) -> None:
    if not hasattr(dist, name):
        raise Missing(f"this torch has no {name}")
    got, expected = CALLS[name](rank, rank.size - 1)
    for place, (actual, right) in enumerate(zip(got, expected)):
        if actual != right:
            rank.wrong(name, Mismatch(place, repr(right)[:80], repr(actual)[:80]))


def run(rank: Rank) -> None:
    calls.run_each(rank, "object collectives", CALLS, _try)
