"""Which torch, CUDA and NCCL builds exist, from images/catalog.toml."""

import functools
import platform
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.version import Version
from pydantic import BaseModel

from stackproof.errors import UsageError
from stackproof.stacks.spec import NGC, Stack
from stackproof.system import paths

PYPI = "pypi"
STATIC = "static"


class NoSuchBuild(UsageError):
    """Each version may exist, but not this combination of them."""


class Build(BaseModel):
    cuda: str | None = None
    index: str = PYPI
    nccl: str | None = None


class Release(BaseModel):
    versions: list[str]
    python: tuple[str, str]
    builds: list[Build]
    complete: bool = True
    arm: list[str] = []


class Catalog(BaseModel):
    torch: list[Release]
    nccl: dict[str, list[str]]
    ngc: dict[str, str]
    torch_index: str
    first_arm_cuda_on_pypi: str
    first_arm_nccl: str
    no_arm_nccl: list[str]


@dataclass(frozen=True)
class Resolved:
    """What to install for a built stack."""

    torch: str
    cuda: str | None
    index: str
    python: str  # a version request, as uv takes it
    swap: str | None  # the NCCL to install over the bundled one
    static: bool
    known: bool  # the catalog vouches for this torch release
    swap_known: bool
    nccl: str | None  # the one that will be loaded, where it can be swapped and is known
    lacks_cuda: bool = False  # no CUDA build of it is known for this machine, so it runs only on the CPU


@functools.cache
def catalog() -> Catalog:
    return Catalog.model_validate(tomllib.loads((paths.IMAGES / "catalog.toml").read_text(encoding="utf-8")))


def nearest(wanted: str, versions: Iterable[str]) -> str:
    ordered = sorted(set(versions), key=Version)
    below = [each for each in ordered if Version(each) < Version(wanted)]
    return ", ".join(below[-2:] + ordered[len(below) :][:2])


def torch_versions() -> list[str]:
    return [each for release in catalog().torch for each in release.versions]


def nccl_versions() -> list[str]:
    return [each for versions in catalog().nccl.values() for each in versions]


def ngc_cuda(image: str) -> str | None:
    """The CUDA of an NGC image, by its tag. A release that is newer than the catalog has at least the last one."""
    tag = NGC.fullmatch(image)
    reached = [cuda for cuda, first in catalog().ngc.items() if tag and first <= f"{tag[1]}.{tag[2]}"]
    return max(reached, key=Version, default=None)


def on_arm() -> bool:
    return platform.machine() == "aarch64"


def nccl_for(cuda: str | None) -> list[str]:
    """The NCCL releases that are published for this CUDA, on this kind of machine."""
    known = catalog()
    published = known.nccl.get((cuda or "").partition(".")[0], [])
    if not on_arm():
        return published
    first = Version(known.first_arm_nccl)
    return [each for each in published if Version(each) >= first and each not in known.no_arm_nccl]


def complete(version: str, versions: Iterable[str]) -> str:
    """2.7 means the last known 2.7.x."""
    patches = [each for each in versions if each.startswith(version + ".")] if version.count(".") == 1 else []
    return max(patches, key=Version, default=version)


def _build(torch: str, release: Release | None, cuda: str | None) -> Build:
    builds = release.builds if release else []
    if cuda is None:
        return builds[0] if builds else Build()
    if cuda == "cpu":
        return Build(index="cpu")
    if found := next((build for build in builds if build.cuda == cuda), None):
        return found
    if not release or not release.complete:
        return Build(cuda=cuda, index="cu" + cuda.replace(".", ""))
    own = ", ".join(sorted((build.cuda or "" for build in builds), key=Version))
    others = [each.versions[-1] for each in catalog().torch if any(build.cuda == cuda for build in each.builds)]
    elsewhere = f" The nearest releases for CUDA {cuda} are torch {nearest(torch, others)}." if others else ""
    raise NoSuchBuild(f"torch {torch} has no CUDA {cuda} build; it has {own}.{elsewhere}")


def _arm_build(release: Release | None, cuda: str | None) -> Build:
    """For the releases whose Arm wheel on PyPI has no CUDA. One that is asked for is tried."""
    cuda = cuda or next(iter(release.arm if release else []), None)
    return Build(cuda=cuda, index="cu" + cuda.replace(".", "")) if cuda else Build()


def _swap(build: Build, nccl: str | None) -> tuple[str | None, bool]:
    """The NCCL to swap in, and whether the catalog vouches for it."""
    if nccl is None:
        return None, True
    if build.index == "cpu":
        raise NoSuchBuild("A CPU build of torch has no NCCL to swap. Leave out nccl=.")
    major = (build.cuda or "").partition(".")[0]
    published = nccl_for(build.cuda)
    nccl = complete(nccl, published or nccl_versions())
    if nccl == build.nccl:
        return None, True
    if build.nccl == STATIC or nccl in published:
        return nccl, True
    if published and Version(Version(nccl).base_version) <= max(map(Version, nccl_versions())) and "post" not in nccl:
        raise NoSuchBuild(f"NCCL {nccl} is not published for CUDA {major}. The nearest are {nearest(nccl, published)}.")
    return nccl, False


def resolve(stack: Stack) -> Resolved:
    torch = complete(stack.torch, torch_versions())
    release = next((each for each in catalog().torch if torch in each.versions), None)
    build = _build(torch, release, stack.cuda)
    early_on_arm = on_arm() and stack.cuda != "cpu" and Version(torch) < Version(catalog().first_arm_cuda_on_pypi)
    if early_on_arm:
        build = _arm_build(release, stack.cuda)
    python = ">=3.8"
    if release:
        oldest, newest = map(Version, release.python)
        python = f">={oldest},<3.{newest.minor + 1}"
        if stack.python and not oldest.release <= Version(stack.python).release[:2] <= newest.release:
            raise NoSuchBuild(f"torch {torch} has no wheel for Python {stack.python}; it has {oldest} to {newest}.")
    swap, swap_known = _swap(build, stack.nccl)
    static = build.nccl == STATIC
    nccl = swap or (None if static else build.nccl)
    python = stack.python or python
    lacks_cuda = early_on_arm and not build.cuda
    return Resolved(torch, build.cuda, build.index, python, swap, static, bool(release), swap_known, nccl, lacks_cuda)
