"""A job that torchrun starts again after one of its ranks has failed."""

import os
import time

from stackproof_suites.api.lazy import dist
from stackproof_suites.api.rank import Rank
from stackproof_suites.api.registry import check, feature

RESTART_S = 10.0  # for torchrun to end the other ranks, and to start new interpreters
LATE_S = 1.0
NEEDS_RESTARTS = feature("torchrun_restarts", "needs the torchrun of torch 2.0 or later")


def _meet(rank: Rank, name: str) -> None:
    rank.signal(f"{name}-{rank.rank}")
    rank.wait_for(*(f"{name}-{other}" for other in range(rank.size)))


def _count_this_attempt(rank: Rank) -> int:
    """Return how many attempts have used the store of the default process group."""
    return int(dist.distributed_c10d._get_default_store().add(f"attempts of rank {rank.rank}", 1))


def _first_attempt(rank: Rank) -> None:
    """Start, and end as a job does whose last rank fails. This never returns."""
    rank.device.synchronize()
    _meet(rank, "started")
    rank.start("env://")
    _count_this_attempt(rank)
    rank.expect_to_take(RESTART_S)
    rank.excuse()
    _meet(rank, "summed")
    if rank.rank == rank.size - 1:
        os._exit(1)
    rank.park()


def restarted(rank: Rank) -> None:
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        _first_attempt(rank)
    rank.device.synchronize()
    _meet(rank, "restarted")
    # Meanwhile the other ranks can find the address that rank 0 had in the first attempt, if the store has kept it.
    if rank.rank == 0:
        time.sleep(LATE_S)
    rank.start("env://")
    attempts = _count_this_attempt(rank)
    rank.all_reduce()  # with other data than the first attempt had
    if attempts > 1:  # Gloo gets past such keys now and then, by the order of its ports
        raise RuntimeError("the store still holds the keys of the first attempt, and the ranks met only by chance")
    rank.leave()


check(
    "init/restart",
    "A job that torchrun restarts, and that then cannot connect",
    launcher="torchrun-restarting-new-store",
    needs=NEEDS_RESTARTS,
    one_node=True,
    thorough=True,
    enough_ranks=2,
    starts=2,
    pause_s=LATE_S,
)(restarted)
