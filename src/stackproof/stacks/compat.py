"""Whether this driver and these GPUs can run a CUDA build at all."""

from collections.abc import Sequence

from packaging.version import Version

from stackproof.hardware import Gpu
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


def _oldest_gpu(cuda: Version) -> tuple[int, int]:
    if cuda.major >= 13:
        return (7, 5)
    return (7, 0) if cuda >= Version("12.8") else (0, 0)  # torch's 12.8 builds leave out Maxwell and Pascal


def why_not(build: Resolved, gpus: Sequence[Gpu]) -> str | None:
    if not gpus or build.cuda is None:
        return None
    cuda = Version(build.cuda)
    minimum = MINIMUM_DRIVER.get(build.cuda) or MINIMUM_DRIVER.get(str(cuda.major))
    if minimum and Version(gpus[0].driver) < Version(minimum):
        return f"CUDA {cuda} needs driver {minimum} or later, and this host has {gpus[0].driver}."
    for gpu in gpus:
        if gpu.capability is None:
            continue
        card = f"{gpu.name} (compute capability {gpu.capability[0]}.{gpu.capability[1]})"
        if gpu.capability < _oldest_gpu(cuda):
            return f"torch for CUDA {cuda} no longer supports {card}."
        first = next((first for generation, first in FIRST_CUDA if gpu.capability >= generation), "0")
        if cuda < Version(first):
            return f"{card} needs CUDA {first} or later."
    return None
