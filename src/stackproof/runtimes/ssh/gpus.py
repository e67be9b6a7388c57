"""Which GPUs a run takes on each host."""

from collections.abc import Sequence

from stackproof.accelerators import choice, nvidia
from stackproof.accelerators.nvidia import Gpu
from stackproof.config import Ssh
from stackproof.errors import UsageError
from stackproof.runtimes.ssh.survey import HostFacts


def _gpus_to_use(facts: HostFacts, settings: Ssh, named: str | None) -> list[Gpu]:
    name = facts.host.name
    if not facts.gpus:
        raise nvidia.NoUsableGpu(f"{name} has no usable GPU: {facts.no_gpus}.", "Repair that, or pass --device cpu.")
    if named:
        return choice.pick(facts.gpus, named, f"On {name}, --gpus")
    if (settings.gpus_per_node or 0) > len(facts.gpus):
        raise UsageError(f"--gpus-per-node is {settings.gpus_per_node}, and {name} has {len(facts.gpus)}. Lower it.")
    return facts.gpus[: settings.gpus_per_node or settings.slots]


def choose(hosts: Sequence[HostFacts], settings: Ssh, device: str, named: str | None) -> list[list[Gpu]]:
    """Return equally many GPUs for each host. No GPUs mean a CPU run, which is never a fallback from a broken GPU."""
    expected = device == "cuda" or named or settings.gpus_per_node
    if device == "cpu" or not (expected or any(facts.gpus or facts.has_gpu_driver for facts in hosts)):
        return [[] for _ in hosts]
    chosen = [_gpus_to_use(facts, settings, named) for facts in hosts]
    for facts, gpus in zip(hosts, chosen, strict=True):
        try:
            choice.refuse_unfit(gpus)
        except nvidia.NoUsableGpu as error:
            raise nvidia.NoUsableGpu(f"On {facts.host.name}: {error.problem}", error.fix) from None
    counts = {len(gpus): facts.host.name for facts, gpus in zip(hosts, chosen, strict=True)}
    if len(counts) > 1:
        listed = ", ".join(f"{name} has {count}" for count, name in counts.items())
        raise UsageError(f"The hosts differ in their number of GPUs: {listed}. Pass --gpus-per-node {min(counts)}.")
    return chosen


def busy(name: str, gpus: Sequence[Gpu]) -> list[str]:
    """Describe each GPU that others are using. Only its memory is looked at, and not its processes."""
    return [f"GPU {gpu.index} of {name} ({gpu.used_mib} MiB)" for gpu in gpus if gpu.looks_busy]
