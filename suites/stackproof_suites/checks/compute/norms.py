"""The norms of transformers and of image models."""

from typing import Tuple

from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.compute import cases, precision
from stackproof_suites.checks.compute.cases import Case, Operation, Tensors

EPSILON = 1e-5
GROUPS = 8
STAGES = 3  # the statistics, the scaling and the weight


def _standardised(values: "torch.Tensor") -> "torch.Tensor":
    """Give each row a mean of 0 and a variance of 1."""
    centred = values - values.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + EPSILON).sqrt()


def layer_norm_reference(batch: "torch.Tensor", weight: "torch.Tensor") -> "torch.Tensor":
    return _standardised(batch) * weight


def _rms_norm_reference(batch: "torch.Tensor", weight: "torch.Tensor") -> "torch.Tensor":
    return batch / (batch.pow(2).mean(-1, keepdim=True) + EPSILON).sqrt() * weight


def _batch_norm_reference(batch: "torch.Tensor", weight: "torch.Tensor", bias: "torch.Tensor") -> "torch.Tensor":
    by_channel = batch.transpose(0, 1)
    standardised = _standardised(by_channel.reshape(len(weight), -1)).view(by_channel.shape).transpose(0, 1)
    return standardised * weight.view(-1, 1, 1) + bias.view(-1, 1, 1)


def _group_norm_reference(batch: "torch.Tensor", weight: "torch.Tensor", bias: "torch.Tensor") -> "torch.Tensor":
    standardised = _standardised(batch.reshape(len(batch), GROUPS, -1)).view(batch.shape)
    return standardised * weight.view(-1, 1, 1) + bias.view(-1, 1, 1)


def layer_norm(batch: "torch.Tensor", weight: "torch.Tensor") -> "torch.Tensor":
    return torch.nn.functional.layer_norm(batch, weight.shape, weight, eps=EPSILON)


def _rms_norm(batch: "torch.Tensor", weight: "torch.Tensor") -> "torch.Tensor":
    if not hasattr(torch.nn.functional, "rms_norm"):
        raise Missing("this torch has no rms_norm")
    return torch.nn.functional.rms_norm(batch, list(weight.shape), weight, eps=EPSILON)


def _batch_norm(batch: "torch.Tensor", weight: "torch.Tensor", bias: "torch.Tensor") -> "torch.Tensor":
    return torch.nn.functional.batch_norm(batch, None, None, weight, bias, training=True, eps=EPSILON)


def _group_norm(batch: "torch.Tensor", weight: "torch.Tensor", bias: "torch.Tensor") -> "torch.Tensor":
    return torch.nn.functional.group_norm(batch, GROUPS, weight, bias, eps=EPSILON)


OF_TOKENS = {"layer_norm": (layer_norm, layer_norm_reference), "rms_norm": (_rms_norm, _rms_norm_reference)}
OF_IMAGES = {"batch_norm": (_batch_norm, _batch_norm_reference), "group_norm": (_group_norm, _group_norm_reference)}


def _inputs(rank: Rank, case: Case) -> Tensors:
    shape: Tuple[int, ...]
    if case.name in OF_TOKENS:
        shape = (16, 512) if rank.device.is_small else (8192, 4096)
    else:
        shape = (2, 32, 8, 8) if rank.device.is_small else (32, 256, 56, 56)
    # Under autocast the weights of a batch norm stay in float32, and only then does cuDNN run it.
    weight_type = "float32" if case.name == "batch_norm" else case.dtype
    inputs = {
        "the input": precision.random(rank, case.dtype, *shape, mean=1.0),
        "the weight": precision.random(rank, weight_type, shape[1], scale=0.2, mean=1.0),
    }
    if case.name in OF_IMAGES:
        inputs["the bias"] = precision.random(rank, weight_type, shape[1])
    return inputs


def _run_case(rank: Rank, case: Case) -> None:
    inputs = _inputs(rank, case)
    batch = inputs["the input"]
    tolerance = precision.tolerance(case.dtype, max(batch.numel() // batch.size(1), batch.size(1)), STAGES)
    if case.name in OF_TOKENS:
        operation = Operation(*OF_TOKENS[case.name], inputs, tolerance)
    else:
        operation = Operation(*OF_IMAGES[case.name], inputs, tolerance)
    cases.verify_and_measure(rank, case, operation)


def run(rank: Rank) -> None:
    dtypes = (precision.sixteen_bit_type(rank), "float32")
    cases.run_all(rank, [Case(name, dtype, _run_case) for dtype in dtypes for name in (*OF_TOKENS, *OF_IMAGES)])
