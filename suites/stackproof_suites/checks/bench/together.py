"""Collectives that are under way at the same time: in one group of calls, and on two communicators."""

import functools
from typing import Any, Callable, List

from stackproof_suites.api import device, optional, patterns
from stackproof_suites.api.collectives import COLLECTIVES
from stackproof_suites.api.lazy import dist
from stackproof_suites.api.rank import Group, Missing, Rank
from stackproof_suites.checks.bench import timing
from stackproof_suites.protocol import Sample

CALLS_PER_BATCH = 20
BATCHES = 5
EXPECT_S = 2.0  # for a batch
FLOAT_BYTES = 4


def _count(rank: Rank) -> int:
    """Return the elements of each message: 4 MiB on a GPU, in whole chunks."""
    wanted = 1 << 14 if rank.device.is_small else 1 << 20
    return wanted // rank.size * rank.size


def _measure(rank: Rank, call: Callable[[], None], api: str, collectives: List[str]) -> None:
    times_us = []
    for _ in range(1 + BATCHES):
        rank.largest(0)  # lines the ranks up
        with rank.collective(api, calls=CALLS_PER_BATCH, expect_s=EXPECT_S) as queued:
            seconds = timing.pipelined([call] * CALLS_PER_BATCH, queued, rank.device.synchronize)
        times_us.append(round(seconds / CALLS_PER_BATCH * 1e6, 3))
    bus_factor = sum(COLLECTIVES[name].bus_factor(rank.size) for name in collectives)
    after_warm_up = times_us[1:]
    size = FLOAT_BYTES * _count(rank)
    rank.sample(Sample(size, "float32", "pipelined", api, bus_factor, after_warm_up, CALLS_PER_BATCH))


def _wait_for(works: List[Any]) -> None:
    for work in works:
        work.wait()


def _in_one_group(rank: Rank, start_calls: Callable[[], List[Any]]) -> None:
    """Make calls between ncclGroupStart and ncclGroupEnd. Gloo has no groups, so there they only overlap."""
    if rank.device.kind == "cpu":
        _wait_for(start_calls())
        return
    # torch's coalescing manager would take every call for one of the first call's kind.
    world: Any = dist.group.WORLD
    world._start_coalescing(rank.device.target)
    start_calls()
    _wait_for([world._end_coalescing(rank.device.target)])


def grouped_calls(rank: Rank) -> None:
    manager = optional.find("_coalescing_manager", "distributed_c10d")
    if not manager or not device.accepts(manager, "async_ops"):  # before torch 2.1, a group ends in another way
        raise Missing("no groups of mixed calls")
    count = _count(rank)
    data = rank.data()
    summed = patterns.fill(rank.empty(count), data.row(rank.rank))
    chunk = patterns.fill(rank.empty(count // rank.size), data.row(rank.rank, 1))
    gathered = rank.empty(count).fill_(data.poison)

    def start_calls() -> List[Any]:
        reducing = dist.all_reduce(summed, async_op=True)
        if rank.device.kind == "cpu":  # Gloo got the other form late
            return [reducing, dist.all_gather(list(gathered.chunk(rank.size)), chunk, async_op=True)]
        return [reducing, dist.all_gather_into_tensor(gathered, chunk, async_op=True)]

    call = functools.partial(_in_one_group, rank, start_calls)
    with rank.collective("a group of calls", expect_s=EXPECT_S):
        call()
    rank.expect_pattern(summed, data.combined([(other, 0) for other in range(rank.size)]), "all_reduce in a group")
    for other, received in enumerate(gathered.chunk(rank.size)):
        rank.expect_pattern(received, data.row(other, 1), f"the chunk of rank {other}, of all_gather in a group")
    summed.zero_()  # or repeated sums would overflow
    _measure(rank, call, "a group of calls", ["all_reduce", "all_gather"])


def two_communicators(rank: Rank) -> None:
    groups: List[Group] = [rank.world, rank.new_group(range(rank.size))]
    rank.all_reduce(groups[1])  # NCCL must not connect while another communicator's call is under way
    data = [rank.data(group) for group in groups]
    tensors = [patterns.fill(rank.empty(_count(rank)), of_group.row(rank.rank)) for of_group in data]

    def call() -> None:
        _wait_for([dist.all_reduce(tensor, async_op=True, **group.options) for tensor, group in zip(tensors, groups)])

    with rank.collective("all_reduce on two communicators", expect_s=EXPECT_S):
        call()
    for tensor, of_group, group in zip(tensors, data, groups):
        expected = of_group.combined([(other, 0) for other in range(rank.size)])
        rank.expect_pattern(tensor, expected, f"all_reduce in {group.name}, beside another")
        tensor.zero_()  # or repeated sums would overflow
    _measure(rank, call, "all_reduce on two communicators", ["all_reduce", "all_reduce"])
