"""A training step of one transformer block under autocast, with batches from a DataLoader's workers."""

import functools
import math
from typing import Any, Callable, Dict, NamedTuple, Tuple

from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.compute import attention, cases, norms, operators, optimizer, precision
from stackproof_suites.checks.compute.cases import Case, Operation, Tensors

STAGES = 4  # errors of separate kernels add up by their squares, so this stands for the 16 of both passes
VERIFIED_LENGTH = 64  # the reference is in float64, so it gets one short sequence
RATE = 1e-5
MOST_BATCHES = 10000
EXPECT_S = 20.0


class Model(NamedTuple):
    width: int
    heads: int
    hidden: int
    vocabulary: int
    batch: int
    length: int
    workers: int


# On a GPU the block is that of a model with 7 billion parameters.
ON_GPU = Model(width=4096, heads=32, hidden=11008, vocabulary=8192, batch=2, length=2048, workers=4)
ON_SMALL_DEVICE = Model(width=64, heads=2, hidden=128, vocabulary=64, batch=2, length=64, workers=2)


class Layers(NamedTuple):
    """The functions that the model is made of."""

    embedding: Callable[..., "torch.Tensor"]
    norm: Callable[..., "torch.Tensor"]
    linear: Callable[..., "torch.Tensor"]
    attention: Callable[..., "torch.Tensor"]
    activation: Callable[..., "torch.Tensor"]
    losses: Callable[..., "torch.Tensor"]


def _layers_of_torch() -> Layers:
    functional = torch.nn.functional
    return Layers(
        functional.embedding,
        norms.layer_norm,
        functional.linear,
        functools.partial(functional.scaled_dot_product_attention, is_causal=True),
        functional.silu,
        lambda logits, targets: functional.cross_entropy(logits.float(), targets, reduction="none"),
    )


def _causal_reference(query: "torch.Tensor", key: "torch.Tensor", value: "torch.Tensor") -> "torch.Tensor":
    places = torch.arange(key.size(2), device=key.device)
    return attention.reference(query, key, value, places <= places.unsqueeze(1))


_WRITTEN_OUT = Layers(
    operators.embedding_reference,
    norms.layer_norm_reference,
    lambda batch, weight: batch @ weight.t(),
    _causal_reference,
    lambda values: values / (1 + (-values).exp()),
    operators.cross_entropy_reference,
)


def _weights(rank: Rank, model: Model) -> Tensors:
    def matrix(outputs: int, inputs: int) -> "torch.Tensor":
        return precision.random(rank, "float32", outputs, inputs, scale=1 / math.sqrt(inputs))

    return {
        "embedding": precision.random(rank, "float32", model.vocabulary, model.width),
        "first norm": precision.random(rank, "float32", model.width, scale=0.1, mean=1.0),
        "projections": matrix(3 * model.width, model.width),
        "mix": matrix(model.width, model.width),
        "second norm": precision.random(rank, "float32", model.width, scale=0.1, mean=1.0),
        "gate and up": matrix(2 * model.hidden, model.width),
        "down": matrix(model.width, model.hidden),
        "head": matrix(model.vocabulary, model.width),
    }


def _token_losses(layers: Layers, heads: int, weights: Tensors, tokens: "torch.Tensor") -> "torch.Tensor":
    """Return how badly each next token is predicted."""
    stream = layers.embedding(tokens[:, :-1], weights["embedding"])
    batch, length, width = stream.shape
    projected = layers.linear(layers.norm(stream, weights["first norm"]), weights["projections"])
    query, key, value = projected.view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
    attended = layers.attention(query, key, value).transpose(1, 2).reshape(batch, length, width)
    stream = stream + layers.linear(attended, weights["mix"])
    gate, up = layers.linear(layers.norm(stream, weights["second norm"]), weights["gate and up"]).chunk(2, dim=2)
    stream = stream + layers.linear(layers.activation(gate) * up, weights["down"])
    logits = layers.linear(stream, weights["head"])
    return layers.losses(logits.view(batch * length, -1), tokens[:, 1:].reshape(-1))


class _Sequences:
    """A dataset whose every item can be made again from its index."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __len__(self) -> int:
        return MOST_BATCHES * self._model.batch

    def __getitem__(self, index: int) -> Tuple[int, "torch.Tensor"]:
        generator = torch.Generator().manual_seed(index)
        return index, torch.randint(self._model.vocabulary, (self._model.length + 1,), generator=generator)


def _verify(rank: Rank, case: Case, model: Model, weights: Tensors, losses: Callable[..., "torch.Tensor"]) -> None:
    tokens = _Sequences(model)[0][1][: VERIFIED_LENGTH + 1].unsqueeze(0).to(rank.device.target)

    def function(*values: "torch.Tensor") -> "torch.Tensor":
        return losses(dict(zip(weights, values)), tokens)

    def reference(*values: "torch.Tensor") -> "torch.Tensor":
        return _token_losses(_WRITTEN_OUT, model.heads, dict(zip(weights, values)), tokens)

    operation = Operation(function, reference, weights, precision.tolerance(case.dtype, model.hidden, STAGES))
    upstream = torch.ones(VERIFIED_LENGTH, device=rank.device.target)
    exact = cases.exact_results(operation, upstream)
    cases.expect_results(rank, case.title, operation, cases.forward_and_backward(function, weights, upstream), exact)


def _run_case(rank: Rank, case: Case) -> None:
    rank.expect_to_take(EXPECT_S)
    model = ON_SMALL_DEVICE if rank.device.is_small else ON_GPU
    weights = _weights(rank, model)
    layers = _layers_of_torch()

    def losses(of_weights: Tensors, tokens: "torch.Tensor") -> "torch.Tensor":
        with torch.autocast(rank.device.kind, dtype=precision.torch_type(rank, case.dtype)):
            return _token_losses(layers, model.heads, of_weights, tokens)

    _verify(rank, case, model, weights, losses)
    on_gpu = rank.device.kind == "cuda"
    adamw = optimizer.adamw(list(weights.values()), RATE, {"fused": True} if on_gpu else {})
    dataset: Any = _Sequences(model)
    batches = iter(torch.utils.data.DataLoader(dataset, model.batch, num_workers=model.workers, pin_memory=on_gpu))
    last: Dict[str, Any] = {}

    def step() -> None:
        last["indices"], tokens = next(batches)
        last["tokens"] = tokens.to(rank.device.target, non_blocking=True)
        adamw.zero_grad()
        losses(weights, last["tokens"]).mean().backward()
        adamw.step()

    step()
    cases.measure(rank, case, step)
    expected = torch.stack([dataset[int(index)][1] for index in last["indices"]])
    if not torch.equal(last["tokens"].cpu(), expected):
        rank.wrong("a batch from the DataLoader's workers")


def run(rank: Rank) -> None:
    attention.require_attention()
    cases.run_all(rank, [Case("a transformer step", precision.sixteen_bit_type(rank), _run_case)])
