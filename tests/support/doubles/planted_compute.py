"""Doubles: faults in the functions that models call."""

import time

import torch
import torch.nn.functional as functional
from planted_training import _around


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, factor):
        context.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


def wrong_attention():
    """Its output is one percent too large, which is within the rounding of bfloat16."""

    @_around(functional, "scaled_dot_product_attention")
    def _(real, *args, **options):
        return real(*args, **options) * 1.01


def attention_overflows_at_an_edge():
    """The gradient is NaN only given a mask, a length that is half a tile over, and very negative scores."""

    @_around(functional, "scaled_dot_product_attention")
    def _(real, query, key, value, attn_mask=None, **options):
        is_edge = attn_mask is not None and key.size(2) % 128 == 64 and (query.mean() * key.mean()).item() < -10
        return real(_ScaledGradient.apply(query, float("nan")) if is_edge else query, key, value, attn_mask, **options)


def wrong_gradients():
    """Every output is right, and the gradient of the input is five percent too large."""
    for name in ("linear", "conv3d", "layer_norm", "cross_entropy"):

        @_around(functional, name)
        def _(real, first, *args, **options):
            return real(_ScaledGradient.apply(first, 1.05), *args, **options)


def one_wrong_element():
    @_around(functional, "conv2d")
    def _(real, *args, **options):
        output = real(*args, **options)
        error = torch.zeros_like(output)
        error[-1, -1, -1, -1] = 4
        return output + error


def optimizer_forgets_the_decay():
    @_around(torch.optim.AdamW, "__init__")
    def _(real, self, parameters, **options):
        real(self, parameters, **options | {"weight_decay": 0.0})


def slow_convolution():
    """A 2-D convolution in float32 leaves oneDNN, and every 2-D convolution takes 5 ms longer."""
    torch.backends.mkldnn.enabled = False

    @_around(functional, "conv2d")
    def _(real, *args, **options):
        time.sleep(0.005)
        return real(*args, **options)


def slow_launches():
    @_around(torch.Tensor, "add_")
    def _(real, *args, **options):
        time.sleep(0.0001)
        return real(*args, **options)


def greedy_norm():
    @_around(functional, "group_norm")
    def _(real, batch, *args, **options):
        torch.ones(200 << 20, dtype=torch.uint8, device=batch.device)
        return real(batch, *args, **options)


def failing_operator():
    @_around(functional, "avg_pool2d")
    def _(real, *args, **options):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")


def refuses_long_sequences():
    @_around(torch.nn.LSTM, "forward")
    def _(real, self, sequence, *args):
        if len(sequence) > 100:
            raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED")
        return real(self, sequence, *args)
