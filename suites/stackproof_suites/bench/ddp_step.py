"""A whole training step, in which the all-reduce competes with compute."""

from stackproof_suites.bench import timing
from stackproof_suites.collectives import COLLECTIVES
from stackproof_suites.models import Trainer
from stackproof_suites.rank import Rank

SHAPES = {"cuda": (2048, 8, 1024), "cpu": (256, 4, 32)}  # width, layers, batch
STEPS = 5
BATCHES = 3
COMPARED_WEIGHTS = 100000


def run(rank: Rank) -> None:
    trainer = Trainer(rank, *SHAPES[rank.device.kind])
    times_us = []
    # The first batch is the warm-up, in which DDP also rebuilds its buckets.
    for _ in range(1 + BATCHES):
        rank.largest(0)
        with rank.collective("training step", calls=STEPS) as queued:
            seconds = timing.pipelined([trainer.step] * STEPS, queued, rank.device.synchronize)
        times_us.append(round(seconds / STEPS * 1e6, 3))
    weights = trainer.weights()
    rank.expect_same(weights[:: weights.numel() // COMPARED_WEIGHTS].contiguous(), "weights after training")
    factor = COLLECTIVES["all_reduce"].bus_factor(rank.size)
    labels = {
        "bytes": trainer.gradient_bytes,
        "dtype": "float32",
        "mode": "pipelined",
        "api": "DistributedDataParallel",
    }
    rank.events.emit("sample", calls_per_batch=STEPS, times_us=times_us[1:], bus_factor=factor, **labels)
