"""What to install for a built stack, layer by layer. Images and virtual environments follow the same recipe."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from packaging.version import Version

from stackproof.builder import newest, requirements
from stackproof.builder.layer import Layer
from stackproof.errors import BrokenStack
from stackproof.stacks.catalog import PYPI, Resolved
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared

TORCH_BYTES = 6e9
TORCH_SECONDS = 120.0
# For a swapped NCCL, and as a guess for a team's own packages.
ADDED_BYTES = 0.5e9
ADDED_SECONDS = 15.0
IMAGES_OWN = ""  # as a layer's Python: the one in the image that has torch
_ANOTHER_TORCH = "Start from the torch that they need, or choose releases that accept this one."
_NCCL_PACKAGE = re.compile(r"nvidia[-_]nccl[-_]cu\d+")


def _cannot_swap(build: Resolved) -> BrokenStack:
    return BrokenStack(f"NCCL is linked statically into this torch {build.torch}, so {build.swap} cannot be swapped in")


def _undeclared(torch: Version) -> list[str]:
    """Return the packages that this torch needs and does not declare.

    torch.compile imports setuptools. Up to 2.10 torch relies on pip to have brought it, and uv brings nothing.
    """
    if not Version("2.0") <= torch < Version("2.11"):
        return []
    if torch.release[:2] == (2, 2):  # torch 2.2 also imports NumPy, and was built for NumPy 1
        return ["setuptools", "numpy<2"]
    return ["setuptools<70" if torch < Version("2.2") else "setuptools"]  # 2.1 imports what 70 removed


def torch_layer(build: Resolved, lock: Prepared | None) -> Layer:
    if lock:
        return Layer(lock.python or build.python, ("--no-deps", *lock.torch_packages), build.index)
    if build.swap and build.static:
        raise _cannot_swap(build)
    return Layer(build.python, (f"torch=={build.torch}", *_undeclared(Version(build.torch))), build.index)


def nccl_layer(build: Resolved, below: Layer, installed: Sequence[str]) -> Layer:
    """Return the layer that replaces torch's NCCL package in place, since torch finds its NCCL by RPATH."""
    for package in installed:
        if match := _NCCL_PACKAGE.match(package):
            return Layer(below.python, ("--no-deps", f"{match[0]}=={build.swap}"))
    raise _cannot_swap(build)


def _additions(stack: Stack, python: str, index: str, lock: Prepared | None) -> list[Layer]:
    if not stack.has_additions:
        return []
    wanted = requirements.read(stack)
    if lock:  # the swapped NCCL comes in a later layer
        wanted.public[requirements.CONSTRAINTS] += [pin for pin in lock.packages if not _NCCL_PACKAGE.match(pin)]
    else:
        wanted.newest = newest.releases(wanted)
    return [Layer(python, index=index, requirements=wanted)]


def above_torch(
    stack: Stack, build: Resolved, torch: Layer, installed: Sequence[str], lock: Prepared | None
) -> list[Layer]:
    """Return the team's packages and then the NCCL swap, since installing packages would restore torch's own NCCL."""
    swap = [nccl_layer(build, torch, installed)] if build.swap else []
    return [*_additions(stack, torch.python, torch.index, lock), *swap]


def above_image(stack: Stack, lock: Prepared | None) -> list[Layer]:
    swap = [Layer(IMAGES_OWN, nccl=stack.nccl)] if stack.nccl else []
    return [*_additions(stack, IMAGES_OWN, PYPI, lock), *swap]


@contextlib.contextmanager
def explaining_torch_conflicts(layer: Layer) -> Iterator[None]:
    """Explain an install that fails because the added packages are pinned to the stack's torch."""
    try:
        yield
    except BrokenStack as error:
        if layer.requirements and "No solution" in str(error) and re.search(r"\btorch(\{.*\})?[=<>~!]", str(error)):
            raise BrokenStack(
                f"its added packages would replace its torch. {_ANOTHER_TORCH} In full, {error}"
            ) from None
        raise


def refuse_replaced(before: Sequence[str], after: Sequence[str], swaps_nccl: bool) -> None:
    """Raise BrokenStack if added packages brought another torch or NCCL, which would be reported as the original."""

    def refuse_change(pattern: str | re.Pattern[str], fix: str) -> None:
        old = [package for package in before if re.match(pattern, package)]
        new = [package for package in after if re.match(pattern, package)]
        if old != new:
            brought = " and ".join(package for package in new if package not in old) or "nothing"
            raise BrokenStack(f"its added packages replaced {' and '.join(old) or 'its own'} with {brought}. {fix}")

    refuse_change("torch==", _ANOTHER_TORCH)
    if not swaps_nccl and any(map(_NCCL_PACKAGE.match, before)):
        refuse_change(_NCCL_PACKAGE, "Say which NCCL you mean with nccl=.")
