"""What Docker or Podman is asked to give a stack's container, and what is given up when the engine refuses.

The Docker runtime passes these settings to the SDK, and the ssh runtime to the engine's command line.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from stackproof.config import Container
from stackproof.stacks.spec import Stack
from stackproof.system import units

LIMITS = {"memlock": -1, "stack": 64 << 20}  # as NGC recommends
CAPABILITIES = ("SYS_NICE", "SYS_PTRACE")  # for NCCL's NUMA calls, and for py-spy
# Given any limit, Podman forgets those that the host has set for processes and open files, and asks for more.
_OTHER_LIMITS = ("rlimit type 6", "rlimit type 7", "rlimit_nproc", "rlimit_nofile")
# How an engine words its refusal of each optional setting.
_REFUSALS = {
    "memlock": ("rlimit type 8", "rlimit_memlock", *_OTHER_LIMITS),
    "stack": ("rlimit type 3", "rlimit_stack", *_OTHER_LIMITS),
    "SYS_NICE": ("sys_nice", "unable to apply caps"),
    "SYS_PTRACE": ("sys_ptrace", "unable to apply caps"),
    "init": ("docker-init", "catatonit"),
}
_GPU_REQUEST = "gpus"  # once the engine has refused this, GPUs are given by CDI
_WANTS_CDI = ("could not select device driver", "invoking the nvidia container runtime hook directly")


@dataclass(frozen=True)
class ContainerSettings:
    ipc: str
    shm_bytes: int
    limits: dict[str, int]
    capabilities: list[str]
    init: bool
    devices: list[str]
    gpus_by_cdi: bool


def _uses_cdi(config: Container, is_podman: bool, refused: Collection[str]) -> bool:
    if config.gpus != "auto":
        return config.gpus == "cdi"
    # Podman takes a plain GPU request and ignores it.
    return is_podman or _GPU_REQUEST in refused


def choose(
    config: Container, stack: Stack, is_podman: bool, refused: Collection[str], rdma_devices: Sequence[str]
) -> ContainerSettings:
    """Return the settings for a stack's container, without those that the engine has refused."""
    return ContainerSettings(
        ipc="private" if stack.shm_size else config.ipc,
        shm_bytes=units.parse_bytes(stack.shm_size or config.shm_size),
        limits={name: value for name, value in LIMITS.items() if name not in refused},
        capabilities=[name for name in CAPABILITIES if name not in refused],
        init="init" not in refused,
        devices=list(dict.fromkeys([*config.devices, *rdma_devices])),
        gpus_by_cdi=_uses_cdi(config, is_podman, refused),
    )


def next_refused(message: str, config: Container, is_podman: bool, refused: Collection[str]) -> str | None:
    """Return the setting that an engine's error message refuses, or None if nothing more can be given up."""
    message = message.lower()
    can_switch_to_cdi = config.gpus == "auto" and not _uses_cdi(config, is_podman, refused)
    if can_switch_to_cdi and any(phrase in message for phrase in _WANTS_CDI):
        return _GPU_REQUEST
    for name, phrases in _REFUSALS.items():
        if name not in refused and any(phrase in message for phrase in phrases):
            return name
    return None


def dropped(refused: Collection[str]) -> list[str]:
    """Return the refused settings for which the container got no substitute."""
    return [name for name in refused if name in _REFUSALS]
