"""Speed and memory, through the real command, beside bare torch on the same stack."""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark import Figure
from stackproof.accelerators import choice
from stackproof_suites.checks.bench import KERNELS
from support.harness import DOUBLES, HERE, Cli, doubled, loopback_only

STARTUPS = 900
LARGEST = 256 << 20
FORKS = 200
# Starts on CPU overlap, and the bare forks do not. This runs them one at a time too, and says when each has ended.
_ONE_AT_A_TIME = """
import sys, time
from stackproof.run import rounds, stack_runner
rounds.UNTIMED_LANES = 1
record_start = stack_runner.StackRunner.record_start
def recording(runner, launch):
    print("ended", time.monotonic(), launch.tags.overlapped, file=sys.stderr)
    record_start(runner, launch)
stack_runner.StackRunner.record_start = recording
"""


def _bare(size, batches, **env):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    command = [*loopback_only(), *command, Path(__file__).with_name("bare.py"), str(size), str(batches)]
    env = os.environ | {"PYTHONPATH": str(DOUBLES)} | env
    began = time.monotonic()
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True, timeout=300)
    return time.monotonic() - began, done.stdout


def startup_rate():
    with tempfile.TemporaryDirectory() as folder:
        loop = [_bare(1024, 0)[0] for _ in range(3)]
        result = Cli(folder).matrix(HERE, "--trials", STARTUPS, only=["init/startup"])
        loop += [_bare(1024, 0)[0] for _ in range(2)]
        assert result.check("init/startup")["outcomes"]["ok"] == STARTUPS
        ours = result.records("end")[0]["seconds"] / STARTUPS
    theirs = statistics.median(loop)
    measured = f"{theirs / ours:.0f}x ({ours * 1000:.0f} ms, the supervisor's start included, against {theirs:.1f} s)"
    yield Figure("start-up trials against a torchrun loop", measured, "100x or more", theirs / ours >= 100)


def _bare_fork_s():
    command = [*loopback_only(), sys.executable, Path(__file__).with_name("bare_fork.py"), str(FORKS)]
    return float(subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout)


def _seconds_between_starts():
    """The mean time from one start's record to the next: within a stack's turn, and from one turn to the next."""
    with tempfile.TemporaryDirectory() as folder:
        result = Cli(folder, first=f"exec({_ONE_AT_A_TIME!r})").matrix(HERE, "--trials", FORKS, only=["init/startup"])
    ends = [line.split()[1:] for line in result.err.splitlines() if line.startswith("ended ")]
    gaps = {"True": [], "False": []}
    for (before, _), (now, within_a_turn) in itertools.pairwise(ends):
        gaps[within_a_turn].append(float(now) - float(before))
    return statistics.mean(gaps["True"]), statistics.median(gaps["False"])


def _seconds_per_overlapping_start():
    with tempfile.TemporaryDirectory() as folder:
        runs = [Cli(folder).matrix(HERE, "--trials", count, only=["init/startup"]) for count in (1, 1 + FORKS)]
        one, many = (result.records("end")[0]["seconds"] for result in runs)
    return (many - one) / FORKS


def against_a_bare_fork():
    turns = [(_bare_fork_s(), *_seconds_between_starts()) for _ in range(3)]
    ratio = statistics.median(ours / bare for bare, ours, _ in turns)
    bare, ours, first = (statistics.median(column) * 1000 for column in zip(*turns, strict=True))
    measured = f"{ratio:.2f}x ({ours:.0f} ms against {bare:.0f} ms; the first of a stack's turn takes {first:.0f} ms)"
    yield Figure("a start on CPU, one at a time, against a bare fork", measured, "at most 1.2x", ratio <= 1.2)
    ratio = _seconds_per_overlapping_start() / _bare_fork_s()
    yield Figure("the same as a run makes them, three at a time", f"{ratio:.2f}x", "at most 1.2x", ratio <= 1.2)


def overhead():
    with tempfile.TemporaryDirectory() as folder:
        options = ("--sizes", "8:64K", "--modes", "pipelined", "--rounds", 3)
        result = Cli(folder).matrix(doubled("no_op"), *options, only=["bench/all_reduce"])
        # The collective does nothing, so these trials are `wrong`, and their samples are in the records alone.
        ours = statistics.median(t for r in result.records() for s in r.get("samples", []) for t in s["times_us"])
    theirs = float(_bare(8, 400, DOUBLE="no_op")[1])
    measured = f"{ours - theirs:.2f} us per call ({ours:.2f} against {theirs:.2f} in a bare loop)"
    yield Figure("harness overhead in pipelined mode", measured, "under 1 us", ours - theirs < 1)


def _peak(folder):
    return max(int(path.read_text()) for path in Path(folder).glob("peak-*")) / LARGEST


def memory():
    with tempfile.TemporaryDirectory() as folder:
        _bare(LARGEST, 0, DOUBLE="peak_memory", DOUBLE_DIR=folder)
        bare = _peak(folder)
    for kernel in KERNELS:
        with tempfile.TemporaryDirectory() as folder:
            stack = doubled("peak_memory") + f",env.DOUBLE_DIR={folder}"
            result = Cli(folder).matrix(stack, "--sizes", f"1M,{LARGEST}", "--rounds", 1, only=[f"bench/{kernel}"])
            assert max(m["bytes"] for m in result.json["measurements"]) == LARGEST
            peak = _peak(folder)
        beside = f" (a bare loop: {bare:.2f}x)" if kernel == "all_reduce" else ""
        yield Figure(
            f"a rank's memory in {kernel}", f"{peak:.2f}x the largest message{beside}", "3x or less", peak <= 3
        )


def quick_profile():
    with tempfile.TemporaryDirectory() as folder:
        seconds = Cli(folder).matrix(HERE, "--profile", "quick").records("end")[0]["seconds"]
    cores = len(os.sched_getaffinity(0))
    yield Figure(
        f"the quick profile on {cores} CPU cores", f"{seconds:.0f} s", "about a minute, 90 s at most", seconds <= 90
    )


def against_nccl_tests():
    what, target = "all-reduce time against nccl-tests", "within 2% from 1 MiB in graph mode, from 32 MiB pipelined"
    if len(choice.choose("auto", None)) < 2 or not any(map(shutil.which, ("all_reduce_perf", "all_reduce_perf_mpi"))):
        yield Figure(what, "needs two GPUs and all_reduce_perf on PATH", target, None)
        return
    with tempfile.TemporaryDirectory() as folder:
        options = ("--sizes", "1M:8G", "--dtypes", "fp32", "--modes", "pipelined,graph", "--trials", 3)
        result = Cli(folder).matrix(HERE, *options, only=["bench/all_reduce", "bench/nccl_tests"], device="cuda")
    rows = result.json["measurements"]
    # Each pipelined call also pays for torch, which only a large message hides.
    for mode, least in (("graph", 1 << 20), ("pipelined", 32 << 20)):
        ratios = {}
        for ours in (m for m in rows if m["check"] == "bench/all_reduce" and m["mode"] == mode):
            # torch's all-reduce works in place.
            theirs = [m["in_place"]["time_us"] for m in rows if "in_place" in m and m["bytes"] == ours["bytes"]]
            if theirs and ours["bytes"] >= least:
                ratios[ours["bytes"] >> 20] = ours["time_us"] / statistics.median(theirs)
        measured = ", ".join(f"{ratio:.3f} at {size} MiB" for size, ratio in ratios.items())
        yield Figure(
            f"{what}, {mode}", measured, target, bool(ratios) and all(abs(r - 1) <= 0.02 for r in ratios.values())
        )
