"""Runs the stack's own nccl-tests binaries. The host reads their output."""

import subprocess
from typing import Callable, Dict, List, Optional

from stackproof_suites import launchers
from stackproof_suites.rank import Rank, Unsupported
from stackproof_suites.registry import Slot

PROGRAMS = {
    "all_reduce": "all_reduce_perf",
    "all_gather": "all_gather_perf",
    "reduce_scatter": "reduce_scatter_perf",
    "broadcast": "broadcast_perf",
    "all_to_all": "alltoall_perf",
    "sendrecv": "sendrecv_perf",
}


def find_binaries(find: Callable[[str], Optional[str]]) -> Dict[str, str]:
    found = {name: find(program + "_mpi") or find(program) for name, program in PROGRAMS.items()}
    return {name: path for name, path in found.items() if path}


def layout(ranks: int) -> List[Slot]:
    return [Slot(0, ranks)]


def _command(rank: Rank, binary: str, sizes: List[int]) -> List[str]:
    sweep = ["-b", str(min(sizes)), "-e", str(max(sizes)), "-f", "2", "-g", "1", "-w", "5", "-n", "20", "-c", "1"]
    mpirun = rank.plan["features"]["mpirun"]
    if mpirun and binary.endswith("_mpi"):
        return [*launchers.mpirun(mpirun, rank.size), binary, *sweep]
    return [binary, "-t", str(rank.size), *sweep]  # a thread per GPU is the nearest to a process per GPU


def run(rank: Rank) -> None:
    binaries = rank.plan["features"]["nccl_tests"]
    wanted = {name: sizes for name, sizes in rank.params["nccl_tests"].items() if name in binaries}
    if not wanted:
        raise Unsupported("this stack has no nccl-tests binary for the chosen collectives")
    for name, sizes in sorted(wanted.items()):
        # It prints nothing while it starts and warms up, which takes as long as a cold start.
        rank.phase("import")
        command = _command(rank, binaries[name], sizes)
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        assert process.stdout
        for raw in process.stdout:
            line = raw.decode(errors="replace").rstrip()
            rank.events.emit("output", collective=name, line=line)
            if line.split()[:1] and line.split()[0].isdigit():
                rank.phase("work")
            if "Out of bounds values" in line and "FAILED" in line:
                rank.wrong(f"{PROGRAMS[name]}: {line.lstrip('# ')}")
        if process.wait():
            raise RuntimeError(f"{PROGRAMS[name]} ended with status {process.returncode}")
