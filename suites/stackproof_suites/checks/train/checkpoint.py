"""Train, save a distributed checkpoint, and take the last step from it: on all ranks, and on fewer."""

import copy
from typing import Optional

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Group, Rank
from stackproof_suites.checks.train import dcp, ddp, folders, sharded
from stackproof_suites.checks.train.reference import EXPECT_S, STEPS, Reference, Share, Trainee

PROGRESS = {"epoch": 7, "schedule": {"last_step": 2, "rate": 0.25, "name": "cosine"}}
NO_PROGRESS = {"epoch": 0, "schedule": {"last_step": 0, "rate": 0.0, "name": ""}}


def _trainee(reference: Reference, title: str, group: Group, with_fsdp2: bool) -> Trainee:
    rank = reference.rank
    model = reference.new_model()
    handle = group.options.get("group")
    if not with_fsdp2:
        wrapped = ddp.wrap(rank, model, process_group=handle)
    elif handle is None:
        wrapped = sharded.shard(model, sharded.world_mesh(rank))
    else:
        mesh = optional.require("DeviceMesh", "DeviceMesh", "device_mesh").from_group(handle, rank.device.kind)
        wrapped = sharded.shard(model, mesh)
    trainee = Trainee(reference, title, model, wrapped)
    trainee.share = Share(rank.rank, len(group.members))
    return trainee


class _Job:
    """A job in the form that torch calls Stateful. Of a plain dict, torch 2.3 fills in only the tensors."""

    def __init__(self, trainee: Optional[Trainee], progress: dcp.State) -> None:
        """A rank without a trainee has no part in the job, and only helps to read."""
        self._trainee = trainee
        self.progress = copy.deepcopy(progress)

    def state_dict(self) -> dcp.State:
        # torch 2.3 names the parts of a dict only if one is a tensor.
        state: dcp.State = {"progress": self.progress, "scale": torch.ones(1)}
        if self._trainee:
            get = dcp.require("get_state_dict")
            state["model"], state["optimizer"] = get(self._trainee.wrapped, self._trainee.optimizer)
        return state

    def load_state_dict(self, state: dcp.State) -> None:
        self.progress = state["progress"]
        if self._trainee:
            loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
            dcp.require("set_state_dict")(self._trainee.wrapped, self._trainee.optimizer, **loaded)


def _save(trainee: Trainee, folder: str) -> None:
    metadata = dcp.save({"job": _Job(trainee, PROGRESS)}, folder)
    # It harms no checkpoint, but tools that log the checkpoint's id read it from here.
    if trainee.reference.rank.rank == 0 and getattr(metadata, "storage_meta", True) is None:
        trainee.reference.rank.note("save() returned metadata without storage_meta")


def _resume(reference: Reference, folder: str, group: Group, with_fsdp2: bool) -> None:
    rank = reference.rank
    title = f"resumed on {len(group.members)} of {rank.size} ranks"
    trainee = _trainee(reference, title, group, with_fsdp2) if rank.rank in group.members else None
    job = _Job(trainee, NO_PROGRESS)
    dcp.load({"job": job}, folder)  # by every rank, as torch 2.4 cannot load within a subgroup
    if job.progress != PROGRESS:
        rank.wrong(f"{title}: the nested scalars are {job.progress}, not {PROGRESS}")
    if trainee:
        trainee.expect_weights(STEPS - 2)
        trainee.step(STEPS - 1)  # this reaches the reference's weights only if Adam's moments and count were restored


def run(rank: Rank) -> None:
    folder = folders.new(rank, "checkpoint")
    with rank.collective("save a checkpoint", expect_s=EXPECT_S):
        dcp.require("get_state_dict")
        with_fsdp2 = sharded.has_fsdp2(rank) and hasattr(optional.find("DeviceMesh", "device_mesh"), "from_group")
        if with_fsdp2:
            rank.shows("a model that FSDP2 shards")
        else:
            rank.note("the model is under DDP and not sharded, for want of FSDP2")
        reference = Reference(rank)
        first = _trainee(reference, "before the checkpoint", rank.world, with_fsdp2)
        first.train(STEPS - 1)
        _save(first, folder)
    folders.spread(rank, folder)
    fewer = max(count for count in range(1, rank.size) if rank.size % count == 0)  # so that they can split a batch
    for count in (rank.size, fewer):
        group = rank.world if count == rank.size else rank.new_group(range(count))
        if rank.rank in group.members:
            rank.all_reduce(group)
        with rank.collective("load a checkpoint", expect_s=EXPECT_S):
            _resume(reference, folder, group, with_fsdp2)
