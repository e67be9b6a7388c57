"""Correct programs whose ranks stackproof starts itself."""

import os
import random
import subprocess
import time
from typing import List, Optional

from stackproof_suites.api import patterns
from stackproof_suites.api.lazy import dist
from stackproof_suites.api.models import Trainer
from stackproof_suites.api.rank import Group, Rank, Unsupported
from stackproof_suites.api.registry import Slot, check, each, feature, gpus, two_jobs
from stackproof_suites.protocol import Features, Phase, Timing
from stackproof_suites.system import procs

LATE_S = 1.0
REINIT_ROUNDS = 5
SUBGROUPS = 50

needs_device_id = each(gpus(1), feature("device_id", "init_process_group has no device_id in this torch"))


@check(
    "init/startup",
    "A job that now and then stops in init_process_group or its first collective",
    timing=Timing.START,
    essential=True,
    vital=True,
    plain_start=True,
)
def startup(rank: Rank) -> None:
    rank.start(master_first=True)
    rank.leave()


check(
    "init/pairs",
    "A start that hangs once in a hundred jobs, or on one GPU or link alone",
    vital=True,
    on_pairs=True,
    thorough=True,
)(startup)


def start_and_leave(rank: Rank) -> None:
    """Run the smallest whole job, with its ranks in whatever order they come."""
    rank.start()
    rank.leave()


check(
    "init/cold-start",
    "A start that fails only while fresh interpreters load their libraries",
    launcher="cold",
    timing=Timing.START,
)(start_and_leave)


def export_rendezvous(rank: Rank) -> None:
    os.environ.update(MASTER_ADDR=rank.plan.team.address, MASTER_PORT=str(rank.ports[0]))
    os.environ.update(RANK=str(rank.rank), WORLD_SIZE=str(rank.size))


@check("init/rendezvous-env", "A job that finds its peers through MASTER_ADDR and MASTER_PORT", timing=Timing.START)
def rendezvous_env(rank: Rank) -> None:
    export_rendezvous(rank)
    rank.start("env://", master_first=True)
    rank.leave()


@check("init/rendezvous-tcp", "A job that names its store's host in a tcp:// address", timing=Timing.START)
def rendezvous_tcp(rank: Rank) -> None:
    if not rank.plan.team.hostname:
        raise Unsupported("the nodes cannot look up each other's names")
    rank.start(f"tcp://{rank.plan.team.hostname}:{rank.ports[0]}", master_first=True)
    rank.leave()


@check("init/rendezvous-file", "A job that meets in a shared file", timing=Timing.START, one_node=True)
def rendezvous_file(rank: Rank) -> None:
    rank.start(rank.file())
    rank.leave()


@check(
    "init/eager", "A hang that appears once device_id is passed", needs=needs_device_id, timing=Timing.START, starts=2
)
def eager(rank: Rank) -> None:
    rank.start(master_first=True)
    with rank.collective("barrier"):
        dist.barrier()
    rank.all_reduce(rank.new_group(range(rank.size)))  # split from the world's communicator
    rank.leave()


@check(
    "init/lazy",
    "A hang in the first collective of a job that passes no device_id",
    needs=needs_device_id,
    timing=Timing.START,
)
def lazy(rank: Rank) -> None:
    rank.start(eager=False, master_first=True)
    rank.leave()


def _start_late(rank: Rank, late: int) -> None:
    rank.device.synchronize()
    if rank.rank == late:
        rank.wait_for(*(f"joining-{other}" for other in range(rank.size) if other != late))
        time.sleep(min(LATE_S, rank.timeout.total_seconds() / 5))
    rank.signal(f"joining-{rank.rank}")
    start_and_leave(rank)


@check("init/late-rank", "One rank that is slow to arrive, as after loading data", pause_s=LATE_S, enough_ranks=2)
def late_rank(rank: Rank) -> None:
    _start_late(rank, rank.size - 1)


@check("init/late-master", "Ranks that connect before rank 0 has opened the store", pause_s=2 * LATE_S, enough_ranks=2)
def late_master(rank: Rank) -> None:
    _start_late(rank, 0)


@check(
    "init/reinit",
    "A process that trains again, as in a sweep or a restart",
    timing=Timing.START,
    starts=REINIT_ROUNDS,
    enough_ranks=4,
)
def reinit(rank: Rank) -> None:
    for port in range(REINIT_ROUNDS):
        rank.start(rank.tcp(port), master_first=True)
        rank.leave()


