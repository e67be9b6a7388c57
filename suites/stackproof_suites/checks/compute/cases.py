"""What every case of a compute check goes through: its values are verified, and then it is timed and weighed."""

import contextlib
import importlib
import re
import traceback
import warnings
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.bench import timing
from stackproof_suites.checks.compute import precision
from stackproof_suites.protocol import FailedPart, KernelTime, Per, Readings, kernel_title

EXPECT_S = 10.0  # for one case, with the library that it is the first to load
BATCHES = 3
LEAST_BATCH_S = 0.005
MOST_CALLS = 200  # in a batch
# How torch says that it has no kernel for a type or a device, or no room. A candidate may not lose what is left out so.
_CANNOT_RUN = re.compile(r"not implemented for|not supported on CPUType|^Could not run 'aten::|CUDA out of memory")
# The operators whose names tell which library or algorithm torch chose.
_BACKEND = re.compile(
    r"cudnn|mkldnn|thnn|nnpack_spatial|slow_conv|depthwise|_scaled_dot_product_|_fused|native_|_foreach_|mm$"
)
Tensors = Dict[str, "torch.Tensor"]


class Case(NamedTuple):
    """One way to call an operator."""

    name: str
    dtype: str
    run: Callable[[Rank, "Case"], None]

    @property
    def title(self) -> str:
        return kernel_title(self.name, self.dtype)


class Operation(NamedTuple):
    """A function of torch's with its inputs, and the same function written out from plain operations."""

    function: Callable[..., "torch.Tensor"]
    reference: Callable[..., "torch.Tensor"]
    inputs: Tensors  # in the order of the arguments
    tolerance: float
    last_row_only: bool = False  # the rows of the inputs do not mix, and a reference for all would be too large


@contextlib.contextmanager
def part(rank: Rank, name: str) -> Iterator[None]:
    """Run one part of a check. If the part fails or cannot run here, record that and let the check go on."""
    rank.expect_to_take(EXPECT_S)
    try:
        yield
        rank.device.synchronize()
        rank.shows(name)
    except Missing as error:
        rank.note(f"{name} left out: {error}")
    except Exception as error:
        rank.device.synchronize()  # after a fault on the GPU this raises too, which ends the launch
        if _CANNOT_RUN.search(str(error)):
            rank.note(f"{name} left out: {optional.first_line(error)}")
        else:
            traceback.print_exc()
            rank.fails(FailedPart(name, optional.first_line(error)))


def run_all(rank: Rank, cases: Sequence[Case]) -> None:
    torch.manual_seed(rank.plan.seed)
    for case in cases:
        with part(rank, case.title):
            case.run(rank, case)
    rank.device.release()
    if not rank.has_shown_anything:
        raise Missing("no kernel for any of its cases on this device")


def forward_and_backward(
    function: Callable[..., "torch.Tensor"], inputs: Tensors, upstream: Optional["torch.Tensor"]
) -> Tensors:
    """Return a function's output, and the gradient of each input that needs one. `upstream` is the output's own."""
    output = function(*inputs.values())
    results = {"the output": output.detach()}
    trained = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if trained:
        gradients = torch.autograd.grad(output, list(trained.values()), upstream)
        results.update(zip((f"the gradient of {name}" for name in trained), gradients))
    return results


def random_upstream(function: Callable[..., "torch.Tensor"], inputs: Tensors) -> "torch.Tensor":
    output = function(*inputs.values())
    return torch.empty_like(output).copy_(torch.randn(output.shape, device=output.device))


def _checked_rows(operation: Operation, tensor: "torch.Tensor") -> "torch.Tensor":
    return tensor[-1:] if operation.last_row_only else tensor


def exact_results(operation: Operation, upstream: "torch.Tensor") -> Tensors:
    """Return what the reference gives in float64."""
    inputs = {}
    for name, tensor in operation.inputs.items():
        rows = _checked_rows(operation, tensor.detach())
        inputs[name] = rows.double().requires_grad_(tensor.requires_grad) if rows.is_floating_point() else rows
    return forward_and_backward(operation.reference, inputs, _checked_rows(operation, upstream).double())


def expect_results(rank: Rank, title: str, operation: Operation, actual: Tensors, exact: Tensors) -> None:
    for name, tensor in actual.items():
        checked = _checked_rows(operation, tensor)
        precision.expect_close(rank, f"{name}, of {title}", checked, exact[name], operation.tolerance)


def _profiler() -> Any:
    """Return torch's older profiler where it is still there. The newer attaches CUPTI, which slows later launches."""
    try:
        return importlib.import_module("torch.autograd.profiler_legacy").profile()
    except ImportError:
        return torch.autograd.profiler.profile()


def backend_of(call: Callable[[], object]) -> str:
    """Name the operators to which torch hands a call's forward pass."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with _profiler() as profiler:
            call()
    names = {event.name.rpartition("::")[2] for event in profiler.function_events}
    return ", ".join(sorted(name for name in names if _BACKEND.search(name) and "backward" not in name.lower()))


def _times_us(rank: Rank, call: Callable[[], object]) -> List[float]:
    def seconds_per_call(calls: int) -> float:
        rank.progress()
        rank.device.synchronize()
        return timing.pipelined([call] * calls, lambda: None, rank.device.synchronize) / calls

    batch_s = max(rank.params.seconds_per_size / (BATCHES + 1), LEAST_BATCH_S)
    calls = min(max(int(batch_s / seconds_per_call(1)), 1), MOST_CALLS)
    seconds_per_call(calls)  # a GPU that was idle takes a moment to raise its clock
    return [round(seconds_per_call(calls) * 1e6, 3) for _ in range(BATCHES)]


def measure(rank: Rank, case: Case, call: Callable[[], object]) -> None:
    """Record the backend, the peak memory and the time of a call that has run before."""
    backend = backend_of(call)
    peak = rank.device.peak_bytes(call)
    if peak is not None:
        rank.readings(Readings(case.title, rank.device.memory, Per.PEAK, [0, peak]))
    rank.kernel_time(KernelTime(case.name, case.dtype, _times_us(rank, call), backend))


def verify_and_measure(rank: Rank, case: Case, operation: Operation) -> None:
    upstream = random_upstream(operation.function, operation.inputs)

    def call() -> Tensors:
        return forward_and_backward(operation.function, operation.inputs, upstream)

    expect_results(rank, case.title, operation, call(), exact_results(operation, upstream))
    measure(rank, case, call)
