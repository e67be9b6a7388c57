"""torch's symmetric memory, through which servers all-reduce without NCCL: on a node's GPUs, and on some of them."""

import ctypes
import itertools
from typing import Any, List

from stackproof_suites.api import optional, patterns
from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.api.rank import Group, Missing, Rank, Unsupported

COUNT = 8192  # the kernels need a whole number of 16 bytes for each rank
EXPECT_S = 5.0
TWO_SHOT_SIZES = (2, 4, 8)  # the groups for which torch has that kernel
FIRST_CAPABILITY = (8, 0)  # on older GPUs the kernels fail an assertion
FIRST_CUDA = (12, 3)
_NATIVE_ATOMICS = 3  # CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED


def _can_share_memory(first: int, second: int) -> bool:
    """Ask the driver. The kernels signal each other by atomic operations, which NVLink has and PCIe lacks."""
    if torch.cuda.get_device_capability(first) < FIRST_CAPABILITY:
        return False
    answer = ctypes.c_int()
    failed = ctypes.CDLL("libcuda.so.1").cuDeviceGetP2PAttribute(ctypes.byref(answer), _NATIVE_ATOMICS, first, second)
    return not failed and bool(answer.value)


def _all_reduce(rank: Rank, group: Group, operator: str, dtype: str) -> None:
    allocate = optional.require("symmetric memory", "empty", "_symmetric_memory")
    rendezvous = optional.require("symmetric memory", "rendezvous", "_symmetric_memory")
    handle: Any = group.options.get("group", dist.group.WORLD)
    data = rank.data(group, dtype)
    tensor = allocate(COUNT, dtype=getattr(torch, dtype), device=rank.device.target)
    with rank.collective("the rendezvous of symmetric memory", group, expect_s=EXPECT_S):
        rendezvous(tensor, handle.group_name)
    patterns.fill(tensor, data.row(rank.rank))
    with rank.collective(operator, group):
        total = getattr(torch.ops.symm_mem, operator)(tensor, "sum", handle.group_name)
    expected = data.combined([(member, 0) for member in group.members])
    rank.expect_pattern(total, expected, f"{operator} of {dtype} on {len(group.members)} GPUs")
    rank.all_reduce(group)  # no rank may free its buffer while another still reads it


def _try_on(rank: Rank, members: List[int]) -> None:
    group = rank.world if len(members) == rank.size else rank.new_group(members)
    if rank.rank not in members:
        return
    operators = ["one_shot_all_reduce"] + ["two_shot_all_reduce_"] * (len(members) in TWO_SHOT_SIZES)
    for operator, dtype in itertools.product(operators, ("bfloat16", "float32")):
        _all_reduce(rank, group, operator, dtype)


def run(rank: Rank) -> None:
    on_first_node = [slot for slot in rank.plan.slots if slot.node == 0]
    gpus = [slot.gpu for slot in on_first_node]
    if len(set(gpus)) < len(gpus):
        raise Unsupported("needs a GPU for each rank")
    is_able = rank.slot.node != 0 or all(_can_share_memory(*pair) for pair in itertools.permutations(gpus, 2))
    if not rank.smallest(is_able):
        raise Unsupported("needs GPUs from Ampere on with atomic access to each other's memory, as over NVLink")
    if tuple(map(int, str(torch.version.cuda).split(".")[:2])) < FIRST_CUDA:
        raise Missing("no kernels for symmetric memory, which torch has only with CUDA 12.3 or later")
    optional.require("symmetric memory", "empty", "_symmetric_memory")
    members = [slot.rank for slot in on_first_node]
    _try_on(rank, members)
    if len(members) > 2:  # on the last two, a rank's place in its group is not the number of its GPU
        _try_on(rank, members[-2:])
