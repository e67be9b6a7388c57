"""Attention on each backend, with every mask, length, grouping of heads and range of scores crossed with the others.

Fused kernels work in tiles, and have a path of their own for each mask. Their faults have needed several of these at
once, and ordinary random inputs do not bring them out.
"""

import itertools
from typing import Iterator, List, NamedTuple

from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.compute import attention, cases, precision
from stackproof_suites.checks.compute.attention import Problem
from stackproof_suites.checks.compute.cases import Operation, Tensors

DTYPES = ("bfloat16", "float16", "float32")
MASKS = ("none", "causal", "boolean", "additive")
# Queries and keys: one token against a cache, less than a tile, and a tile and a half.
LENGTHS = ((1, 257), (77, 77), (192, 192))
HEADS = 4
HEAD_WIDTH = 64
# These put the scores near 0, -128 and 128. The exponential of 128 is too large for float32.
SHIFTS = (0.0, -4.0, 4.0)


class Edge(NamedTuple):
    """One combination, with its exact results, which serve every backend."""

    problem: Problem
    dtype: str
    operation: Operation
    upstream: "torch.Tensor"
    exact: Tensors

    @property
    def title(self) -> str:
        problem = self.problem
        return (
            f"{self.dtype}, {problem.queries} queries on {problem.keys} keys, mask {problem.mask}, "
            f"{problem.heads} heads on {problem.key_heads}, scores near {problem.usual_score:.0f}"
        )


def _problems(rank: Rank) -> Iterator[Problem]:
    batch = 1 if rank.device.is_small else 2
    key_heads = (HEADS, HEADS // 2) if attention.has_grouped_heads() else (HEADS,)
    for mask, (queries, keys), grouped, shift in itertools.product(MASKS, LENGTHS, key_heads, SHIFTS):
        if mask != "causal" or queries == keys:  # torch would let a single causal query see only the first key
            yield Problem(batch, HEADS, grouped, queries, keys, HEAD_WIDTH, mask, shift)


def _edges(rank: Rank, dtype: str, rounded_by: str) -> List[Edge]:
    edges = []
    for problem in _problems(rank):
        operation = attention.operation(rank, problem, dtype, rounded_by)
        queries = operation.inputs["the queries"]
        upstream = precision.random(rank, dtype, *queries.shape).detach()
        edges.append(Edge(problem, dtype, operation, upstream, cases.exact_results(operation, upstream)))
        rank.progress()
    return edges


def _may_round_the_scores(rank: Rank, backend: str, dtype: str) -> bool:
    """Tell whether some releases keep the scores in 16 bits here, in which extreme ones have little fraction left."""
    if dtype == "float16" and rank.device.kind == "cpu":
        return True
    return dtype != "float32" and backend not in attention.FUSED_BACKENDS


def _accepts(rank: Rank, backend: str, edge: Edge) -> bool:
    """Verify one combination on one backend, and tell whether the backend took it."""
    if edge.problem.shift and _may_round_the_scores(rank, backend, edge.dtype):
        return False
    rank.progress()
    try:
        with attention.only(backend):
            actual = cases.forward_and_backward(edge.operation.function, edge.operation.inputs, edge.upstream)
    except Missing:
        return False
    cases.expect_results(rank, f"attention on the {backend} backend ({edge.title})", edge.operation, actual, edge.exact)
    return True


def run(rank: Rank) -> None:
    attention.require_attention()
    torch.manual_seed(rank.plan.seed)
    if attention.has_grouped_heads():
        rank.shows("grouped heads")
    for dtype in DTYPES:
        edges: List[Edge] = []
        with precision.products_in(rank, dtype) as rounded_by:
            with cases.part(rank, f"inputs in {dtype}"):
                edges = _edges(rank, dtype, rounded_by)
            for backend in (attention.DEFAULT, *attention.BACKENDS) if edges else ():
                # A release may mend a backend by refusing some calls, so only the loss of all of them counts.
                with cases.part(rank, f"the {backend} backend in {dtype}"):
                    accepted = [_accepts(rank, backend, edge) for edge in edges]
                    if not any(accepted):
                        raise Missing("the backend refuses every case here")
