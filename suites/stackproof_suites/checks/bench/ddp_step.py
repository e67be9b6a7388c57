"""A whole training step, in which the all-reduce competes with compute."""

from stackproof_suites.api.collectives import COLLECTIVES
from stackproof_suites.api.models import Trainer
from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.bench import timing
from stackproof_suites.protocol import Sample

SHAPES = {"cuda": (2048, 8, 1024), "cpu": (256, 4, 32)}  # width, layers, batch
STEPS = 5
BATCHES = 3
TIMED_S = 5.0  # on a slow host, fewer steps are timed
COMPARED_WEIGHTS = 100000


def _time_steps(rank: Rank, trainer: Trainer, steps: int, expect_s: float) -> float:
    """Return the seconds per step."""
    rank.largest(0)  # lines the ranks up
    with rank.collective("training step", calls=steps, expect_s=steps * expect_s) as queued:
        return timing.pipelined([trainer.step] * steps, queued, rank.device.synchronize) / steps


def measure(rank: Rank, trainer: Trainer, api: str, bus_factor: float) -> None:
    first_s = _time_steps(rank, trainer, 1, 0)  # the first step loads the libraries, so says little of the next
    step_s = rank.largest(_time_steps(rank, trainer, 1, first_s))
    affordable = max(int(TIMED_S / step_s), 1)
    steps = min(affordable, STEPS)
    batches = min(affordable // steps, BATCHES)
    if affordable > STEPS:  # DDP has only just rebuilt its buckets
        _time_steps(rank, trainer, steps, step_s)
    times_us = [round(_time_steps(rank, trainer, steps, step_s) * 1e6, 3) for _ in range(batches)]
    weights = trainer.weights()
    rank.expect_same_numbers(weights[:: weights.numel() // COMPARED_WEIGHTS].contiguous(), "weights after training")
    rank.sample(Sample(trainer.gradient_bytes, "float32", "pipelined", api, bus_factor, times_us, steps))


def run(rank: Rank) -> None:
    factor = COLLECTIVES["all_reduce"].bus_factor(rank.size)
    measure(rank, Trainer(rank, *SHAPES[rank.device.kind]), "DistributedDataParallel", factor)
