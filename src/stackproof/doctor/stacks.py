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
_CHECKS = ("driver", "architecture")
_RUN_IT = "`matrix` finds out by running it."


class _Build(NamedTuple):
    """What is known of a stack's torch build without starting the stack."""

    cuda: str | None = None
    torch: str | None = None  # set only for torch's own releases, whose architectures are in the catalog
    architectures: str = ""  # the value of TORCH_CUDA_ARCH_LIST
    is_from_tag: bool = False  # the image's name is all that is known, and that gives only its CUDA


def _build_in_interpreter(python: str) -> _Build:
    try:
        text = subprocess.run([python, "-c", _READ_VERSION], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return _Build()
    cuda = re.search(r"^cuda\b.*= *'(\d+\.\d+)", text, re.MULTILINE)
    torch = re.search(r"^__version__ *= *'([\d.]+)\+cu", text, re.MULTILINE)
    return _Build(cuda[1] if cuda else None, torch[1] if torch else None)


def _build_in_image(stack: Stack, engine: Engine) -> _Build:
    # The image's variables are read, because the labels of NGC images say CUDA 9.0 whatever they hold.
    env = {} if stack.dockerfile else queries.image_environment(engine, stack.ref)
    cuda = re.match(r"\d+\.\d+", env.get("CUDA_VERSION", ""))
    if not cuda:
        return _Build(catalog.ngc_cuda(stack.ref), is_from_tag=True)
    return _Build(cuda[0], architectures=env.get("TORCH_CUDA_ARCH_LIST", ""))


def _find_build(stack: Stack, engine: Engine) -> _Build:
    if stack.kind == "built":
        release = catalog.resolve(stack)
        return _Build(release.cuda, release.torch)
    if stack.kind == "own":
        return _Build(own_image.read().cuda, architectures=os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if stack.kind == "python":
        return _build_in_interpreter(stack.ref)
    return _build_in_image(stack, engine)


def _check_driver(stack: Stack, cuda: str, gpus: Sequence[Gpu]) -> DoctorResult:
    too_old = compat.driver_too_old(cuda, gpus[0].driver)
    if not too_old:
        return DoctorResult("driver", "ok", f"Driver {gpus[0].driver} runs CUDA {cuda}.", stack=stack.name)
    fix = "Update the driver, or choose a build for an older CUDA."
    # An image may bring a newer driver's library, which NVIDIA does not let consumer cards use.
    if stack.kind in ("image", "own") and not any(_CONSUMER_CARD.search(gpu.name) for gpu in gpus):
        fix = f"An NGC image may still run on a data-centre GPU. {fix}"
        return DoctorResult("driver", "warning", too_old, fix, stack.name)
    return DoctorResult("driver", "failure", too_old, fix, stack.name)


def _check_architecture(stack: Stack, cuda: str, build: _Build, gpus: Sequence[Gpu]) -> DoctorResult:
    if not all(gpu.capability for gpu in gpus):
        why = "This driver does not tell the compute capability."
        return DoctorResult("architecture", "could not check", why, "`matrix` runs a kernel on each GPU.", stack.name)

    if re.search(r"\d\.\d", build.architectures):  # the list may instead have names, such as Ampere
        problem = compat.not_listed(build.architectures, gpus)
    else:
        problem = compat.unsupported(cuda, gpus, build.torch)
    if problem:
        return DoctorResult("architecture", "failure", problem, "Choose a build that covers this card.", stack.name)

    if build.is_from_tag:
        why = "It is not pulled, so the GPUs that it is built for are not known."
        return DoctorResult("architecture", "could not check", why, _RUN_IT, stack.name)
    if build.architectures:
        return DoctorResult("architecture", "ok", f"It is built for {build.architectures}.", stack=stack.name)
    return DoctorResult("architecture", "ok", f"torch for CUDA {cuda} covers these GPUs.", stack=stack.name)


def against_gpus(stack: Stack, gpus: Sequence[Gpu], engine: Engine) -> list[DoctorResult]:
    """Check that the driver runs the stack's CUDA, and that the stack is built for these GPUs."""
    if not gpus:
        return [no_gpu(check, stack.name) for check in _CHECKS]
    if stack.kind == "built" and catalog.resolve(stack).lacks_cuda:
        problem = str(compat.why_not(catalog.resolve(stack), gpus))
        return [DoctorResult("architecture", "failure", problem, "Or name a build to try, with cuda=.", stack.name)]
    build = _find_build(stack, engine)
    if not build.cuda:
        why = "It is not pulled, or does not name its CUDA." if stack.kind == "image" else "Its CUDA is not known."
        return [DoctorResult(check, "could not check", why, _RUN_IT, stack.name) for check in _CHECKS]
    return [_check_driver(stack, build.cuda, gpus), _check_architecture(stack, build.cuda, build, gpus)]
