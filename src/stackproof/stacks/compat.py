"""Whether this driver and these GPUs can run a CUDA build at all."""

import re
from collections.abc import Sequence

from packaging.version import Version

from stackproof.accelerators.nvidia import Gpu
from stackproof.stacks.catalog import Resolved

# From CUDA 11, every minor release runs on the first driver of its major.
MINIMUM_DRIVER = {
    "10.0": "410.48",
    "10.1": "418.39",
    "10.2": "440.33",
    "11": "450.80.02",
    "12": "525.60.13",
    "13": "580",
}
# The first CUDA that can compile for each generation.
FIRST_CUDA = (((10, 0), "12.8"), ((9, 0), "11.8"), ((8, 0), "11.0"))


def _oldest_gpu(cuda: Version, torch: str | None) -> tuple[int, int]:
    if cuda < Version("12.8"):
        return (0, 0)
    # torch's builds for CUDA 12.8 and 12.9 leave out Maxwell and Pascal, and only 2.8 to 2.10 have Volta.
    has_volta = cuda.major < 13 and (torch is None or Version("2.8") <= Version(torch) < Version("2.11"))
    return (7, 0) if has_volta else (7, 5)


def _first_cuda(capability: tuple[int, int]) -> str:
    for generation, cuda in FIRST_CUDA:
        if capability >= generation:
            return cuda
    return "0"


def _card(gpu: Gpu) -> str:
    return f"{gpu.name} (compute capability {'.'.join(map(str, gpu.capability or ()))})"


def driver_too_old(cuda: str, driver: str) -> str | None:
    minimum = MINIMUM_DRIVER.get(cuda) or MINIMUM_DRIVER.get(str(Version(cuda).major))
    if minimum and Version(driver) < Version(minimum):
        return f"CUDA {cuda} needs driver {minimum} or later, and this host has {driver}."
    return None


def unsupported(cuda: str, gpus: Sequence[Gpu], torch: str | None = None) -> str | None:
    for gpu in gpus:
        if gpu.capability is None:
            continue
        if gpu.capability < _oldest_gpu(Version(cuda), torch):
            return f"This torch for CUDA {cuda} no longer supports {_card(gpu)}."
        first = _first_cuda(gpu.capability)
        if Version(cuda) < Version(first):
            return f"{_card(gpu)} needs CUDA {first} or later."
    return None


def not_listed(architectures: str, gpus: Sequence[Gpu]) -> str | None:
    """Say which GPU a build for these architectures cannot run on, if any."""
    # PTX is left out, since compiling it looks like a hang.
    built = [(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d)", architectures)]
    for gpu in gpus:
        if not gpu.capability:
            continue
        gpu_major, gpu_minor = gpu.capability
        # Code also runs on later minors of its own generation.
        if not any(major == gpu_major and minor <= gpu_minor for major, minor in built):
            return f"It is built for {architectures}, and not for {_card(gpu)}."
    return None


def why_not(build: Resolved, gpus: Sequence[Gpu]) -> str | None:
    if gpus and build.lacks_cuda:
        return f"On Arm, torch {build.torch} from PyPI has no CUDA, and no other build is known. Take 2.7 or later."
    if not gpus or build.cuda is None:
        return None
    return driver_too_old(build.cuda, gpus[0].driver) or unsupported(build.cuda, gpus, build.torch)
