"""Keeps a process on the CPUs of its GPU's NUMA node."""

import contextlib
import ctypes
import os
from typing import Optional, Set

PCI_DEVICES = "/sys/bus/pci/devices"


def _bus_id(gpu: int) -> Optional[str]:
    """Ask the driver for a GPU's PCI address, as only recent releases of torch tell it."""
    text = ctypes.create_string_buffer(32)
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDeviceGetPCIBusId(text, len(text), gpu)
    except (OSError, AttributeError):
        return None
    return None if failed else text.value.decode().lower()


def _cpus_near(bus_id: str) -> Set[int]:
    try:
        with open(os.path.join(PCI_DEVICES, bus_id, "local_cpulist")) as stream:
            listed = stream.read().strip()  # such as 0-31,64-95
    except OSError:
        return set()
    cpus: Set[int] = set()
    for span in filter(None, listed.split(",")):
        first, _, last = span.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def pin_near_gpu(gpu: int, least_cpus: int) -> Optional[str]:
    """Pin every thread, within the CPUs that the process may use. Return the reason if that is not possible."""
    bus_id = _bus_id(gpu)
    near = _cpus_near(bus_id) if bus_id else set()
    if not near:
        return "the host does not say which CPUs are near it"
    allowed = os.sched_getaffinity(0)
    if allowed <= near:
        return None
    if len(allowed & near) < least_cpus:
        return "it may use too few of the CPUs there"
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), allowed & near)
    return None
