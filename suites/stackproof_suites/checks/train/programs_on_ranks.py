"""The seeded programs of train/behaviour that need a process group: a pipeline's gradient, and DTensor's operations."""

import functools
from typing import Any, Callable, Dict

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.train import pipeline, sharded
from stackproof_suites.checks.train.programs import Programs, fixed

MICROBATCHES = 4
ROWS = 8
OPERATIONS: Dict[str, Callable[[Any], Any]] = {
    "sum": lambda tensor: tensor.sum(),
    "mean": lambda tensor: tensor.mean(),
    "norm": lambda tensor: torch.linalg.vector_norm(tensor),
    "max": lambda tensor: tensor.max(),
    "softmax": lambda tensor: tensor.softmax(0),
    "a number added to a partial sum": lambda tensor: tensor.sum(0) + 1,
    "a product over the sharded dimension": lambda tensor: tensor.t() @ tensor,
    "normal_": lambda tensor: tensor.normal_(),
    "dropout": lambda tensor: torch.nn.functional.dropout(tensor),
}


def _of_a_dtensor(rank: Rank, operation: Callable[[Any], Any]) -> Any:
    distribute = optional.require("DTensor", "distribute_tensor", "tensor", "_tensor")
    by_row = optional.require("DTensor", "Shard", "tensor", "_tensor")
    matrix = fixed(rank.device.target, 3 * rank.size - 1, 4)  # the last rank has a row less
    return operation(distribute(matrix, sharded.world_mesh(rank), [by_row(0)]))


def _pipeline_gradient(rank: Rank) -> Any:
    """Return a weight's gradient under GPipe, with a loss that adds up the rows of each microbatch.

    A pipeline of a single stage scales its gradients as any other does, and cannot hang.
    """
    schedule_class = optional.require(pipeline.FEATURE, "ScheduleGPipe", "pipelining")
    alone = rank.new_group([0])
    if rank.rank != 0:
        return "only the first rank runs it"
    rank.all_reduce(alone)  # on torch 2.4 the other ranks wait until the group's first call
    layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(2))).to(rank.device.target)
    for weight in layers.parameters():
        torch.nn.init.ones_(weight)
    rows = torch.ones(ROWS, 2, device=rank.device.target)
    stage = pipeline.new_stage(rank, layers, alone, lambda: rows[: ROWS // MICROBATCHES])
    schedule = schedule_class(stage, MICROBATCHES, loss_fn=lambda output, target: (output - target).sum())
    schedule.step(rows, target=torch.zeros_like(rows))
    return layers[0].weight.grad[0, :1]  # type: ignore[index]


def on_all_ranks(rank: Rank) -> Programs:
    programs: Programs = {"a pipeline's gradient over four microbatches": functools.partial(_pipeline_gradient, rank)}
    for name, operation in OPERATIONS.items():
        programs[f"{name}, of a DTensor with uneven shards"] = functools.partial(_of_a_dtensor, rank, operation)
    return programs
