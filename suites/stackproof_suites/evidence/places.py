"""Which rank a process is, by the variables that its launcher gave it."""

import os
from typing import NamedTuple, Optional

from stackproof_suites.system import procs

# Those of torchrun, Horovod, Open MPI, MPICH and Slurm.
VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class Place(NamedTuple):
    """Who a process is in its job."""

    rank: int
    world: Optional[int]


def in_environment(pid: int) -> Optional[Place]:
    env = procs.environment(pid)
    for rank_variable, size_variable in VARIABLES:
        rank = env.get(rank_variable, "")
        size = env.get(size_variable, "")
        # Inside an allocation everything inherits Slurm's variables, ranks or not.
        inherited = rank_variable == "SLURM_PROCID" and rank == os.environ.get(rank_variable)
        if rank.isdigit() and not inherited:
            return Place(int(rank), int(size) if size.isdigit() else None)
    return None
