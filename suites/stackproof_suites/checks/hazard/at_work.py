"""Jobs that start well and then go wrong."""

import os
import signal

from stackproof_suites.api import patterns
from stackproof_suites.api.lazy import dist
from stackproof_suites.api.rank import Rank
from stackproof_suites.api.registry import check
from stackproof_suites.protocol import Phase


@check("hazard/chief-only-collective", "A metric that is reduced inside `if rank == 0`", priority=2)
def chief_only_collective(rank: Rank) -> None:
    rank.start()
    if rank.rank != 0:
        rank.park()
    rank.all_reduce()
    rank.leave()


@check("hazard/size-mismatch", "A last batch that is shorter on one rank", priority=1, undefined=True)
def size_mismatch(rank: Rank) -> None:
    rank.start()
    rank.all_reduce(count=1024 if rank.rank == 0 else 2048)
    rank.leave()


@check("hazard/dtype-mismatch", "A counter that is an integer on one rank and a float on the others")
def dtype_mismatch(rank: Rank) -> None:
    rank.start()
    rank.all_reduce(dtype="int32" if rank.rank == 0 else "float32")
    rank.leave()


@check("hazard/group-order", "Ranks that create their groups in different orders", starts=2, enough_ranks=3)
def group_order(rank: Rank) -> None:
    rank.start()
    members = {"pair": [0, 1], "all": list(range(rank.size))}
    order = ("pair", "all") if rank.rank == 0 else ("all", "pair")
    groups = {name: rank.new_group(members[name]) for name in order}
    for name in ("pair", "all"):
        if rank.rank in members[name]:
            rank.all_reduce(groups[name])
    rank.leave()


@check("hazard/non-contiguous", "A column or a strided slice that is passed to a collective")
def non_contiguous(rank: Rank) -> None:
    rank.start()
    data = rank.data()
    matrix = patterns.fill(rank.empty(2 * patterns.PERIOD), [-1]).view(-1, 2)
    column = matrix[:, 0]
    column.copy_(patterns.fill(rank.empty(patterns.PERIOD), data.row(rank.rank)))
    with rank.collective("all_reduce"):
        dist.all_reduce(column)
    total = data.combined([(other, 0) for other in range(rank.size)])
    rank.expect_pattern(column.contiguous(), total, "the reduced column")
    rank.expect_pattern(matrix[:, 1].contiguous(), [-1], "the column beside it")
    rank.leave()


def _lose_last_rank(rank: Rank, number: int) -> None:
    rank.start()
    rank.signal(f"formed-{rank.rank}")
    if rank.rank == rank.size - 1:
        rank.wait_for(*(f"formed-{other}" for other in range(rank.size)))
        rank.excuse()
        os.kill(os.getpid(), number)
        rank.park()
    rank.all_reduce()
    rank.leave()


# On three GPUs, because up to 2.28.3 NCCL does not use NVLS on two.
@check("hazard/rank-killed", "A rank that the out-of-memory killer takes", priority=2, enough_ranks=3)
def rank_killed(rank: Rank) -> None:
    _lose_last_rank(rank, signal.SIGKILL)


@check("hazard/rank-stopped", "A rank that freezes with its connections open", priority=2)
def rank_stopped(rank: Rank) -> None:
    _lose_last_rank(rank, signal.SIGSTOP)


@check(
    "hazard/exit-without-destroy",
    "A script that ends without destroy_process_group",
    launcher="cold",
    should_work=True,
    priority=1,
)
def exit_without_destroy(rank: Rank) -> None:
    rank.start()
    rank.phase(Phase.TEARDOWN)
