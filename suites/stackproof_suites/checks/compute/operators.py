"""The other operators that models spend their time in: losses, look-ups, reductions, resampling and an LSTM."""

import functools
import math
from typing import Callable, Dict, Tuple

from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.compute import cases, precision, recurrent
from stackproof_suites.checks.compute.cases import Case, Operation

STAGES = 2
TOP = 4


def _rows_and_columns(rank: Rank) -> Tuple[int, int]:
    return (48, 256) if rank.device.is_small else (4096, 8192)


def _of_a_matrix(
    function: Callable[..., "torch.Tensor"], reference: Callable[..., "torch.Tensor"], rank: Rank, dtype: str
) -> Operation:
    rows, columns = _rows_and_columns(rank)
    inputs = {"the input": precision.random(rank, dtype, rows, columns)}
    return Operation(function, reference, inputs, precision.tolerance(dtype, columns, STAGES))


def _one_hot(indices: "torch.Tensor", count: int) -> "torch.Tensor":
    return (indices.unsqueeze(-1) == torch.arange(count, device=indices.device)).double()


def cross_entropy_reference(logits: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
    return logits.exp().sum(-1).log() - (logits * _one_hot(targets, logits.size(-1))).sum(-1)


def _cross_entropy(rank: Rank, dtype: str) -> Operation:
    rows, columns = _rows_and_columns(rank)
    inputs = {
        "the logits": precision.random(rank, dtype, rows, columns),
        "the targets": torch.randint(columns, (rows,), device=rank.device.target),
    }
    function = functools.partial(torch.nn.functional.cross_entropy, reduction="none")
    return Operation(function, cross_entropy_reference, inputs, precision.tolerance(dtype, columns, STAGES))


def embedding_reference(tokens: "torch.Tensor", weight: "torch.Tensor") -> "torch.Tensor":
    return _one_hot(tokens, len(weight)) @ weight


def _embedding(rank: Rank, dtype: str) -> Operation:
    rows, columns = _rows_and_columns(rank)
    vocabulary = rows // 4  # so that tokens repeat, and their gradients must be added up
    inputs = {
        "the tokens": torch.randint(vocabulary, (rows,), device=rank.device.target),
        "the weight": precision.random(rank, dtype, vocabulary, columns),
    }
    tolerance = precision.tolerance(dtype, rows, STAGES)
    return Operation(torch.nn.functional.embedding, embedding_reference, inputs, tolerance)


def _index_add(rank: Rank, dtype: str) -> Operation:
    rows, columns = _rows_and_columns(rank)
    targets = rows // 4

    def function(values: "torch.Tensor", indices: "torch.Tensor") -> "torch.Tensor":
        return values.new_zeros(targets, columns).index_add(0, indices, values)

    def reference(values: "torch.Tensor", indices: "torch.Tensor") -> "torch.Tensor":
        return _one_hot(indices, targets).t() @ values

    inputs = {
        "the values": precision.random(rank, dtype, rows, columns),
        "the indices": torch.randint(targets, (rows,), device=rank.device.target),
    }
    return Operation(function, reference, inputs, precision.tolerance(dtype, rows, STAGES))


def _topk_reference(scores: "torch.Tensor") -> "torch.Tensor":
    largest = []
    for _ in range(TOP):
        values, indices = scores.max(dim=1)
        largest.append(values)
        scores = scores.masked_fill(_one_hot(indices, scores.size(1)) > 0, -math.inf)
    return torch.stack(largest, dim=1)


def _topk(rank: Rank, dtype: str) -> Operation:
    operation = _of_a_matrix(lambda scores: scores.topk(TOP)[0], _topk_reference, rank, dtype)
    # Of two equal scores either may be chosen, so no gradient is compared.
    return operation._replace(inputs={"the scores": operation.inputs["the input"].detach()})


def _of_images(
    function: Callable[..., "torch.Tensor"], reference: Callable[..., "torch.Tensor"], rank: Rank, dtype: str
) -> Operation:
    shape = (2, 8, 16, 16) if rank.device.is_small else (16, 128, 64, 64)
    inputs = {"the input": precision.random(rank, dtype, *shape)}
    return Operation(function, reference, inputs, precision.tolerance(dtype, 16, STAGES))


def _pooling_reference(images: "torch.Tensor") -> "torch.Tensor":
    return (images[..., ::2, ::2] + images[..., ::2, 1::2] + images[..., 1::2, ::2] + images[..., 1::2, 1::2]) / 4


def _doubled_width(images: "torch.Tensor") -> "torch.Tensor":
    """Split each pixel in two. Each half takes a quarter of its value from the neighbour on its side."""
    left = torch.cat([images[..., :1], images[..., :-1]], dim=3)
    right = torch.cat([images[..., 1:], images[..., -1:]], dim=3)
    return torch.stack([0.75 * images + 0.25 * left, 0.75 * images + 0.25 * right], dim=4).flatten(3)


def _upsampling_reference(images: "torch.Tensor") -> "torch.Tensor":
    return _doubled_width(_doubled_width(images).transpose(2, 3)).transpose(2, 3)


def _upsampled(images: "torch.Tensor") -> "torch.Tensor":
    return torch.nn.functional.interpolate(images, scale_factor=2, mode="bilinear", align_corners=False)


def _lstm(rank: Rank, dtype: str) -> Operation:
    return recurrent.operation(rank, 8, 2, 16) if rank.device.is_small else recurrent.operation(rank, 64, 64, 1024)


OPERATIONS: Dict[str, Callable[[Rank, str], Operation]] = {
    "cross_entropy": _cross_entropy,
    "embedding": _embedding,
    "index_add": _index_add,
    "topk": _topk,
    "softmax": functools.partial(
        _of_a_matrix,
        lambda scores: torch.nn.functional.softmax(scores, dim=1),
        lambda scores: scores.exp() / scores.exp().sum(1, keepdim=True),
    ),
    "gelu": functools.partial(
        _of_a_matrix,
        lambda values: torch.nn.functional.gelu(values),
        lambda values: values * (1 + (values / math.sqrt(2)).erf()) / 2,
    ),
    "a sum of columns": functools.partial(
        _of_a_matrix, lambda values: values.sum(0), lambda values: (values.new_ones(1, len(values)) @ values)[0]
    ),
    "avg_pool2d": functools.partial(
        _of_images, lambda images: torch.nn.functional.avg_pool2d(images, 2), _pooling_reference
    ),
    "bilinear upsampling": functools.partial(_of_images, _upsampled, _upsampling_reference),
    "an LSTM": _lstm,
}
# Autocast runs the others in float32.
IN_SIXTEEN_BITS = ("embedding", "index_add", "topk", "softmax", "gelu", "avg_pool2d")


def _run_case(rank: Rank, case: Case) -> None:
    cases.verify_and_measure(rank, case, OPERATIONS[case.name](rank, case.dtype))


def run(rank: Rank) -> None:
    usual = precision.sixteen_bit_type(rank)
    cases.run_all(rank, [Case(name, usual if name in IN_SIXTEEN_BITS else "float32", _run_case) for name in OPERATIONS])