@check(
    "init/subgroups",
    "The many overlapping groups of tensor and pipeline parallelism",
    timing=Timing.START,
    starts=10,
    enough_ranks=4,
)
def subgroups(rank: Rank) -> None:
    rank.start(master_first=True)
    # A communicator can take half a GiB of GPU memory, and running out of it is not the stack's fault.
    most_alive = max(int(rank.smallest(rank.device.free_bytes()) / 2**31), 2)
    choose = random.Random(0)
    alive: List[Group] = []
    for _ in range(SUBGROUPS):
        size = choose.randint(2, rank.size)
        members = sorted(choose.sample(range(rank.size), size))
        group = rank.new_group(members)
        alive.append(group)
        if rank.rank in members:
            rank.all_reduce(group)
        if len(alive) > most_alive:
            rank.drop_group(alive.pop(0))
    rank.all_reduce()
    # One by one, as a destroy can take a second, and dozens in one silent step would look like a hang.
    rank.device.release()
    rank.phase(Phase.TEARDOWN)
    for group in alive:
        rank.drop_group(group)
    rank.leave()


@check("init/teardown", "A job that has its results but never exits", launcher="cold", timing=Timing.START, starts=2)
def teardown(rank: Rank) -> None:
    rank.start(master_first=True)
    group = rank.new_group(range(rank.size))
    rank.all_reduce(group)
    tensors = [patterns.fill(rank.empty(1 << 16), [1]) for _ in range(8)]
    with rank.collective("all_reduce", calls=len(tensors)):
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            if work:
                work.wait()
    rank.expect_pattern(tensors[-1], [rank.size], "the last asynchronous all_reduce")
    rank.leave()


def _upper_half(ranks: int) -> List[Slot]:
    size = max(ranks // 2, 2)
    return [Slot(rank, size) for rank in range(size)]


@check(
    "init/gpu-subset",
    "A job that is given GPUs 4 to 7 and takes them for 0 to 3",
    layout=_upper_half,
    launcher="cold",
    needs=gpus(4),
    enough_ranks=4,
    one_node=True,
)
def gpu_subset(rank: Rank) -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = visible.split(",") if visible else [str(index) for index in range(rank.plan.features.gpus)]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(ids[-rank.size :])
    start_and_leave(rank)


def _needs_gpus_for_two_jobs(features: Features) -> Optional[str]:
    return gpus(4)(features) if features.gpus else None


@check(
    "init/two-jobs",
    "Two users' jobs on one machine that disturb each other",
    layout=two_jobs,
    needs=_needs_gpus_for_two_jobs,
    enough_ranks=4,
    one_node=True,
)
def side_by_side(rank: Rank) -> None:
    rank.start(rank.tcp(rank.job))
    rank.signal(f"formed-{rank.job}")
    rank.wait_for("formed-0", "formed-1")
    for _ in range(5):
        rank.all_reduce()
    rank.leave()


@check("init/under-load", "A start-up race that shows only while data loaders hold the CPUs", starts=3)
def under_load(rank: Rank) -> None:
    rank.device.synchronize()
    if rank.slot.local == 0:
        # The harness ends these with the rest of the trial.
        for _ in range(procs.usable_cpus()):
            subprocess.Popen(["/bin/sh", "-c", "while :; do :; done"])
        rank.signal("loaded")
    rank.wait_for("loaded")
    start_and_leave(rank)


@check(
    "init/ddp",
    "Training that stops at the DDP wrapper, or whose replicas drift apart",
    starts=2,
    trains=True,
    enough_ranks=4,
)
def ddp(rank: Rank) -> None:
    rank.start()
    _train(rank)
    # The model goes first. If it holds the last reference to a Gloo group, torch 2.13 can deadlock on the GIL.
    rank.device.release()
    rank.leave()


def _train(rank: Rank) -> None:
    trainer = Trainer(rank, width=64, layers=3, batch=8)
    rank.expect_same_numbers(trainer.weights(), "weights after DDP's broadcast")
    for precision in ("fp32", "mixed precision"):
        if precision != "fp32" and rank.device.autocast() is None:
            rank.note("mixed precision left out: this torch has no autocast for this device")
            continue
        before = trainer.weights()
        for _ in range(3):
            with rank.collective("training step"):
                trainer.step(None if precision == "fp32" else rank.device.autocast())
        rank.expect_same_numbers(trainer.weights(), f"weights after steps in {precision}")
        if not (trainer.weights() != before).any():
            rank.wrong(f"steps in {precision} did not change the weights")
