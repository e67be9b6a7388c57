"""The command that starts ranks under whichever MPI a stack has."""

import subprocess
from typing import List


def mpirun(program: str, ranks: int) -> List[str]:
    about = subprocess.run([program, "--version"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=30)
    open_mpi = b"Open MPI" in about.stdout or b"OpenRTE" in about.stdout
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"] if open_mpi else []
    return [program, *options, "-n", str(ranks)]
