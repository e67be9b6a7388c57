"""Correct programs under the launchers that real jobs use."""

import importlib
from typing import Optional

from stackproof_suites.api import patterns
from stackproof_suites.api.rank import Rank
from stackproof_suites.api.registry import check, each, feature
from stackproof_suites.checks.init.programs import rendezvous_env, startup
from stackproof_suites.protocol import Features, Phase, Timing

HOROVOD_COUNT = 1021  # elements; a prime, so that no chunk size divides it


def needs_mpirun(features: Features) -> Optional[str]:
    if not features.mpirun:
        return "this stack has no mpirun"
    if features.mpirun_problem:
        return f"its mpirun starts no process here: {features.mpirun_problem}"
    return None


check(
    "init/launch-subprocess",
    "A home-made launcher that starts a process per GPU",
    launcher="subprocess",
    timing=Timing.START,
    one_node=True,
)(startup)


@check(
    "init/launch-torchrun",
    "A job that hangs under torchrun, or torch.distributed.launch on old stacks",
    launcher="torchrun",
    needs=feature("torchrun", "this torch has no launcher"),
    timing=Timing.START,
)
def torchrun(rank: Rank) -> None:
    rank.start("env://", master_first=True)
    rank.leave()


check(
    "init/launch-mpirun",
    "A torch job under mpirun",
    launcher="mpirun",
    needs=needs_mpirun,
    timing=Timing.START,
    one_node=True,
)(rendezvous_env)


@check(
    "init/horovod",
    "A Horovod job that stops in hvd.init() or its first collective",
    launcher="mpirun",
    needs=each(feature("horovod", "this stack has no Horovod"), needs_mpirun),
    one_node=True,
)
def horovod(rank: Rank) -> None:
    hvd = importlib.import_module("horovod.torch")
    rank.device.synchronize()
    rank.phase(Phase.RENDEZVOUS)
    hvd.init()
    rank.joined()
    if (hvd.rank(), hvd.size()) != (rank.rank, rank.size):
        raise RuntimeError(f"Horovod made this rank {hvd.rank()} of {hvd.size()}: was it built for another MPI?")
    rank.phase(Phase.FIRST_COLLECTIVE)
    data = rank.data()
    tensor = patterns.fill(rank.empty(HOROVOD_COUNT), data.row(rank.rank))
    with rank.collective("broadcast"):
        received = hvd.broadcast(tensor, root_rank=0)
    rank.expect_pattern(received, data.row(0), "Horovod broadcast")
    rank.phase(Phase.WORK)
    with rank.collective("all_reduce"):
        total = hvd.allreduce(tensor, op=hvd.Sum) if hasattr(hvd, "Sum") else hvd.allreduce(tensor, average=False)
    first_chunks = [(other, 0) for other in range(rank.size)]  # each a rank and the number of its chunk
    rank.expect_pattern(total, data.combined(first_chunks), "Horovod all_reduce")
    rank.phase(Phase.TEARDOWN)
    hvd.shutdown()
