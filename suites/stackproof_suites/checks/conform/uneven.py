"""all_to_all with another length between each two ranks, and some of none, as when tokens go to experts."""

from typing import List

from stackproof_suites.api import patterns
from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.conform import calls

LENGTHS = (calls.COUNT, 0, 3, 20000, 1)


def _length(sender: int, receiver: int) -> int:
    return LENGTHS[(2 * sender + receiver) % len(LENGTHS)]


def _exchange(name: str, target: "torch.Tensor", source: "torch.Tensor", coming: List[int], going: List[int]) -> None:
    if name == "all_to_all_single":
        dist.all_to_all_single(target, source, coming, going)
    else:
        dist.all_to_all(list(target.split(coming)), list(source.split(going)))


def _try(rank: Rank, name: str) -> None:
    data = rank.data()
    going = [_length(rank.rank, other) for other in range(rank.size)]
    coming = [_length(other, rank.rank) for other in range(rank.size)]
    source = rank.empty(sum(going))
    for receiver, part in enumerate(source.split(going)):
        patterns.fill(part, data.row(rank.rank, receiver))
    target = rank.empty(sum(coming)).fill_(data.poison)
    _exchange(name, target, source, coming, going)
    for sender, part in enumerate(target.split(coming)):
        rank.expect_pattern(part, data.row(sender, rank.rank), f"uneven {name}, the part from rank {sender}")


def run(rank: Rank) -> None:
    names = ["all_to_all_single"]
    if rank.device.backend != "gloo":  # whose form with lists takes only equal lengths
        names.append("all_to_all")
    calls.run_each(rank, "uneven all_to_all", names, _try)
