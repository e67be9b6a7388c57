"""Convolutions in one to three dimensions. The reference adds up one matrix product for each place in the kernel."""

import functools
import itertools
from typing import NamedTuple, Tuple

from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.compute import cases, precision
from stackproof_suites.checks.compute.cases import Case, Operation

STAGES = 3  # cuDNN may transform the inputs, multiply them, and transform the result back


class Layer(NamedTuple):
    batch: int
    channels: Tuple[int, int]  # in and out
    size: Tuple[int, ...]
    kernel: Tuple[int, ...]
    stride: int = 1  # 0: as far as the kernel is wide, with no padding
    groups: int = 1

    @property
    def strides(self) -> Tuple[int, ...]:
        return tuple(self.stride or width for width in self.kernel)

    @property
    def padding(self) -> Tuple[int, ...]:
        return tuple(width // 2 if self.stride else 0 for width in self.kernel)


IMAGE = "a 2-D convolution"
VIDEO = "a 3-D convolution"
CHANNELS_LAST = "a 2-D convolution with channels last"
_IMAGE_LAYERS = (Layer(32, (128, 128), (56, 56), (3, 3)), Layer(2, (16, 16), (12, 12), (3, 3)))
# The layers on a GPU, and on a small device.
LAYERS = {
    IMAGE: _IMAGE_LAYERS,
    CHANNELS_LAST: _IMAGE_LAYERS,
    "a strided 2-D convolution": (Layer(32, (3, 64), (224, 224), (7, 7), 2), Layer(2, (3, 8), (17, 17), (5, 5), 2)),
    "a depthwise 2-D convolution": (
        Layer(32, (256, 256), (28, 28), (5, 5), groups=256),
        Layer(2, (8, 8), (12, 12), (3, 3), groups=8),
    ),
    "a 1-D convolution": (Layer(8, (512, 512), (3000,), (3,)), Layer(2, (16, 16), (100,), (3,))),
    VIDEO: (Layer(1, (128, 128), (16, 64, 64), (3, 3, 3)), Layer(1, (8, 8), (4, 8, 8), (3, 3, 3))),
    # Without cuDNN, torch launches a kernel for each patch and channel, so a real count of patches would take minutes.
    "a 3-D patch embedding": (
        Layer(64, (3, 256), (2, 14, 14), (2, 14, 14), 0),
        Layer(16, (3, 16), (2, 4, 4), (2, 4, 4), 0),
    ),
}


def reference(layer: Layer, batch: "torch.Tensor", weight: "torch.Tensor", bias: "torch.Tensor") -> "torch.Tensor":
    both_sides = [margin for margin in reversed(layer.padding) for _ in range(2)]
    padded = torch.nn.functional.pad(batch, both_sides).transpose(0, 1)
    size = [
        (whole - width) // stride + 1 for whole, width, stride in zip(padded.shape[2:], layer.kernel, layer.strides)
    ]
    channels_of_a_group = layer.channels[0] // layer.groups
    every_channel = (slice(None), slice(None))
    total = bias.view(layer.groups, -1, 1)
    for place in itertools.product(*map(range, layer.kernel)):
        window = [slice(at, at + stride * count, stride) for at, stride, count in zip(place, layer.strides, size)]
        covered = padded[every_channel + tuple(window)].reshape(layer.groups, channels_of_a_group, -1)
        total = total + weight[every_channel + place].reshape(layer.groups, -1, channels_of_a_group) @ covered
    return total.view(layer.channels[1], layer.batch, *size).transpose(0, 1)


def operation(name: str, rank: Rank, dtype: str) -> Operation:
    on_gpu, on_small_device = LAYERS[name]
    layer = on_small_device if rank.device.is_small else on_gpu
    weight_shape = (layer.channels[1], layer.channels[0] // layer.groups, *layer.kernel)
    fan_in = torch.Size(weight_shape[1:]).numel()
    inputs = {
        "the input": precision.random(rank, dtype, layer.batch, layer.channels[0], *layer.size),
        "the weight": precision.random(rank, dtype, *weight_shape, scale=fan_in**-0.5),
        "the bias": precision.random(rank, dtype, layer.channels[1]),
    }
    if name == CHANNELS_LAST:
        if not hasattr(torch, "preserve_format"):
            raise Missing("this torch has no kernels for channels last")
        for which in ("the input", "the weight"):
            inputs[which] = inputs[which].detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    convolve = getattr(torch.nn.functional, f"conv{len(layer.size)}d")
    function = functools.partial(convolve, stride=layer.strides, padding=layer.padding, groups=layer.groups)
    longest_sum = max(fan_in, layer.batch * torch.Size(layer.size).numel())  # the second is for the weight's gradient
    tolerance = precision.tolerance(precision.of_cudnn(rank, dtype), longest_sum, STAGES)
    return Operation(function, functools.partial(reference, layer), inputs, tolerance)


def _run_case(rank: Rank, case: Case) -> None:
    cases.verify_and_measure(rank, case, operation(case.name, rank, case.dtype))


def run(rank: Rank) -> None:
    usual = precision.sixteen_bit_type(rank)
    chosen = [Case(name, usual, _run_case) for name in LAYERS]
    for dtype in ("float16", "float32"):
        if dtype != usual:
            chosen += [Case(name, dtype, _run_case) for name in (IMAGE, VIDEO)]
    cases.run_all(rank, chosen)
