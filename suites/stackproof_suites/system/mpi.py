"""The command that starts ranks under whichever MPI a stack has."""

import os
import subprocess
from typing import List, Optional

START_LIMIT_S = 30.0

# Shared memory alone. Otherwise UCX tries every RDMA device, and fails on one whose interface it cannot see.
_ONE_NODE = {"pml": "ob1", "btl": "self,vader", "osc": "^ucx", "coll": "^hcoll,ucc"}


def outside_the_job() -> List[str]:
    """Return the words that hide Slurm from an MPI program, which would otherwise call the srun that an image lacks."""
    names = [name for name in sorted(os.environ) if name.startswith(("SLURM_", "PMI_", "PMIX_"))]
    if not names:
        return []
    words = ["/usr/bin/env"]
    for name in names:
        words += ["-u", name]
    return words


def mpirun(program: str, ranks: int) -> List[str]:
    """Return the command that starts ranks on this node."""
    about = subprocess.run([program, "--version"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=30)
    open_mpi = b"Open MPI" in about.stdout or b"OpenRTE" in about.stdout
    options = []
    if open_mpi:
        options += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        for name, value in _ONE_NODE.items():
            options += ["--mca", name, value]
    return [*outside_the_job(), program, *options, "-n", str(ranks)]


def why_it_fails(program: str) -> Optional[str]:
    """Return what mpirun says if it cannot even start two idle processes, which is no fault of torch or NCCL."""
    try:
        command = [*mpirun(program, 2), "true"]
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=START_LIMIT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return type(error).__name__
    if not ended.returncode:
        return None
    words = " ".join(ended.stdout.decode(errors="replace").replace("--", "").split())
    return words[:200] or f"it ends with status {ended.returncode}"
