"""What each part of a job takes before the model has any: memory that torch's allocator does not show."""

import contextlib

from stackproof_suites.api import collectives
from stackproof_suites.api.device import Cuda
from stackproof_suites.api.lazy import dist
from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.memory import meter
from stackproof_suites.protocol import Per, Resource

RESOURCES = (Resource.GPU_MEMORY, Resource.HOST_MEMORY)
# NCCL sets up an algorithm's buffers when it first uses it, and chooses the algorithm by size.
COUNTS = (256, 1 << 20)
GRAPHS = 4
CALLS_PER_GRAPH = 8


class _Scale:
    """A recorder of the memory that each step adds to the step before."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        # Asking a GPU makes a context, so the first step is charged with all that is on it.
        self._last = {**meter.host_reading(), Resource.GPU_MEMORY: 0}
        self._steps = 0

    def weigh(self, what: str) -> None:
        self._steps += 1
        reading = meter.read_together(self._rank, self._steps)
        meter.record(self._rank, what, Per.ONCE, [self._last, reading], RESOURCES, repeats=1)
        self._last = reading


def _weigh_sends(rank: Rank, scale: _Scale) -> None:
    """Weigh the buffers that NCCL makes at the first send to each peer. An all-to-all sends to every peer."""
    reason = collectives.lacks(rank, collectives.COLLECTIVES["all_to_all"], "all_to_all_single", "float32")
    if reason:
        rank.note(f"send and receive left out: {reason}")
        return
    count = COUNTS[-1] // rank.size * rank.size
    with rank.collective("all_to_all"):
        dist.all_to_all_single(rank.empty(count), rank.empty(count).zero_())
    scale.weigh("send and receive")


def _weigh_graphs(rank: Rank, gpu: Cuda, scale: _Scale) -> None:
    reason = gpu.why_no_graphs()
    if reason:
        rank.note(f"graphs left out: {reason}")
        return
    tensor = rank.empty(COUNTS[-1]).zero_()
    with contextlib.ExitStack() as alive:
        for _ in range(GRAPHS):
            with rank.collective("all_reduce", calls=CALLS_PER_GRAPH):
                captured = gpu.captured(lambda: [dist.all_reduce(tensor) for _ in range(CALLS_PER_GRAPH)])
                replay = alive.enter_context(captured)
                replay()
        scale.weigh(f"{GRAPHS} captured graphs")


def run(rank: Rank) -> None:
    scale = _Scale(rank)
    if isinstance(rank.device, Cuda):
        scale.weigh("a context")
    rank.start()
    for count in COUNTS:
        rank.all_reduce(count=count)
    scale.weigh("a communicator")
    _weigh_sends(rank, scale)
    group = rank.new_group(range(rank.size))
    for count in COUNTS:
        rank.all_reduce(group, count)
    scale.weigh("a split group")
    if isinstance(rank.device, Cuda):
        _weigh_graphs(rank, rank.device, scale)
    rank.leave()
