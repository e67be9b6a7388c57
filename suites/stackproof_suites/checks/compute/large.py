"""Inputs at the limits of kernels: about 2^31 elements, where 32-bit indices end, and 2^16 in one dimension.

A kernel may refuse such an input, and a candidate may refuse only what its baseline does. No kernel may be wrong.
"""

import functools
from typing import Callable, Dict, NamedTuple, Tuple

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.compute import attention, cases, convolution, norms, precision, recurrent
from stackproof_suites.checks.compute.cases import Case
from stackproof_suites.checks.compute.convolution import Layer

LEAST_GPU_BYTES = 20 << 30
STAGES = 3
LONGEST_SUM = 1 << 15
CHANNELS = 16
LSTM_MEMORY = 100  # steps, after which its earlier state has faded
Function = Callable[["torch.Tensor"], "torch.Tensor"]


class Large(NamedTuple):
    """An operator whose slices along one dimension do not mix, so that a few slices can be verified alone."""

    function: Function
    reference: Function
    shape: Tuple[int, ...]  # of the input
    along: int = 0


def _many_elements(rank: Rank) -> int:
    if rank.device.is_small:
        return 1 << 17
    if torch.cuda.get_device_properties(rank.device.target).total_memory < LEAST_GPU_BYTES:
        raise Missing("needs a GPU with 20 GiB")
    return 1 << 31


def _long(rank: Rank) -> int:
    return (1 << 7 if rank.device.is_small else 1 << 16) + 1


def _convolution(dimensions: int, share: float, rank: Rank, dtype: str) -> Large:
    """Convolve images, or a video frame by frame. The input has this share of the limit's elements."""
    side = 16 if rank.device.is_small else 512
    frames = int(share * _many_elements(rank) / (CHANNELS * side * side))
    kernel = (1, 3, 3)[-dimensions:]
    weight = precision.random(rank, dtype, CHANNELS, CHANNELS, *kernel, scale=0.1).detach()
    bias = precision.random(rank, dtype, CHANNELS).detach()

    def layer_for(batch: "torch.Tensor") -> Layer:
        return Layer(len(batch), (CHANNELS, CHANNELS), tuple(batch.shape[2:]), kernel)

    def function(batch: "torch.Tensor") -> "torch.Tensor":
        convolve = torch.nn.functional.conv2d if dimensions == 2 else torch.nn.functional.conv3d
        return convolve(batch, weight, bias, padding=layer_for(batch).padding)

    def reference(batch: "torch.Tensor") -> "torch.Tensor":
        return convolution.reference(layer_for(batch), batch, weight.double(), bias.double())

    if dimensions == 2:
        return Large(function, reference, (frames, CHANNELS, side, side))
    return Large(function, reference, (1, CHANNELS, frames, side, side), along=2)


def _long_rows(rank: Rank) -> Tuple[int, int]:
    columns = 1 << 9 if rank.device.is_small else LONGEST_SUM
    return _many_elements(rank) // columns + 3, columns


def _softmax(rank: Rank, dtype: str) -> Large:
    return Large(lambda rows: rows.softmax(1), lambda rows: rows.exp() / rows.exp().sum(1, True), _long_rows(rank))


def _layer_norm(rank: Rank, dtype: str) -> Large:
    shape = _long_rows(rank)
    weight = precision.random(rank, dtype, shape[1], scale=0.2, mean=1.0).detach()
    return Large(
        lambda rows: norms.layer_norm(rows, weight),
        lambda rows: norms.layer_norm_reference(rows, weight.double()),
        shape,
    )


def _logits(rank: Rank, dtype: str) -> Large:
    count, vocabulary = _long_rows(rank)
    weight = precision.random(rank, dtype, vocabulary, 64).detach()
    return Large(
        lambda rows: torch.nn.functional.linear(rows, weight),
        lambda rows: (rows.unsqueeze(1) * weight.double()).sum(2),
        (count, 64),
    )


def _attention(rank: Rank, dtype: str) -> Large:
    attention.require_attention()
    return Large(
        lambda heads: torch.nn.functional.scaled_dot_product_attention(heads, heads, heads),
        lambda heads: attention.reference(heads, heads, heads, None),
        (_long(rank), 2, 8, 16),
    )


OPERATIONS: Dict[str, Callable[[Rank, str], Large]] = {
    "a 2-D convolution of over 2^31 elements": functools.partial(_convolution, 2, 1.1),
    "a 3-D convolution of nearly 2^31 elements": functools.partial(_convolution, 3, 0.9),
    "a 3-D convolution of over 2^31 elements": functools.partial(_convolution, 3, 1.1),
    "softmax of over 2^31 elements": _softmax,
    "layer_norm of over 2^31 elements": _layer_norm,
    "a linear layer with over 2^31 outputs": _logits,
    "attention on over 2^16 sequences": _attention,
}


def _unless_refused(rank: Rank, function: Function, tensor: "torch.Tensor") -> "torch.Tensor":
    try:
        with torch.no_grad():
            output = function(tensor)
    except RuntimeError as error:
        rank.device.synchronize()  # after a fault on the GPU this raises too, which ends the launch
        raise Missing(optional.first_line(error)) from None
    return output


def _run_case(rank: Rank, case: Case) -> None:
    rank.device.release()
    large = OPERATIONS[case.name](rank, case.dtype)
    tensor = torch.empty(large.shape, dtype=precision.torch_type(rank, case.dtype), device=rank.device.target).normal_()
    output = _unless_refused(rank, large.function, tensor)
    count = large.shape[large.along]
    tolerance = precision.tolerance(case.dtype, LONGEST_SUM, STAGES)
    for place in (0, count // 2, count - 1):
        exact = large.reference(tensor.narrow(large.along, place, 1).double())
        what = f"slice {place} of {count}, of {case.title}"
        precision.expect_close(rank, what, output.narrow(large.along, place, 1), exact, tolerance)


def _long_sequence(rank: Rank, case: Case) -> None:
    operation = recurrent.operation(rank, _long(rank), batch=2, width=16)
    (sequence,) = operation.inputs.values()
    output = _unless_refused(rank, operation.function, sequence)
    exact = operation.reference(sequence.detach()[-LSTM_MEMORY:].double())
    precision.expect_close(rank, f"the last state, of {case.title}", output[-1], exact[-1], operation.tolerance)


def run(rank: Rank) -> None:
    dtype = precision.sixteen_bit_type(rank)
    chosen = [Case(name, dtype, _run_case) for name in OPERATIONS]
    cases.run_all(rank, [*chosen, Case("an LSTM of over 2^16 steps", "float32", _long_sequence)])
