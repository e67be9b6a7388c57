"""Write a checkpoint for the other stacks, and read the one that the host has handed over from another.

The state has the same keys and values in every stack, so only the way in which torch stores it can differ.
"""

import os
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.patterns import Mismatch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.train import dcp, folders, sharded
from stackproof_suites.checks.train.dcp import State
from stackproof_suites.checks.train.reference import EXPECT_S, whole
from stackproof_suites.protocol import Written

SHARDED_ROWS = 64


def _state(rank: Rank, factor: int) -> State:
    """Return what a training job saves. A factor of 0 gives the same shape with every value wrong, to load into."""

    def counting(rows: int, dtype: "torch.dtype") -> "torch.Tensor":
        values = (torch.arange(rows * 4, dtype=torch.float64) + 1) * factor
        return values.view(rows, 4).to(dtype).to(rank.device.target)

    moments = {"step": torch.tensor(7.0 * factor), "exp_avg": counting(3, torch.float32)}
    return {
        "model": {
            "weight": counting(SHARDED_ROWS, torch.float32),
            "half": counting(5, torch.float16),
            "counts": counting(2, torch.int64),
        },
        "optimizer": {
            "state": {"weight": moments},
            "param_groups": [{"lr": 0.5 * factor, "betas": (0.9 * factor, 0.99 * factor), "amsgrad": bool(factor)}],
        },
        "scheduler": {"last_epoch": 7 * factor, "name": "cosine" * factor, "warm_up": {"steps": 100 * factor}},
        "epoch": 3 * factor,
    }


def _leaves(value: Any, path: str = "") -> Iterator[Tuple[str, Any]]:
    if isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, inner in items:
            yield from _leaves(inner, f"{path}.{key}".lstrip("."))
    else:
        yield path, whole(value) if torch.is_tensor(value) else value


def _difference(actual: Any, expected: Any) -> Optional[Mismatch]:
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        same = type(actual) is type(expected) and actual == expected
        return None if same else Mismatch(0, repr(expected)[:80], repr(actual)[:80])
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return Mismatch(0, f"{expected.dtype} {tuple(expected.shape)}", f"{actual.dtype} {tuple(actual.shape)}")
    expected_values = expected.double().reshape(-1).tolist()
    actual_values = actual.double().reshape(-1).tolist()
    for place, (right, got) in enumerate(zip(expected_values, actual_values)):
        if right != got:
            return Mismatch(place, repr(right), repr(got))
    return None


def _differences(rank: Rank, loaded: State) -> Dict[str, Optional[Mismatch]]:
    """Return how each value that was saved differs now."""
    actual = dict(_leaves(loaded))
    return {path: _difference(actual.get(path), value) for path, value in _leaves(_state(rank, 1))}


def _save_whole(rank: Rank, folder: str) -> None:
    if rank.rank == 0:
        torch.save(_state(rank, 1), os.path.join(folder, "state.pt"))


def _load_whole(rank: Rank, folder: str) -> State:
    state: State = torch.load(os.path.join(folder, "state.pt"), map_location="cpu")
    return state


def _sharded_state(rank: Rank, factor: int) -> State:
    distribute = optional.require("DTensor", "distribute_tensor", "tensor", "_tensor")
    by_row = optional.require("DTensor", "Shard", "tensor", "_tensor")
    state = _state(rank, factor)
    state["model"]["weight"] = distribute(state["model"]["weight"], sharded.world_mesh(rank), [by_row(0)])
    return state


def _save_distributed(rank: Rank, folder: str) -> None:
    dcp.save(_sharded_state(rank, 1), folder)


def _load_distributed(rank: Rank, folder: str) -> State:
    state = _sharded_state(rank, 0)
    dcp.load(state, folder)
    return state


class Format(NamedTuple):
    save: Callable[[Rank, str], None]
    load: Callable[[Rank, str], State]


FORMATS = {
    "torch.save": Format(_save_whole, _load_whole),
    "distributed checkpoint": Format(_save_distributed, _load_distributed),
}


def _read(rank: Rank, name: str, folder: str) -> Dict[str, Optional[Mismatch]]:
    with rank.collective("load a checkpoint", expect_s=EXPECT_S):
        return _differences(rank, FORMATS[name].load(rank, folder))


def _write(rank: Rank, name: str) -> Written:
    """Save, and find out which values this stack itself reads back. Only those are held against another."""
    folder = folders.new(rank, f"own {name}")
    with rank.collective("save a checkpoint", expect_s=EXPECT_S):
        FORMATS[name].save(rank, folder)
    folders.spread(rank, folder)
    differences = _read(rank, name, folder)
    unsound = [path for path, difference in differences.items() if difference]
    if unsound:
        rank.note(f"from its own {name} it does not restore {', '.join(unsound)}")
    return Written(name, folders.pack(folder), [path for path in differences if path not in unsound])


def run(rank: Rank) -> None:
    written: List[Written] = []
    for name in FORMATS:
        try:
            written.append(_write(rank, name))
            rank.shows(name)
        except Missing as error:
            rank.note(f"{name} left out: {error}")
    if rank.rank == 0:
        rank.hand_over(written)
    for handed in rank.params.handed.get(rank.check, []):
        folder = folders.new(rank, f"handed {handed.name}")
        folders.unpack(rank, handed.files, folder)
        for path, difference in _read(rank, handed.name, folder).items():
            if difference and path in handed.verified:
                rank.wrong(f"{path}, from the other stack's {handed.name}", difference)
