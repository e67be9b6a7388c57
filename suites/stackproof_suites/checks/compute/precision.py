"""The floating-point types: which ones a device has, and how far a right result in each may be from the exact one."""

import contextlib
import math
import os
from typing import Iterator

from stackproof_suites.api.device import Cuda
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.patterns import Mismatch
from stackproof_suites.api.rank import Missing, Rank

# The largest relative error of one rounding. Tensor cores cut TF32's last bits off, which doubles it there.
ROUNDOFF = {"float32": 2.0**-24, "tf32": 2.0**-10, "float16": 2.0**-11, "bfloat16": 2.0**-8}
ROUNDINGS = 4  # of the result and of partial sums, in the type itself
SUM_MARGIN = 16  # over the usual error of a sum in float32, which grows with the root of its length
AMPERE = (8, 0)  # the first GPUs with TF32 and bfloat16


def tolerance(dtype: str, terms: int, stages: float = 1) -> float:
    """Return the relative error that is allowed in sums of this many terms, after this many kernels in a row."""
    return stages * (ROUNDINGS * ROUNDOFF[dtype] + SUM_MARGIN * math.sqrt(terms) * ROUNDOFF["float32"])


def _is_before_ampere(rank: Rank) -> bool:
    return isinstance(rank.device, Cuda) and rank.device.capability < AMPERE


def sixteen_bit_type(rank: Rank) -> str:
    """Return the type in which models train on this device."""
    return "float16" if _is_before_ampere(rank) else "bfloat16"


def of_cudnn(rank: Rank, dtype: str) -> str:
    """Return the type by which cuDNN rounds. Unless a job says otherwise, it computes float32 in TF32."""
    return "tf32" if dtype == "float32" and rank.device.kind == "cuda" else dtype


def torch_type(rank: Rank, dtype: str) -> "torch.dtype":
    """Return the type of the tensors, or raise Missing if the device cannot compute in it."""
    if dtype == "tf32" and rank.device.kind == "cpu":
        raise Missing("needs a GPU")
    if dtype in ("tf32", "bfloat16") and _is_before_ampere(rank):
        raise Missing("needs a GPU of compute capability 8.0")
    name = "float32" if dtype == "tf32" else dtype
    if not hasattr(torch, name):
        raise Missing("this torch lacks the type")
    known: torch.dtype = getattr(torch, name)
    return known


def random(rank: Rank, dtype: str, *shape: int, scale: float = 1.0, mean: float = 0.0) -> "torch.Tensor":
    """Return normal random numbers that need a gradient."""
    values = torch.randn(*shape, device=rank.device.target) * scale + mean
    return values.to(torch_type(rank, dtype)).requires_grad_()


@contextlib.contextmanager
def products_in(rank: Rank, dtype: str) -> Iterator[str]:
    """Allow TF32 in matrix products only if that is the type. Yield the type by which they are really rounded."""
    settings = getattr(getattr(torch.backends, "cuda", None), "matmul", None)
    if not hasattr(settings, "allow_tf32") or settings is None or rank.device.kind == "cpu":
        yield dtype
        return
    before = settings.allow_tf32
    settings.allow_tf32 = dtype == "tf32"
    try:
        # Under NGC's variable, a torch before 2.1 cannot turn TF32 off.
        is_forced = settings.allow_tf32 or os.environ.get("NVIDIA_TF32_OVERRIDE") == "1"
        yield "tf32" if dtype == "float32" and is_forced else dtype
    finally:
        settings.allow_tf32 = before


def expect_close(rank: Rank, what: str, actual: "torch.Tensor", exact: "torch.Tensor", allowed: float) -> None:
    """Report wrong data unless both the largest error and the root mean square of the errors are small enough.

    Each is measured against the same figure of the exact values. The first finds one bad element, and the second a
    small error in all of them.
    """
    if actual.shape != exact.shape:
        rank.wrong(f"{what} has the shape {tuple(actual.shape)}, and not {tuple(exact.shape)}")
        return
    exact = exact.detach().reshape(-1)
    actual = actual.detach().reshape(-1).double()
    errors = (actual - exact).abs()
    errors.masked_fill_(errors != errors, math.inf)  # where a value is NaN
    largest_is_small = errors.max().item() <= allowed * exact.abs().max().item()
    all_are_small = errors.pow(2).sum().item() <= allowed**2 * exact.pow(2).sum().item()
    if not (largest_is_small and all_are_small):
        worst = int(errors.argmax())
        rank.wrong(what, Mismatch(worst, f"{exact[worst].item():.6g}", f"{actual[worst].item():.6g}"))
