"""The two ways in which train/checkpoint-upgrade saves its job and loads it again."""

import functools
import os
from typing import Any, Callable, Dict, NamedTuple

from stackproof_suites.api import device, optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.train import dcp, sharded
from stackproof_suites.checks.train.dcp import State
from stackproof_suites.checks.train.upgrade_job import Job, progress

SHARDED_ROWS = 64
PARTIAL_LOAD = "dcp.load(state, ..., planner=DefaultLoadPlanner(allow_partial_load=True))"
UNSAFE_LOAD = "torch.load(path, weights_only=False)"
Problems = Dict[str, str]  # by the part of the state that did not load in the usual way


def _save_whole(rank: Rank, job: Job, folder: str) -> State:
    state = {**job.state(), "progress": progress(1)}
    if rank.rank == 0:
        torch.save({**state, "random": torch.get_rng_state()}, os.path.join(folder, "state.pt"))
    return state


def _load_whole(rank: Rank, job: Job, folder: str, problems: Problems) -> State:
    state = torch.load(os.path.join(folder, "state.pt"), map_location="cpu")
    job.model.load_state_dict(state["model"])
    job.optimizer.load_state_dict(state["optimizer"])
    job.scheduler.load_state_dict(state["scheduler"])
    torch.set_rng_state(state["random"])
    return {**job.state(), "progress": state["progress"]}


def _distributed_state(rank: Rank, job: Job, factor: int) -> State:
    distribute = optional.require("DTensor", "distribute_tensor", "tensor", "_tensor")
    by_row = optional.require("DTensor", "Shard", "tensor", "_tensor")
    table = (torch.arange(1.0, SHARDED_ROWS * 4 + 1) * factor).view(SHARDED_ROWS, 4).to(rank.device.target)
    model, optimizer = dcp.require("get_state_dict")(job.wrapped, job.optimizer)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": job.scheduler.state_dict(),
        "progress": progress(factor),
        "sharded": distribute(table, sharded.world_mesh(rank), [by_row(0)]),
    }


def _save_distributed(rank: Rank, job: Job, folder: str) -> State:
    state = _distributed_state(rank, job, 1)
    dcp.save(state, folder)
    return state


def _load_part(name: str, part: Any, folder: str, problems: Problems) -> Any:
    """Load one part of the state. If it asks for a key that was not saved, record that, and load the other keys."""
    state = {name: part}
    try:
        dcp.load(state, folder)
    except RuntimeError as error:
        planner = optional.find("DefaultLoadPlanner", "checkpoint")
        if "Missing key" not in str(error) or not device.accepts(planner.__init__, "allow_partial_load"):
            raise
        dcp.load(state, folder, planner=planner(allow_partial_load=True))
        problems[name] = f"{str(error).rstrip('.')}. It loads with `{PARTIAL_LOAD}`"
    return state[name]


def _load_distributed(rank: Rank, job: Job, folder: str, problems: Problems) -> State:
    empty = _distributed_state(rank, job, 0)
    state = {name: _load_part(name, part, folder, problems) for name, part in empty.items()}
    set_state = functools.partial(dcp.require("set_state_dict"), job.wrapped, job.optimizer)
    set_state(model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    job.scheduler.load_state_dict(state["scheduler"])
    return state


class Format(NamedTuple):
    """Both functions return the state, as it was saved or as it was loaded."""

    save: Callable[[Rank, Job, str], State]
    load: Callable[[Rank, Job, str, Problems], State]


FORMATS = {
    "torch.save": Format(_save_whole, _load_whole),
    "distributed checkpoint": Format(_save_distributed, _load_distributed),
}
