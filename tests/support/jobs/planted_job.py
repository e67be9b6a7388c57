"""Prints a training's log, or runs an inference. The change that $1 names is planted where CANDIDATE is set."""

import json
import math
import os
import random
import signal
import sys
import time

case = sys.argv[1]
change = case if os.environ.get("CANDIDATE") else ""
STEPS = 100
# Each takes the step's number and its healthy figure.
TIMES = {
    "ten-percent-slower": lambda step, ms: 1.1 * ms,
    "slow-last-third": lambda step, ms: ms * (10 if step >= 68 else 1),
    "one-long-pause": lambda step, ms: ms + 6000 * (step == 70),
    "slow-every-tenth": lambda step, ms: ms * (4 if step % 10 == 9 else 1),
    "faster": lambda step, ms: 0.7 * ms,
    "two-percent-slower": lambda step, ms: 1.02 * ms,
    "slow-warm-up": lambda step, ms: ms * (20 if step < 10 else 1),
}
LOSSES = {
    "diverges": lambda step, loss: 10 * 1.2**step,
    "never-falls": lambda step, loss: 10.0,
    "a-fifth-higher": lambda step, loss: 1.2 * loss,
    "collapses": lambda step, loss: loss / 10,
    "rises-at-the-end": lambda step, loss: loss * (3 if step >= 92 else 1),
    "turns-nan": lambda step, loss: math.nan if step >= 60 else loss,
    "turns-infinite": lambda step, loss: math.inf if step >= 60 else loss,
    "nan-once": lambda step, loss: math.nan if step == 60 else loss,
    "rounds-otherwise": lambda step, loss: loss * random.gauss(1, 0.001),
    "five-percent-higher": lambda step, loss: 1.05 * loss,
}
ENDINGS = {
    "crashes-behind-tee": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "raises-in-a-script": lambda: 1 / 0,
    "gives-up": sys.exit,
    "hangs": lambda: time.sleep(3600),
}
ANSWERS = {
    "other-text": {"text": "a dog"},
    "other-score": {"score": 0.7},
    "score-is-nan": {"score": math.nan},
    "score-rounds-otherwise": {"score": 0.8123461},
}


def batch_noise():
    if case == "other-batches":
        return random.Random(change)
    return random.Random() if case == "no-seed" else None


def train():
    noise = batch_noise()
    for step in range(STEPS + 10 * (change == "more-steps")):
        if step == 60 and change in ENDINGS:
            ENDINGS[change]()
        if step == 60 and change == "pause-between-lines":
            time.sleep(2)
        ms = TIMES.get(change, lambda _, ms: ms)(step, 100 + random.random())
        loss = LOSSES.get(change, lambda _, loss: loss)(step, 2 + 8 / (1 + step / 10))
        loss *= noise.uniform(0.6, 1.4) if noise else 1
        name = "objective" if change == "loss-no-longer-printed" else "loss"
        print(f"step {step} time {ms:.2f} ms {name}: {loss:.4f}")
    if change == "new-warnings":
        print("UserWarning: this will be removed in a later release\n" * 50, file=sys.stderr)


def infer():
    kept = b"x" * ((700 << 20) if change == "more-memory" else 1)
    time.sleep({"takes-longer": 1.2, "more-memory": 0.3}.get(change, 0))
    if case in ("lower-throughput", "higher-throughput"):
        factor = {"lower-throughput": 0.8, "higher-throughput": 1.5}.get(change, 1)
        print(f"{factor * random.gauss(100, 0.5):.1f} tokens/s")
    if change != "writes-nothing" and kept:
        with open("answer.json", "w") as stream:
            json.dump({"text": "a cat", "score": 0.812345, **ANSWERS.get(change, {})}, stream)


if sys.argv[2:]:
    infer()
else:
    train()
