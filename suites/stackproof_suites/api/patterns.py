"""Test data whose right answer is exact in any order of reduction.

A buffer repeats one row of small integers that depends on the rank, the chunk and the trial. The
row's length is prime, so data that lands a block too early or late does not match.
"""

import functools
import operator
import random
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from stackproof_suites.api.lazy import torch

PERIOD = 251
# Every integer up to this size is exact in the type, with one to spare as poison.
LIMITS = {
    "float32": 1 << 23,
    "float16": 2047,
    "bfloat16": 255,
    "float64": 1 << 50,
    "int8": 126,
    "uint8": 254,
    "int32": 1 << 30,
    "int64": 1 << 50,
}
REDUCERS: Dict[str, Callable[[Sequence[int]], float]] = {
    "SUM": sum,
    "MIN": min,
    "MAX": max,
    "PRODUCT": lambda values: functools.reduce(operator.mul, values),
    "AVG": lambda values: sum(values) / len(values),
}


class Data(NamedTuple):
    salt: str
    dtype: str
    ranks: int
    op: str = "SUM"

    def row(self, rank: int, chunk: int = 0) -> List[int]:
        return _row(self, rank, chunk)

    def combined(self, sources: Sequence[Any]) -> List[float]:
        """Return the reduction of these (rank, chunk) rows."""
        reduce = REDUCERS[self.op]
        rows = [self.row(*source) for source in sources]
        return [reduce(values) for values in zip(*rows)]

    @property
    def poison(self) -> float:
        """Return a value that no right answer has."""
        return float("nan") if "float" in self.dtype else LIMITS[self.dtype] + 1


@functools.lru_cache(maxsize=1024)
def _row(data: Data, rank: int, chunk: int) -> List[int]:
    draw = random.Random(f"{data.salt}/{rank}/{chunk}").random
    if data.op == "PRODUCT":
        # Two ranks at most hold more than 1 at a position, so no product overflows.
        sizes = [1 + int(draw() * 9) if (i + rank) % data.ranks < 2 else 1 for i in range(PERIOD)]
    else:
        span = max(LIMITS[data.dtype] // data.ranks, 1)
        sizes = [1 + int(draw() * span) for _ in range(PERIOD)]
    if data.dtype == "uint8":
        return sizes
    return [size if draw() < 0.7 else -size for size in sizes]


def fill(tensor: "torch.Tensor", row: Sequence[float]) -> "torch.Tensor":
    """Repeat `row` through a flat tensor, with no temporary of its size."""
    count = tensor.numel()
    pattern = torch.tensor(row[:count], dtype=torch.float64).to(tensor.dtype).to(tensor.device)
    whole = count - count % len(row)
    if whole:
        tensor[:whole].view(-1, len(row)).copy_(pattern)
    if whole < count:
        tensor[whole:].copy_(pattern[: count - whole])
    return tensor


class Mismatch(NamedTuple):
    place: int
    expected: str
    actual: str


def mismatch(tensor: "torch.Tensor", row: Sequence[float]) -> Optional[Mismatch]:
    """Return the first element that differs from the repeated `row`. Slices are compared, to save memory."""
    count, period = tensor.numel(), len(row)
    pattern = torch.tensor(row, dtype=torch.float64).to(tensor.device)
    whole = count - count % period
    step = period * max(256, count // period // 64)
    spans = [(start, min(start + step, whole), period) for start in range(0, whole, step)]
    if whole < count:
        spans.append((whole, count, count - whole))
    for start, stop, width in spans:
        bad = tensor[start:stop].double().view(-1, width) != pattern[:width]
        if bad.any():
            index = start + int(bad.view(-1).nonzero()[0])
            actual = tensor[index : index + 1].double().item()
            return Mismatch(index, repr(float(row[index % period])), repr(actual))
    return None


def difference(mine: "torch.Tensor", theirs: "torch.Tensor") -> Optional[Mismatch]:
    """Return the first element in which two flat tensors differ."""
    if mine.is_floating_point():  # old releases compare no halves on the CPU
        mine, theirs = mine.double(), theirs.double()
    both_nan = (mine != mine) & (theirs != theirs)
    places = ((mine != theirs) & ~both_nan).nonzero()
    if not len(places):
        return None
    index = int(places[0])
    return Mismatch(index, repr(theirs[index].item()), repr(mine[index].item()))
