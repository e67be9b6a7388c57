"""The commands that start the ranks of a launch as fresh interpreters. `path` is the file of their plan."""

import sys
from typing import Callable, Dict, List

from stackproof_suites.protocol import RankPlan
from stackproof_suites.system import mpi
from stackproof_suites.system.procs import ENTRY

_SPAWN = """
import subprocess, sys
ranks = [subprocess.Popen(sys.argv[2:] + ["--local_rank=%d" % rank]) for rank in range(int(sys.argv[1]))]
sys.exit(any([rank.wait() for rank in ranks]))
"""


def one_rank(path: str, index: int) -> List[str]:
    return [*ENTRY, "rank", path, f"--slot={index}"]


def _subprocess(plan: RankPlan, path: str) -> List[str]:
    return [sys.executable, "-c", _SPAWN, str(len(plan.slots)), *ENTRY, "rank", path]


def _under_torchrun(plan: RankPlan, path: str, options: List[str]) -> List[str]:
    nodes = len(plan.team.names)
    # Underscores are the spelling that every release accepts.
    layout = [f"--nproc_per_node={len(plan.slots) // nodes}", f"--nnodes={nodes}"]
    return [sys.executable, "-m", str(plan.features.torchrun), *layout, *options, ENTRY[1], "rank", path]


def _torchrun(plan: RankPlan, path: str) -> List[str]:
    team = plan.team
    options = [f"--node_rank={team.node}", f"--master_addr={team.address}", f"--master_port={plan.ports[0]}"]
    return _under_torchrun(plan, path, options)


def _restarting(plan: RankPlan, path: str) -> List[str]:
    rendezvous = ["--rdzv_backend=c10d", f"--rdzv_endpoint=127.0.0.1:{plan.ports[0]}", "--local_addr=127.0.0.1"]
    return _under_torchrun(plan, path, [*rendezvous, "--max_restarts=1", "--monitor_interval=0.1"])


def _restarting_with_a_new_store(plan: RankPlan, path: str) -> List[str]:
    return ["/usr/bin/env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", *_restarting(plan, path)]


def _mpirun(plan: RankPlan, path: str) -> List[str]:
    return [*mpi.mpirun(str(plan.features.mpirun), len(plan.slots)), *ENTRY, "rank", path]


COMMANDS: Dict[str, Callable[[RankPlan, str], List[str]]] = {
    "subprocess": _subprocess,
    "torchrun": _torchrun,
    "torchrun-restarting": _restarting,
    "torchrun-restarting-new-store": _restarting_with_a_new_store,
    "mpirun": _mpirun,
}
RESTARTING = ("torchrun-restarting", "torchrun-restarting-new-store")
TORCHRUNS = ("torchrun", *RESTARTING)
# Where launchers put a process's rank.
RANK_VARIABLES = {"mpirun": ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"], **{name: ["RANK"] for name in TORCHRUNS}}
