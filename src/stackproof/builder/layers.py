"""What to install for a built stack, layer by layer. Images and virtual environments follow the same recipe."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.errors import BrokenStack
from stackproof.stacks.catalog import PYPI, Resolved
from stackproof.store import Prepared

TORCH_BYTES = 6e9
TORCH_SECONDS = 120.0
NCCL_BYTES = 0.5e9
NCCL_SECONDS = 15.0
_NCCL_PACKAGE = re.compile(r"nvidia[-_]nccl[-_]cu\d+")


@dataclass(frozen=True)
class Layer:
    python: str
    arguments: tuple[str, ...]  # for `uv pip install`; never a URL, which could hold a login
    index: str = PYPI

    def digest(self, *context: str) -> str:
        """Names the layer by its content and by what it lies on."""
        return hashlib.sha256(json.dumps([self.python, self.arguments, self.index, context]).encode()).hexdigest()[:16]


def _static(build: Resolved) -> BrokenStack:
    return BrokenStack(f"NCCL is linked statically into this torch {build.torch}, so {build.swap} cannot be swapped in")


def torch_layer(build: Resolved, lock: Prepared | None) -> Layer:
    if lock:
        return Layer(lock.python or build.python, ("--no-deps", *lock.torch_packages), build.index)
    if build.swap and build.static:
        raise _static(build)
    return Layer(build.python, (f"torch=={build.torch}",), build.index)


def nccl_layer(build: Resolved, below: Layer, installed: Sequence[str]) -> Layer:
    """torch pins its NCCL and finds it by RPATH, so the swap replaces that package in place."""
    found = next(filter(None, map(_NCCL_PACKAGE.match, installed)), None)
    if not found:
        raise _static(build)
    return Layer(below.python, ("--no-deps", f"{found[0]}=={build.swap}"))
