"""One block on each rank, under the schedules of torch.distributed.pipelining."""

import inspect
from typing import Any, Callable, List, Optional

from stackproof_suites.api import device, optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Group, Rank
from stackproof_suites.checks.train.reference import (
    EXPECT_S,
    Reference,
    Share,
    Tensors,
    Trainee,
    inputs,
    row_losses,
)

FEATURE = "pipeline parallelism"
SCHEDULES = ("ScheduleGPipe", "Schedule1F1B")
MOST_STAGES = 8


def new_stage(rank: Rank, module: Any, group: Group, example_input: Callable[[], "torch.Tensor"]) -> Any:
    """Return this rank's stage of a pipeline over the group. `example_input` gives one microbatch."""
    stage_class = optional.require(FEATURE, "PipelineStage", "pipelining")
    options = dict(group.options)
    example = inspect.signature(stage_class.__init__).parameters.get("input_args")
    if example and example.default is example.empty:  # later releases infer the shapes
        options["input_args"] = example_input()
        # Or else it finds their shape by running the stage on an input that it never initialised.
        options["output_args"] = module(options["input_args"]).detach()
    return stage_class(module, rank.rank, len(group.members), rank.device.target, **options)


def _stage(reference: Reference, model: Any, group: Group) -> Any:
    rank = reference.rank
    tokens = inputs(reference.share.of(reference.steps[0].batch))
    return new_stage(
        rank, model.stage(rank.rank), group, lambda: model.embedding(tokens).detach() if rank.rank else tokens
    )


class _Stage(Trainee):
    def __init__(self, reference: Reference, schedule: str, group: Group) -> None:
        model = reference.new_model()
        self._stage = _stage(reference, model, group)
        super().__init__(reference, schedule, model, self._stage.submod)
        self.share = Share(0, 1)
        schedule_class = optional.require(FEATURE, schedule, "pipelining")
        microbatches = reference.rank.size
        # Earlier releases add up the microbatches' gradients, and later ones average them.
        self._scale = 1 if device.accepts(schedule_class.__init__, "scale_grads") else 1 / microbatches
        self._losses: List[torch.Tensor] = []
        self._schedule = schedule_class(self._stage, microbatches, loss_fn=self._loss)

    def _loss(self, logits: "torch.Tensor", rows: "torch.Tensor") -> "torch.Tensor":
        self._losses.append(row_losses(logits, rows))
        return self._losses[-1].mean() * self._scale

    def backward(self, rows: "torch.Tensor") -> Optional["torch.Tensor"]:
        self._losses = []
        given = [inputs(rows)] if self._stage.is_first else []
        if not self._stage.is_last:
            self._schedule.step(*given)
            return None
        self._schedule.step(target=rows)
        # A schedule may first compute a loss only to learn the shapes.
        return torch.cat(self._losses)[-len(rows) :]

    def _in_this_stage(self, tensors: Tensors) -> Tensors:
        stage_parameters = set(self.wrapped.parameters())
        return {
            name: tensors[name] for name, parameter in self.model.named_parameters() if parameter in stage_parameters
        }

    def gradients(self) -> Tensors:
        return self._in_this_stage(super().gradients())

    def weights(self) -> Tensors:
        return self._in_this_stage(super().weights())


def run(rank: Rank) -> None:
    with rank.collective("training steps", expect_s=EXPECT_S):
        optional.require(FEATURE, "PipelineStage", "pipelining")
    group = rank.world if rank.size <= MOST_STAGES else rank.new_group(range(MOST_STAGES))
    if rank.rank not in group.members:
        return
    rank.all_reduce(group)  # a group's first call must include all its members, which a send does not
    with optional.perhaps_not_on_cpu(rank, FEATURE), rank.collective("training steps", group, expect_s=EXPECT_S):
        reference = Reference(rank, blocks=len(group.members))
        for schedule in SCHEDULES:
            _Stage(reference, schedule, group).train()
