"""The small training job whose state train/checkpoint-upgrade hands from one stack to another."""

import argparse
import contextlib
import importlib
from typing import Any, Dict, Iterator, List, Tuple

from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.train import ddp, reference
from stackproof_suites.checks.train.dcp import State

STEPS_BEFORE_SAVING = 3
ROWS = 4
Values = Dict[str, Any]  # by their paths: numbers, texts, and tensors as lists of their type, shape and numbers


def progress(factor: int) -> State:
    """Return what a job notes beside torch's state. A factor of 0 gives every value wrong, to load into."""
    counts = torch.arange(1, 9).view(2, 4) * factor
    return {
        "epoch": 3 * factor,
        "best": {"loss": 0.5 * factor, "name": "last" * factor, "improved": bool(factor)},
        "counts": counts,
        "averages": counts.half(),
    }


def settings() -> State:
    """Return objects that are not torch's, as jobs save them: their arguments, and NumPy's random state."""
    objects: State = {"arguments": argparse.Namespace(rate=0.01, model="small")}
    with contextlib.suppress(ImportError):
        objects["numpy random state"] = importlib.import_module("numpy").random.RandomState(0).get_state()
    return objects


def _leaves(value: Any, path: str) -> Iterator[Tuple[str, Any]]:
    if isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, inner in items:
            yield from _leaves(inner, f"{path}.{key}")
    elif torch.is_tensor(value):
        tensor = reference.whole(value)
        yield path, [str(tensor.dtype), list(tensor.shape), tensor.double().reshape(-1).tolist()]
    elif isinstance(value, (bool, int, float, str)):
        yield path, value


def values_of(state: State) -> Values:
    """Flatten a state to what JSON can hold, so that it reaches another stack without passing through torch."""
    return {path: value for name, inner in state.items() for path, value in _leaves(inner, name)}


class Job:
    """A transformer under DDP, with AdamW and a cosine schedule."""

    def __init__(self, rank: Rank, seed: int) -> None:
        from stackproof_suites.api import transformer

        torch.manual_seed(seed)
        self._vocabulary = transformer.VOCABULARY
        self._target = rank.device.target
        self.model = transformer.Transformer(blocks=1, heads=1).to(self._target)
        self.wrapped = ddp.wrap(rank, self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, T_max=8)

    def step(self, number: int) -> None:
        # Not random, as two releases may draw other numbers from one seed.
        places = torch.arange(ROWS * (reference.LENGTH + 1)) + number
        batch = (places * places % self._vocabulary).view(ROWS, -1).to(self._target)
        self.optimizer.zero_grad()
        reference.next_token(self.wrapped, batch).mean().backward()
        self.optimizer.step()
        self.scheduler.step()

    def state(self) -> State:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
        }

    def outcome(self) -> Dict[str, List[float]]:
        """Return what a step has led to: the weights, and the learning rate of the next step."""
        weights = {name: tensor.reshape(-1).tolist() for name, tensor in reference.weights_of(self.model).items()}
        return {"the learning rate": [self.optimizer.param_groups[0]["lr"]], **weights}
