"""Takes readings of everything that a rank holds."""

import time
from typing import Dict, List, Sequence

from stackproof_suites.api.device import Cuda
from stackproof_suites.api.rank import Rank
from stackproof_suites.protocol import Per, Readings, Resource
from stackproof_suites.system import holdings

WATCHDOG_S = 0.15  # torch's NCCL watchdog lets go of finished work every 100 ms
Reading = Dict[Resource, int]


def _shares_gpu(rank: Rank) -> bool:
    return sum((slot.node, slot.gpu) == (rank.slot.node, rank.slot.gpu) for slot in rank.plan.slots) > 1


def host_reading() -> Reading:
    reading = {
        Resource.HOST_MEMORY: holdings.resident_bytes(),
        Resource.DESCRIPTORS: holdings.descriptors(),
        Resource.THREADS: holdings.threads(),
    }
    heap = holdings.heap_bytes()
    if heap is not None:
        reading[Resource.HEAP] = heap
    return reading


def _gpu_reading(rank: Rank, gpu: Cuda) -> Reading:
    reading = {Resource.GPU_TENSORS: gpu.tensor_bytes()}
    beside = gpu.bytes_beside_torch()
    if beside is None:
        rank.note("GPU memory left out: this torch has no mem_get_info")
        return reading
    if _shares_gpu(rank):
        rank.note("GPU memory is the sum for the ranks that share the GPU")
    return {**reading, Resource.GPU_MEMORY: beside}


def read(rank: Rank) -> Reading:
    """Take a reading, once all that is unused has been freed."""
    device = rank.device
    device.synchronize()
    if not isinstance(device, Cuda):
        device.release()
        return host_reading()
    time.sleep(WATCHDOG_S)
    device.release()
    return {**host_reading(), **_gpu_reading(rank, device)}


def _meet(rank: Rank, name: str) -> None:
    """Wait for all ranks without a collective, which would take memory itself."""
    rank.signal(f"{name}-{rank.index}")
    rank.wait_for(*(f"{name}-{index}" for index in range(len(rank.plan.slots))))


def read_together(rank: Rank, number: int) -> Reading:
    """Take a reading while every rank stands still, since a GPU tells only what all its processes hold."""
    if rank.slot.device != "cuda":
        return read(rank)
    rank.device.synchronize()
    rank.device.release()
    _meet(rank, f"before-reading-{number}")
    reading = read(rank)
    _meet(rank, f"after-reading-{number}")
    return reading


def record(
    rank: Rank, what: str, per: Per, readings: List[Reading], resources: Sequence[Resource], repeats: int
) -> None:
    """Record those of the resources that could be read."""
    for resource in resources:
        if resource in readings[-1]:
            rank.readings(Readings(what, resource, per, [reading[resource] for reading in readings], repeats))
