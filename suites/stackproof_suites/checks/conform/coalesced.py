"""Several tensors in one call, as sharded optimizers send them."""

from typing import Callable, Dict, List

from stackproof_suites.api import collectives, device, optional
from stackproof_suites.api.collectives import COLLECTIVES, CallArgs, Collective
from stackproof_suites.api.lazy import dist
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.conform import calls

COUNTS = (1, calls.COUNT, 64)  # of each tensor's chunks


def _all_at_once(collective: Collective, batch: List[CallArgs]) -> None:
    if not hasattr(dist, "all_reduce_coalesced"):
        raise Missing("this torch has no all_reduce_coalesced")
    dist.all_reduce_coalesced([args.source for args in batch])


def _under_manager(collective: Collective, batch: List[CallArgs]) -> None:
    manager = optional.require("coalescing manager", "_coalescing_manager", "distributed_c10d")
    if not device.accepts(manager, "async_ops"):
        raise Missing("this torch has only an early form of the coalescing manager")
    most_direct, *_ = collective.forms.values()
    with manager():
        for args in batch:
            most_direct(args)()


CALLS: Dict[str, Callable[[Collective, List[CallArgs]], None]] = {
    "all_reduce in all_reduce_coalesced": _all_at_once,
    "all_reduce under the coalescing manager": _under_manager,
    "all_gather under the coalescing manager": _under_manager,
    "reduce_scatter under the coalescing manager": _under_manager,
}


def _buffers(rank: Rank, collective: Collective, count: int) -> CallArgs:
    inputs, outputs = collective.chunks(rank.size)
    source = rank.empty(count * inputs)
    target = source if collective.in_place else rank.empty(count * outputs)
    return CallArgs(source, target, rank.world.members, rank.rank, 0, {})


def _try(rank: Rank, name: str) -> None:
    collective = COLLECTIVES[name.split()[0]]
    batch = [_buffers(rank, collective, count) for count in COUNTS]
    base = rank.data()
    data = [base._replace(salt=f"{base.salt}/{place}") for place in range(len(batch))]
    for args, tensor_data in zip(batch, data):
        collectives.load(collective, args, tensor_data)
    CALLS[name](collective, batch)
    for place, (args, tensor_data) in enumerate(zip(batch, data)):
        collectives.verify(rank, collective, args, tensor_data, f"tensor {place} of {name}")


def run(rank: Rank) -> None:
    calls.run_each(rank, "coalesced calls", CALLS, _try)
