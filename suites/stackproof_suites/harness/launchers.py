"""The ways to start the ranks of a trial as fresh interpreters."""

import subprocess
import sys
from typing import Callable, Dict, List

from stackproof_suites.api.registry import Json
from stackproof_suites.system.procs import ENTRY

Commands = List[List[str]]


def _cold(plan: Json) -> Commands:
    return [[*ENTRY, "rank", plan["path"], f"--slot={slot}"] for slot in range(len(plan["slots"]))]


_SPAWN = """
import subprocess, sys
ranks = [subprocess.Popen(sys.argv[2:] + ["--local_rank=%d" % rank]) for rank in range(int(sys.argv[1]))]
sys.exit(any([rank.wait() for rank in ranks]))
"""


def _subprocess(plan: Json) -> Commands:
    return [[sys.executable, "-c", _SPAWN, str(len(plan["slots"])), *ENTRY, "rank", plan["path"]]]


def _torchrun(plan: Json) -> Commands:
    # Underscores are the spelling that every release accepts.
    team = plan["team"]
    values = {"nproc_per_node": len(plan["slots"]) // len(team["names"]), "nnodes": len(team["names"])}
    values.update(node_rank=team["node"], master_addr=team["address"], master_port=plan["ports"][0])
    options = [f"--{name}={value}" for name, value in values.items()]
    return [[sys.executable, "-m", plan["features"]["torchrun"], *options, ENTRY[1], "rank", plan["path"]]]


def mpirun(program: str, ranks: int) -> List[str]:
    about = subprocess.run([program, "--version"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=30)
    open_mpi = b"Open MPI" in about.stdout or b"OpenRTE" in about.stdout
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"] if open_mpi else []
    return [program, *options, "-n", str(ranks)]


def _mpirun(plan: Json) -> Commands:
    return [[*mpirun(plan["features"]["mpirun"], len(plan["slots"])), *ENTRY, "rank", plan["path"]]]


COMMANDS: Dict[str, Callable[[Json], Commands]] = {
    "cold": _cold,
    "subprocess": _subprocess,
    "torchrun": _torchrun,
    "mpirun": _mpirun,
}
# Where launchers put a process's rank.
RANK_VARIABLES = {"torchrun": ("RANK",), "mpirun": ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")}
