"""The collectives that return a new tensor and wait for it only on first use, which DTensor is built on."""

from typing import Any

from stackproof_suites.api import collectives, optional, patterns
from stackproof_suites.api.collectives import COLLECTIVES, CallArgs
from stackproof_suites.api.lazy import dist
from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.conform import calls

# The collective whose answer each must give, and its arguments between the tensor and the group.
CALLS = {
    "all_reduce": ("all_reduce", ("sum",)),
    "all_gather_tensor": ("all_gather", (0,)),
    "reduce_scatter_tensor": ("reduce_scatter", ("sum", 0)),
    "all_to_all_single": ("all_to_all", (None, None)),
    "broadcast": ("broadcast", (0,)),
}


def _function(name: str) -> Any:
    return optional.require(f"functional {name}", name, "_functional_collectives")


def _try(rank: Rank, name: str) -> None:
    function = _function(name)
    kind, arguments = CALLS[name]
    collective = COLLECTIVES[kind]
    data = rank.data()
    inputs, outputs = collective.chunks(rank.size)
    source = calls.own_chunks(rank, data, range(inputs))
    result = function(source, *arguments, dist.group.WORLD).clone()  # the first use, which must wait
    args = CallArgs(source, result, rank.world.members, rank.rank, 0, {})
    expected = calls.COUNT * outputs
    if result.numel() != expected:
        rank.wrong(f"the length of functional {name}", patterns.Mismatch(0, str(expected), str(result.numel())))
        return
    collectives.verify(rank, collective, args, data, f"functional {name}")
    rank.expect_pattern(
        source[: calls.COUNT], data.row(rank.rank), f"the input of functional {name}, which must not change"
    )


def run(rank: Rank) -> None:
    calls.run_each(rank, "functional collectives", CALLS, _try)
