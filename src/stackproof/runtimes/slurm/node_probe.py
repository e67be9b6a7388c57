"""What the nodes of an allocation have, which the login node does not show."""

import tempfile

from stackproof.accelerators import nvidia
from stackproof.accelerators.nvidia import Gpu
from stackproof.errors import HarnessFault, UsageError
from stackproof.runtimes.docker import containers
from stackproof.runtimes.slurm.allocation import query
from stackproof.runtimes.slurm.runtime import SlurmRuntime

START_LIMIT_S = 600  # a prolog may check the node's health first
_LOOK = """
[ -d "$1" ] || echo unshared "$SLURMD_NODENAME"
[ -d "$2" ] || echo no-infiniband "$SLURMD_NODENAME"
[ -d /proc/driver/nvidia ] && echo nvidia "$SLURMD_NODENAME"
exit 0
"""


def gpus(runtime: SlurmRuntime, device: str) -> list[Gpu]:
    """The first node's GPUs. Each stack's probe then compares the other nodes with it."""
    held = runtime.allocation
    runtime.exchanges.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=runtime.exchanges) as folder:
        look = ["/bin/sh", "-c", _LOOK, "sh", folder, containers.INFINIBAND]
        said = dict(
            line.split()
            for line in query(*held.srun("stackproof-survey"), *look, limit_s=START_LIMIT_S).splitlines()
            if len(line.split()) == 2
        )
    if "unshared" in said:
        raise UsageError(f"{said['unshared']} cannot see {runtime.exchanges}. Set STACKPROOF_CACHE to a shared folder.")
    runtime.infiniband = "no-infiniband" not in said
    if device == "cpu":
        return []

    def smi(*arguments: str) -> str:
        try:
            return query(*held.srun("stackproof-survey", held.nodes[:1]), "nvidia-smi", *arguments)
        except HarnessFault as fault:
            raise nvidia.SmiError(str(fault)) from None

    try:
        found, problem = nvidia.list_gpus(smi), "nvidia-smi lists none"
    except nvidia.SmiError as error:
        found, problem = [], str(error)
    if not found and (device == "cuda" or "nvidia" in said or held.settings.gpus_per_node):
        fix = "Ask for them with --gpus-per-node, or pass --device cpu."
        raise nvidia.NoUsableGpu(f"The job has no usable GPU on {held.nodes[0].name}: {problem}.", fix)
    return found
