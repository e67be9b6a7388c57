"""DDP under torch.compile. Tracing and generating kernels are two checks, as many images can do only the first."""

import importlib.util
import os
import re
import shutil
import sysconfig
from typing import Optional

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank, Unsupported
from stackproof_suites.checks.train import ddp
from stackproof_suites.checks.train.reference import Reference, Trainee

COMPILE_S = 60.0  # the compiler gives no sign of progress
OLDEST_GPU_FOR_TRITON = (7, 0)
_OTHER_PYTHON = re.compile(r"not supported on Python|Python 3\.\d+\+? not yet supported")


def _require_compile() -> None:
    if not hasattr(torch, "compile"):
        raise Missing("no torch.compile: this torch is too old")
    try:
        torch.compile(lambda: None, backend="eager")
    except RuntimeError as error:
        if not _OTHER_PYTHON.search(str(error)):
            raise
        raise Missing(f"no torch.compile: {optional.first_line(error)}") from None


def _has_program(variable: str, *names: str) -> bool:
    """Tell whether the program that the variable names exists, or without the variable any of these."""
    chosen = os.environ.get(variable, "").split()[:1]
    return any(map(shutil.which, chosen or names))


def _lacking_tool(rank: Rank) -> Optional[str]:
    if rank.device.kind == "cpu" and not _has_program("CXX", "g++"):
        return "C++ compiler"
    if rank.device.kind == "cuda" and not _has_program("CC", "gcc", "clang"):
        return "C compiler"
    if not os.path.exists(os.path.join(sysconfig.get_config_var("INCLUDEPY"), "Python.h")):
        return "Python.h for the compiler"
    return None


def _require_tools(rank: Rank) -> None:
    """Look for the compiler's tools beforehand, so that whatever the compiler raises later is an error."""
    if rank.device.kind == "cuda" and rank.largest(not importlib.util.find_spec("triton")):
        raise Missing("no Triton, which inductor needs")
    lacking = _lacking_tool(rank)
    if rank.largest(bool(lacking)):  # no loss of the stack's: it is the host's, or our own build could not install it
        raise Unsupported(f"no {lacking or 'compiler on another node'}, which inductor needs")
    if rank.device.kind == "cuda" and rank.largest(torch.cuda.get_device_capability() < OLDEST_GPU_FOR_TRITON):
        raise Unsupported("Triton needs a GPU of compute capability 7.0 or later")
    if rank.largest(bool(os.statvfs(rank.plan.folder).f_flag & os.ST_NOEXEC)):
        raise Unsupported("the host mounts its temporary folder noexec, so no kernel loads from it; set TMPDIR")


def _train(rank: Rank, backend: str) -> None:
    with rank.collective("training steps", expect_s=COMPILE_S):
        # Just over one bucket of the least size, so that the graph is split, but into few parts to compile.
        reference = Reference(rank, blocks=1, heads=24)
        model = reference.new_model()
        wrapped = ddp.wrap(rank, model, bucket_mb=1)
        Trainee(reference, f"DDP compiled with {backend}", model, torch.compile(wrapped, backend=backend)).train()


def traced(rank: Rank) -> None:
    with rank.collective("compile", expect_s=COMPILE_S):
        _require_compile()
    _train(rank, "aot_eager")


def generated(rank: Rank) -> None:
    # What an earlier job has cached would prove nothing, and the launch's folder is removed with it.
    cache = os.path.join(rank.plan.folder, "inductor")
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    with rank.collective("compile", expect_s=COMPILE_S):
        _require_compile()
    _require_tools(rank)
    _train(rank, "inductor")
