"""Jobs that are started wrongly."""

import os
import signal
from typing import List

from stackproof_suites.api.rank import Rank
from stackproof_suites.api.registry import Slot, check, gpus, two_jobs
from stackproof_suites.checks.init.programs import start_and_leave
from stackproof_suites.protocol import Phase
from stackproof_suites.system import network

REINIT_ROUNDS = 10


@check(
    "hazard/reinit-same-port",
    "A sweep or a retry loop that calls init again on the same port",
    should_work=True,
    reuses_port=True,
    starts=REINIT_ROUNDS,
)
def reinit_same_port(rank: Rank) -> None:
    unverified = []
    for _ in range(REINIT_ROUNDS):
        rank.join()
        rank.phase(Phase.FIRST_COLLECTIVE)
        unverified.append(rank.all_reduce_unverified())
        rank.leave()
    # Last, because even a millisecond of work before the destroy makes this race three times as likely.
    for verify in unverified:
        verify()


def _used_twice(ranks: int) -> List[Slot]:
    size = max(ranks, 3)  # in a world of 2 both would be rank 0, which is a fight over the port
    return [Slot(min(rank, size - 2), size) for rank in range(size)]


check(
    "hazard/missing-rank", "A script that is started without its launcher", layout=lambda n: [Slot(0, n)], priority=1
)(start_and_leave)
check(
    "hazard/rank-out-of-range",
    "GPU numbers taken for ranks: 4 to 7 in a world of 4",
    layout=lambda n: [Slot(n + rank, n) for rank in range(n)],
)(start_and_leave)
check("hazard/duplicate-rank", "Two processes that are given one rank number", layout=_used_twice)(start_and_leave)


@check(
    "hazard/port-in-use",
    "A second job on the port of one that is running",
    layout=two_jobs,
    reuses_port=True,
    meets_dead_peer=True,
    priority=1,
    one_node=True,
)
def port_in_use(rank: Rank) -> None:
    if rank.job == 0:
        rank.start()
        rank.signal(f"formed-{rank.rank}")
        rank.park()
    rank.wait_for(*(f"formed-{other}" for other in range(rank.size)))
    start_and_leave(rank)


def _crossed(ranks: int) -> List[Slot]:
    """Lay out the winners of the race for the store: one job's rank 0, and the other job's other ranks."""
    return [Slot(rank, ranks, job=min(rank, 1)) for rank in range(ranks)]


@check(
    "hazard/two-jobs-one-port",
    "Two jobs that start together on the default port and mix",
    layout=_crossed,
    one_node=True,
)
def two_jobs_one_port(rank: Rank) -> None:
    if rank.job == 1:
        rank.wait_until(lambda: not network.is_free(rank.ports[0]))
    start_and_leave(rank)


@check(
    "hazard/stale-file-store",
    "A restart that finds the store file of a killed run",
    layout=two_jobs,
    starts=2,
    one_node=True,
)
def stale_file_store(rank: Rank) -> None:
    if rank.job == 0:
        rank.start(rank.file())
        rank.signal(f"formed-{rank.rank}")
        rank.wait_for(*(f"formed-{other}" for other in range(rank.size)))
        rank.excuse()
        os.kill(os.getpid(), signal.SIGKILL)
    rank.wait_for(*(f"ended-{index}" for index in range(rank.size)))
    rank.start(rank.file())
    rank.leave()


@check("hazard/bad-interface", "An interface name copied from another cluster", priority=1)
def bad_interface(rank: Rank) -> None:
    os.environ[rank.device.interface_variable] = "nosuchnic0"
    start_and_leave(rank)


check(
    "hazard/duplicate-gpu",
    "A script that never selects its GPU, so that every rank takes the first",
    layout=lambda n: [Slot(rank, 2, gpu=0) for rank in range(2)],
    needs=gpus(1),
    priority=1,
    one_node=True,
)(start_and_leave)
