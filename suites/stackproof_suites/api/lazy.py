"""torch, imported on first use, so that the host can list the checks without having it."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["dist", "load", "torch"]


def load(name: str) -> None:
    """Import a part of torch without the collector, which would spend a tenth of the time finding nothing."""
    gc.disable()
    try:
        importlib.import_module(name)
    finally:
        gc.enable()


if TYPE_CHECKING:
    import torch
    import torch.distributed as dist
else:

    class _Module:
        def __init__(self, name: str) -> None:
            self._name = name

        def __getattr__(self, attribute: str) -> Any:
            return getattr(importlib.import_module(self._name), attribute)

    torch = _Module("torch")
    dist = _Module("torch.distributed")
