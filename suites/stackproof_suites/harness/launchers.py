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


def _torchrun(plan: RankPlan, path: str) -> List[str]:
    team = plan.team
    # Underscores are the spelling that every release accepts.
    options = [
        f"--nproc_per_node={len(plan.slots) // len(team.names)}",
        f"--nnodes={len(team.names)}",
        f"--node_rank={team.node}",
        f"--master_addr={team.address}",
        f"--master_port={plan.ports[0]}",
    ]
    return [sys.executable, "-m", str(plan.features.torchrun), *options, ENTRY[1], "rank", path]


def _mpirun(plan: RankPlan, path: str) -> List[str]:
    return [*mpi.mpirun(str(plan.features.mpirun), len(plan.slots)), *ENTRY, "rank", path]


COMMANDS: Dict[str, Callable[[RankPlan, str], List[str]]] = {
    "subprocess": _subprocess,
    "torchrun": _torchrun,
    "mpirun": _mpirun,
}
# Where launchers put a process's rank.
RANK_VARIABLES = {"torchrun": ("RANK",), "mpirun": ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")}
