"""Right answers. All of these share one launch."""

import functools
import time

from stackproof_suites.api import collectives
from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.api.rank import Rank
from stackproof_suites.api.registry import check, gpus, group
from stackproof_suites.checks.conform import (
    bursts,
    cases,
    coalesced,
    functional,
    graphs,
    groups,
    objects,
    symmetric,
    uneven,
)

group("conform", "Conformance: must give the right answers", noun="conformance check", place=20, in_quick=True)

_STANDS_FOR = {
    "all_reduce": "Gradients that are silently wrong",
    "broadcast": "Ranks that start from different weights",
    "reduce": "Metrics that are summed wrongly on the chief",
    "all_gather": "Shards that arrive damaged or out of order",
    "reduce_scatter": "A rank that gets the wrong shard of the gradients",
    "all_to_all": "Tokens that reach the wrong expert",
    "sendrecv": "Activations that are damaged between pipeline stages",
    "gather": "Predictions that reach the chief damaged or out of order",
    "scatter": "A rank that gets another rank's part of a batch",
}

for _name, _text in _STANDS_FOR.items():
    _body = functools.partial(cases.run, collectives.COLLECTIVES[_name])
    check("conform/" + _name, _text, joined=True, vital=_name == "all_reduce")(_body)


@check("conform/barrier", "A rank that reads a checkpoint before it is written", joined=True)
def barrier(rank: Rank) -> None:
    for late in sorted({0, rank.size - 1}):
        others = [other for other in range(rank.size) if other != late]
        rank.signal(f"entering-{late}-{rank.rank}")
        # The late rank does the looking, so a signal that is slow to cross nodes can raise no false alarm.
        if rank.rank == late:
            rank.wait_for(*(f"entering-{late}-{other}" for other in others))
            across_nodes = len(rank.plan.team.names) > 1
            time.sleep(0.2 if across_nodes else 0.05)
            for other in others:
                if rank.signalled(f"left-{late}-{other}"):
                    rank.wrong(f"rank {other} left the barrier before this rank had entered it")
        with rank.collective("barrier"):
            dist.barrier(**rank.device.barrier_options())
        rank.signal(f"left-{late}-{rank.rank}")


@check("conform/bitwise", "Replicas that drift apart because ranks round a sum differently", joined=True)
def bitwise(rank: Rank) -> None:
    torch.manual_seed(rank.plan.seed + rank.rank)
    for dtype in ("float32", "float16", "bfloat16", "float64"):
        lacking = collectives.lacks(rank, collectives.COLLECTIVES["all_reduce"], "all_reduce", dtype)
        if lacking:
            rank.note(f"{dtype} left out: {lacking}")
            continue
        for count in (1021, rank.params.large_count):
            tensor = rank.empty(count, dtype).copy_(torch.randn(count, dtype=torch.float64))
            with rank.collective("all_reduce"):
                dist.all_reduce(tensor)
            rank.expect_same_numbers(tensor, f"all_reduce of {count} random {dtype} values, compared between ranks")


check("conform/all_to_all_uneven", "Tokens that are lost when experts get unequal shares", joined=True)(uneven.run)
check("conform/objects", "Settings or metrics that arrive damaged as Python objects", joined=True)(objects.run)
check("conform/functional", "DTensor and compiled code that read a result too early", joined=True)(functional.run)
check("conform/coalesced", "Gradients that are mixed up when several are sent in one call", joined=True)(coalesced.run)

# What servers and large jobs do. The costs are assumptions.
_thorough = functools.partial(check, joined=True, thorough=True)
_thorough("conform/groups", "A group that cannot be made in one of torch's ways, or that has other members", work_s=6)(
    groups.run
)
_thorough("conform/bursts", "A loop of small collectives that stops at a random call")(bursts.run)
_thorough("conform/graph-replay", "A server that hangs or answers wrongly under CUDA graphs", needs=gpus(1))(graphs.run)
_thorough("conform/symmetric-memory", "A server that fails once it all-reduces in symmetric memory", needs=gpus(2))(
    symmetric.run
)
