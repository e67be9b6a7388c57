"""What a job pays beside its arithmetic: copies to and from the host, and the launch of each kernel."""

import functools
from typing import Callable

from stackproof_suites.api import patterns
from stackproof_suites.api.device import Cuda
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.compute import cases, precision
from stackproof_suites.checks.compute.cases import Case, Operation

# Where each copy reads, and where it writes.
COPIES = {
    "a copy to the device": ("host", "device"),
    "a copy from the device": ("device", "host"),
    "a copy to the device from pinned memory": ("pinned", "device"),
    "a copy from the device to pinned memory": ("device", "pinned"),
    "a copy within the device": ("device", "device"),
}
KERNELS_IN_A_GRAPH = 100
CHAIN = 10


def _buffer(rank: Rank, place: str) -> "torch.Tensor":
    count = 1 << 18 if rank.device.is_small else 1 << 24
    if place == "device":
        return rank.empty(count)
    if place == "pinned" and rank.device.kind == "cpu":
        raise Missing("needs a GPU")
    return torch.empty(count, pin_memory=place == "pinned")


def _copy(rank: Rank, case: Case) -> None:
    source, target = (_buffer(rank, place) for place in COPIES[case.name])
    data = patterns.Data(str(rank.plan.seed), case.dtype, ranks=1)
    patterns.fill(source, data.row(0))
    target.fill_(data.poison)
    call = functools.partial(target.copy_, source, non_blocking=True)
    call()
    rank.device.synchronize()
    rank.expect_pattern(target, data.row(0), case.name)
    cases.measure(rank, case, call)


def copies(rank: Rank) -> None:
    cases.run_all(rank, [Case(name, "float32", _copy) for name in COPIES])


def _measure_counting(rank: Rank, case: Case, count: "torch.Tensor", call: Callable[[], object], added: int) -> None:
    """Verify that a call adds to the count what it should, and then measure the call."""
    count.zero_()
    call()
    rank.expect_pattern(count, [added], f"the count, after {case.name}")
    cases.measure(rank, case, call)


def _launch(rank: Rank, case: Case) -> None:
    count = rank.empty(1)
    _measure_counting(rank, case, count, lambda: count.add_(1), 1)


def _launch_and_wait(rank: Rank, case: Case) -> None:
    count = rank.empty(1)
    _measure_counting(rank, case, count, lambda: count.add_(1).item(), 1)


def _replay(rank: Rank, case: Case) -> None:
    reason = rank.device.why_no_graphs()
    if reason or not isinstance(rank.device, Cuda):
        raise Missing(reason)
    count = rank.empty(1)
    with rank.device.captured(lambda: [count.add_(1) for _ in range(KERNELS_IN_A_GRAPH)]) as replay:
        _measure_counting(rank, case, count, replay, KERNELS_IN_A_GRAPH)


def _autograd(rank: Rank, case: Case) -> None:
    def chain(values: "torch.Tensor") -> "torch.Tensor":
        for _ in range(CHAIN):
            values = values * 1.5
        return values

    inputs = {"the input": precision.random(rank, case.dtype, 8)}
    tolerance = precision.tolerance(case.dtype, 1, CHAIN)
    cases.verify_and_measure(rank, case, Operation(chain, lambda values: values * 1.5**CHAIN, inputs, tolerance))


LAUNCHES = {
    "a launch": _launch,
    "a launch with a wait for its result": _launch_and_wait,
    f"a replay of a graph of {KERNELS_IN_A_GRAPH} kernels": _replay,
    f"autograd through {CHAIN} small kernels": _autograd,
}


def launches(rank: Rank) -> None:
    cases.run_all(rank, [Case(name, "float32", run_case) for name, run_case in LAUNCHES.items()])
