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
    """A combination of versions that was never published."""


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
    nccl: str | None  # the NCCL that will be loaded, where it can be swapped and is known
    lacks_cuda: bool = False  # no CUDA build of it is known for this machine, so it runs only on the CPU


@functools.cache
def catalog() -> Catalog:
    return Catalog.model_validate(tomllib.loads((paths.IMAGES / "catalog.toml").read_text(encoding="utf-8")))


def nearest(wanted: str, versions: Iterable[str]) -> str:
    """List the two versions below the wanted version and the two above it."""
    ordered = sorted(set(versions), key=Version)
    below = [version for version in ordered if Version(version) < Version(wanted)]
    above = ordered[len(below) :]
    return ", ".join(below[-2:] + above[:2])


def torch_versions() -> list[str]:
    return [version for release in catalog().torch for version in release.versions]


def nccl_versions() -> list[str]:
    return [version for versions in catalog().nccl.values() for version in versions]


def ngc_cuda(image: str) -> str | None:
    """Return the CUDA of an NGC image, by its tag. A release newer than the catalog gets the last known CUDA."""
    tag = NGC.fullmatch(image)
    if not tag:
        return None
    release = f"{tag[1]}.{tag[2]}"
    reached = [cuda for cuda, first_release in catalog().ngc.items() if first_release <= release]
    return max(reached, key=Version, default=None)


def on_arm() -> bool:
    return platform.machine() == "aarch64"


def nccl_for(cuda: str | None) -> list[str]:
    """Return the NCCL releases that are published for this CUDA, on this kind of machine."""
    known = catalog()
    published = known.nccl.get((cuda or "").partition(".")[0], [])
    if not on_arm():
        return published
    first = Version(known.first_arm_nccl)
    return [version for version in published if Version(version) >= first and version not in known.no_arm_nccl]


def complete(version: str, versions: Iterable[str]) -> str:
    """Complete a short version: 2.7 means the last known 2.7.x."""
    if version.count(".") != 1:
        return version
    patches = [known for known in versions if known.startswith(version + ".")]
    return max(patches, key=Version, default=version)


def _from_torch_index(cuda: str) -> Build:
    return Build(cuda=cuda, index="cu" + cuda.replace(".", ""))


def _no_cuda_build(torch: str, release: Release, cuda: str) -> NoSuchBuild:
    available = ", ".join(sorted((build.cuda or "" for build in release.builds), key=Version))
    message = f"torch {torch} has no CUDA {cuda} build; it has {available}."
    with_this_cuda = []
    for other in catalog().torch:
        if any(build.cuda == cuda for build in other.builds):
            with_this_cuda.append(other.versions[-1])
    if with_this_cuda:
        message += f" The nearest releases for CUDA {cuda} are torch {nearest(torch, with_this_cuda)}."
    return NoSuchBuild(message)


def _build(torch: str, release: Release | None, cuda: str | None) -> Build:
    builds = release.builds if release else []
    if cuda is None:
        return builds[0] if builds else Build()
    if cuda == "cpu":
        return Build(index="cpu")
    for build in builds:
        if build.cuda == cuda:
            return build
    if release and release.complete:
        raise _no_cuda_build(torch, release, cuda)
    return _from_torch_index(cuda)


def _arm_build(release: Release | None, cuda: str | None) -> Build:
    """Choose the build of a release whose Arm wheel on PyPI has no CUDA. Any CUDA that is asked for is tried."""
    if cuda:
        return _from_torch_index(cuda)
    if release and release.arm:
        return _from_torch_index(release.arm[0])
    return Build()


def _swap(build: Build, nccl: str | None) -> tuple[str | None, bool]:
    """Return the NCCL to swap in, and whether the catalog vouches for it."""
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
    is_newer_than_catalog = Version(Version(nccl).base_version) > max(map(Version, nccl_versions()))
    if published and not is_newer_than_catalog and "post" not in nccl:
        raise NoSuchBuild(f"NCCL {nccl} is not published for CUDA {major}. The nearest are {nearest(nccl, published)}.")
    return nccl, False


def _python_request(torch: str, release: Release | None, wanted: str | None) -> str:
    """Return the Python versions that uv may choose from."""
    if not release:
        return wanted or ">=3.8"
    oldest, newest = map(Version, release.python)
    if not wanted:
        return f">={oldest},<3.{newest.minor + 1}"
    if not oldest.release <= Version(wanted).release[:2] <= newest.release:
        raise NoSuchBuild(f"torch {torch} has no wheel for Python {wanted}; it has {oldest} to {newest}.")
    return wanted


def resolve(stack: Stack) -> Resolved:
    torch = complete(stack.torch, torch_versions())
    release = next((known for known in catalog().torch if torch in known.versions), None)
    build = _build(torch, release, stack.cuda)
    early_on_arm = on_arm() and stack.cuda != "cpu" and Version(torch) < Version(catalog().first_arm_cuda_on_pypi)
    if early_on_arm:
        build = _arm_build(release, stack.cuda)
    python = _python_request(torch, release, stack.python)
    swap, swap_known = _swap(build, stack.nccl)
    static = build.nccl == STATIC
    bundled_nccl = None if static else build.nccl
    return Resolved(
        torch=torch,
        cuda=build.cuda,
        index=build.index,
        python=python,
        swap=swap,
        static=static,
        known=bool(release),
        swap_known=swap_known,
        nccl=swap or bundled_nccl,
        lacks_cuda=early_on_arm and not build.cuda,
    )
