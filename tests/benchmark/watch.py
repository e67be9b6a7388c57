"""What `watch` costs a training step, and how long the rules take on a large job."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmark import Figure
from stackproof.diagnose.blame import blame
from stackproof.store import Trial
from stackproof_suites.evidence import recording
from stackproof_suites.protocol import Call, Evidence, GroupProgress, Outcome, Phase, ProcessState, RankSnapshot
from support.harness import Cli, loopback_only
from support.user_jobs import torchrun

TURNS = 7
RANKS = 1024


def _step_ms(folder, watched):
    command = list(map(str, torchrun("timed_steps.py", Path(folder, "step"))))
    if watched:
        assert Cli(folder)("watch", "--device", "cpu", "--", *command).code == 0
    else:
        subprocess.run([*loopback_only(), *command], capture_output=True, check=True, timeout=300)
    return float(Path(folder, "step").read_text())


def cost_per_step():
    with tempfile.TemporaryDirectory() as folder:
        turns = [(_step_ms(folder, False), _step_ms(folder, True)) for _ in range(TURNS)]
    bare, watched = map(statistics.median, zip(*turns, strict=True))
    added = (watched - bare) / 10
    measured = f"{added:.1%} ({watched:.3f} ms against {bare:.3f}, the medians of {TURNS} turns)"
    yield Figure("what watch adds to a training step of 10 ms", measured, "1% at most", added <= 0.01)


def _synthetic_rank(number):
    """In a world of 8-way tensor parallelism and 128-way data parallelism. Rank 777 has made another call."""
    layouts = {
        "0": None,
        f"tensor-{number // 8}": list(range(number // 8 * 8, number // 8 * 8 + 8)),
        f"data-{number % 8}": list(range(number % 8, RANKS, 8)),
    }
    groups = {}
    for name, members in layouts.items():
        calls = [Call(n, "all_reduce", "8 Float", "/job/train.py:10") for n in range(1, 41)]
        if name == "0" and number == 777:
            calls[-1] = Call(40, "all_gather", "8 Float", "/job/train.py:13")
        done = 39 if name == "0" else 40
        progress = GroupProgress(members, calls[-1].op, 40, 40, done, None, calls)
        groups[recording.group_title("nccl", name)] = recording.with_kind(progress, "nccl", name)
    stack = [*(f"f{n} (/env/site-packages/framework/module.py:{n})" for n in range(30)), "main (/job/train.py:11)"]
    waiting = RankSnapshot(number, RANKS, Outcome.HANG, Phase.WORK, ProcessState.RUNNING)
    return waiting._replace(in_user_job=True, joined=True, stack=stack, recorded=groups, flight_recorder=[{}])


def many_ranks():
    trial = Trial(stack="s", check="watch/command", outcome="hang", ranks=RANKS)
    trial.evidence = Evidence(ranks=list(map(_synthetic_rank, range(RANKS))))
    began = time.monotonic()
    found = blame(trial)
    seconds = time.monotonic() - began
    assert found.ranks == (777,)
    yield Figure(f"the rules on {RANKS:,} synthetic ranks", f"{seconds:.1f} s", "under 5 s", seconds < 5)
