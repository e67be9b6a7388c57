"""Each stack's CUDA against the driver, and its architectures against the GPUs. Nothing is built or imported."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from stackproof.accelerators.nvidia import Gpu
from stackproof.doctor.line import no_gpu
from stackproof.runtimes.docker import queries
from stackproof.runtimes.docker.queries import Engine
from stackproof.stacks import catalog, compat
from stackproof.stacks.spec import Stack
from stackproof.store import DoctorResult
from stackproof.system import own_image

_READ_VERSION = (
    "import importlib.util as u, os; print(open(os.path.dirname(u.find_spec('torch').origin) + '/version.py').read())"
)
_CONSUMER_CARD = re.compile("GeForce|TITAN")


class _Described(NamedTuple):
    cuda: str | None = None
    torch: str | None = None  # of torch's own builds; others choose their architectures themselves
    architectures: str = ""
    by_tag: bool = False  # the image is not here, so only its CUDA is known


def _of_interpreter(python: str) -> _Described:
    try:
        text = subprocess.run([python, "-c", _READ_VERSION], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return _Described()
    cuda = re.search(r"^cuda\b.*= *'(\d+\.\d+)", text, re.MULTILINE)
    torch = re.search(r"^__version__ *= *'([\d.]+)\+cu", text, re.MULTILINE)
    return _Described(cuda[1] if cuda else None, torch[1] if torch else None)


def _described(stack: Stack, engine: Engine) -> _Described:
    """What can be told of a stack without starting it."""
    if stack.kind == "built":
        build = catalog.resolve(stack)
        return _Described(build.cuda, build.torch)
    if stack.kind == "own":
        return _Described(own_image.read().cuda, architectures=os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if stack.kind == "python":
        return _of_interpreter(stack.ref)
    # The labels of NGC images say CUDA 9.0 whatever they hold.
    env = {} if stack.dockerfile else queries.image_environment(engine, stack.ref)
    cuda = re.match(r"\d+\.\d+", env.get("CUDA_VERSION", ""))
    if not cuda:
        return _Described(catalog.ngc_cuda(stack.ref), by_tag=True)
    return _Described(cuda[0], architectures=env.get("TORCH_CUDA_ARCH_LIST", ""))


def _driver(stack: Stack, cuda: str, gpus: Sequence[Gpu]) -> DoctorResult:
    too_old = compat.driver_too_old(cuda, gpus[0].driver)
    if not too_old:
        return DoctorResult("driver", "ok", f"Driver {gpus[0].driver} runs CUDA {cuda}.", stack=stack.name)
    fix = "Update the driver, or choose a build for an older CUDA."
    # An image may bring a newer driver's library, which NVIDIA does not let consumer cards use.
    if stack.kind in ("image", "own") and not any(_CONSUMER_CARD.search(gpu.name) for gpu in gpus):
        fix = f"An NGC image may still run on a data-centre GPU. {fix}"
        return DoctorResult("driver", "warning", too_old, fix, stack.name)
    return DoctorResult("driver", "failure", too_old, fix, stack.name)


def against_gpus(stack: Stack, gpus: Sequence[Gpu], engine: Engine) -> list[DoctorResult]:
    name = stack.name
    if not gpus:
        return [no_gpu("driver", name), no_gpu("architecture", name)]
    if stack.kind == "built" and catalog.resolve(stack).lacks_cuda:
        problem = str(compat.why_not(catalog.resolve(stack), gpus))
        return [DoctorResult("architecture", "failure", problem, "Or name a build to try, with cuda=.", name)]
    cuda, torch, listed, by_tag = _described(stack, engine)
    if not cuda:
        why = "It is not pulled, or does not name its CUDA." if stack.kind == "image" else "Its CUDA is not known."
        fix = "`matrix` finds out by running it."
        return [DoctorResult(check, "could not check", why, fix, name) for check in ("driver", "architecture")]
    driver = _driver(stack, cuda, gpus)
    if not all(gpu.capability for gpu in gpus):
        why = "This driver does not tell the compute capability."
        return [
            driver,
            DoctorResult("architecture", "could not check", why, "`matrix` runs a kernel on each GPU.", name),
        ]
    lacking = compat.not_listed(listed, gpus) if re.search(r"\d\.\d", listed) else compat.unsupported(cuda, gpus, torch)
    if lacking:
        return [driver, DoctorResult("architecture", "failure", lacking, "Choose a build that covers this card.", name)]
    if by_tag:
        why = "It is not pulled, so the GPUs that it is built for are not known."
        return [driver, DoctorResult("architecture", "could not check", why, "`matrix` finds out by running it.", name)]
    source = f"It is built for {listed}." if listed else f"torch for CUDA {cuda} covers these GPUs."
    return [driver, DoctorResult("architecture", "ok", source, stack=name)]
