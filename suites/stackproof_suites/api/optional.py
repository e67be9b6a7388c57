"""The parts of torch that a stack may lack. A check that needs one is skipped there, as `missing`."""

import contextlib
import importlib
import re
from typing import Any, Iterator

from stackproof_suites.api.rank import Missing, Rank

# How torch says that a feature was written for GPUs alone.
_NOT_ON_CPU = re.compile(
    r"not (?:currently |yet )?support|unsupported|non-CPU accelerator|'torch\.cpu' has no attribute"
    r"|not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|dummy base class|CUDA error"
    r"|only supported with GPUs|requires CUDA"
    # torch.cpu's stand-ins for CUDA's classes came a few methods at a time.
    r"|'(?:Stream|Event)' object has no attribute|Stream\(\) takes no",
    re.IGNORECASE,
)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]


def find(name: str, *modules: str) -> Any:
    """Return the attribute with this name from the first of these torch.distributed modules that has it, or None."""
    for module in modules:
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module("torch.distributed." + module), name)
    return None


def require(feature: str, name: str, *modules: str) -> Any:
    """Return what `find` does, or raise Missing to say that the stack lacks `feature`."""
    attribute = find(name, *modules)
    if attribute is None:
        raise Missing(f"no {feature}: {name} cannot be imported from torch.distributed.{modules[0]}")
    return attribute


def fully_shard() -> Any:
    return require("FSDP2", "fully_shard", "fsdp", "_composable.fsdp")


def init_device_mesh() -> Any:
    return require("DeviceMesh", "init_device_mesh", "device_mesh")


@contextlib.contextmanager
def perhaps_not_on_cpu(rank: Rank, feature: str) -> Iterator[None]:
    """Raise Missing where a feature works only on GPUs.

    Most features came to Gloo some releases after NCCL. On GPUs no error is excused.
    """
    try:
        yield
    except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError) as error:
        if rank.device.kind == "cpu" and _NOT_ON_CPU.search(str(error)):
            raise Missing(f"no {feature} on gloo here: {first_line(error)}") from None
        raise
