"""Collectives in CUDA graphs, replayed thousands of times between plain collectives, as an inference server does."""

import contextlib
from typing import Callable, List

from stackproof_suites.api import patterns
from stackproof_suites.api.device import Cuda
from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.api.rank import Missing, Rank

REPLAYS = 2000
REPLAYS_BETWEEN_WAITS = 100
PLAIN_EVERY = 3  # replays
EXPECT_S = 2.0  # between two waits


class _Sum:
    """An all-reduce whose right answer changes with every turn, and which counts its wrong elements on the GPU."""

    def __init__(self, rank: Rank, count: int, turn: "torch.Tensor") -> None:
        data = rank.data()
        self.count = count
        self.wrong_elements = torch.zeros((), dtype=torch.int64, device=rank.device.target)
        self._ranks = rank.size
        self._turn = turn
        self._own = patterns.fill(rank.empty(count), data.row(rank.rank))
        self._total = patterns.fill(rank.empty(count), data.combined([(other, 0) for other in range(rank.size)]))
        self._buffer = rank.empty(count)

    def reduce(self) -> None:
        torch.add(self._own, self._turn, out=self._buffer)
        dist.all_reduce(self._buffer)

    def verify(self) -> None:
        """Count the wrong elements without waiting for the GPU, so that the calls stay queued behind each other."""
        self.wrong_elements += (self._buffer != self._total + self._turn * self._ranks).sum()


def _replay(
    rank: Rank, turn: "torch.Tensor", captured: List[_Sum], graphs: List[Callable[[], None]], plain: _Sum
) -> None:
    for first in range(0, REPLAYS, REPLAYS_BETWEEN_WAITS):
        with rank.collective("graph replays and plain all-reduces", expect_s=EXPECT_S):
            for number in range(first, first + REPLAYS_BETWEEN_WAITS):
                turn.fill_(number)
                which = number % len(graphs)
                graphs[which]()
                captured[which].verify()
                if number % PLAIN_EVERY == 0:
                    plain.reduce()
                    plain.verify()


def run(rank: Rank) -> None:
    device = rank.device
    reason = device.why_no_graphs()
    if reason or not isinstance(device, Cuda):
        raise Missing(reason)
    turn = rank.empty(1).zero_()
    largest = 1 << 14 if rank.calls_are_slow else 1 << 21
    captured = [_Sum(rank, count, turn) for count in (8, 1021, largest // 8, largest)]
    plain = _Sum(rank, 4099, turn)
    with contextlib.ExitStack() as alive:
        graphs = []
        for summed in captured:
            with rank.collective("all_reduce"):
                summed.reduce()  # NCCL connects on first use, which a capture does not allow
            graphs.append(alive.enter_context(device.captured(summed.reduce)))
        _replay(rank, turn, captured, graphs, plain)
    for summed in (*captured, plain):
        if summed.wrong_elements.item():
            how = "between the replays" if summed is plain else "in a graph"
            rank.wrong(f"all_reduce of {summed.count} elements {how}: {summed.wrong_elements.item()} were wrong")
