"""Matrix products. The reference multiplies and adds elements, so it shares no kernel with them."""

import functools
import random
import re
from typing import NamedTuple, Optional

from stackproof_suites.api import optional
from stackproof_suites.api.device import Cuda
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.compute import cases, precision
from stackproof_suites.checks.compute.cases import Case

DTYPES = ("bfloat16", "float16", "tf32", "float32")
# The first is the type of a forward pass in FP8, and the second that of the gradients.
FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2")
FIRST_WITH_FP8 = (8, 9)
LEAST_CHECKED_ROWS = 16
CHECKED_PRODUCTS = 1 << 26  # as many rows are checked as take this many multiplications


class Shape(NamedTuple):
    rows: int
    inner: int
    columns: int


# The shapes on a GPU, and on a small device.
LINEAR = {
    "a linear layer": (Shape(4096, 4096, 4096), Shape(96, 160, 128)),
    "a linear layer of odd sizes": (Shape(2053, 1531, 4099), Shape(61, 127, 83)),
    "a linear layer on few rows": (Shape(8, 4096, 14336), Shape(2, 256, 192)),
}
BATCHED = (Shape(1024, 128, 1024), Shape(32, 24, 40))
BATCH = 16


def _shape(rank: Rank, on_gpu: Shape, on_small_device: Shape) -> Shape:
    return on_small_device if rank.device.is_small else on_gpu


def _expect_product(
    rank: Rank,
    what: str,
    actual: "torch.Tensor",
    left: "torch.Tensor",
    right: "torch.Tensor",
    rounded_by: str,
    bias: Optional["torch.Tensor"] = None,
) -> None:
    """Verify `actual` as left @ right: in every row of a small product, and in some rows of a large one."""
    count = left.size(-2)
    affordable = max(CHECKED_PRODUCTS // right.numel(), LEAST_CHECKED_ROWS)
    rows = sorted({0, count - 1, *random.Random(rank.plan.seed).sample(range(count), min(affordable, count))})
    left, right = left.detach().double(), right.detach().double()
    exact = torch.stack([(left[..., row, :].unsqueeze(-1) * right).sum(-2) for row in rows], dim=-2)
    if bias is not None:
        exact += bias.detach().double()
    checked = torch.stack([actual[..., row, :] for row in rows], dim=-2)
    precision.expect_close(rank, what, checked, exact, precision.tolerance(rounded_by, left.size(-1)))


def _linear(rank: Rank, case: Case) -> None:
    shape = _shape(rank, *LINEAR[case.name])
    batch = precision.random(rank, case.dtype, shape.rows, shape.inner)
    weight = precision.random(rank, case.dtype, shape.columns, shape.inner, scale=shape.inner**-0.5)
    bias = precision.random(rank, case.dtype, shape.columns).detach()
    inputs = {"the input": batch, "the weight": weight, "the bias": bias}
    with precision.products_in(rank, case.dtype) as rounded_by:
        upstream = cases.random_upstream(torch.nn.functional.linear, inputs)
        call = functools.partial(cases.forward_and_backward, torch.nn.functional.linear, inputs, upstream)
        factors = [(batch, weight.t(), bias), (upstream, weight, None), (upstream.t(), batch, None)]
        for (name, actual), (left, right, added) in zip(call().items(), factors):
            _expect_product(rank, f"{name}, of {case.title}", actual, left, right, rounded_by, added)
        cases.measure(rank, case, call)


def _batched(rank: Rank, case: Case) -> None:
    shape = _shape(rank, *BATCHED)
    first = precision.random(rank, case.dtype, BATCH, shape.rows, shape.inner)
    second = precision.random(rank, case.dtype, BATCH, shape.inner, shape.columns)
    inputs = {"the first factor": first, "the second factor": second}
    with precision.products_in(rank, case.dtype) as rounded_by:
        upstream = cases.random_upstream(torch.matmul, inputs)
        call = functools.partial(cases.forward_and_backward, torch.matmul, inputs, upstream)
        factors = [(first, second), (upstream, second.transpose(1, 2)), (first.transpose(1, 2), upstream)]
        for (name, actual), (left, right) in zip(call().items(), factors):
            _expect_product(rank, f"{name}, of {case.title}", actual, left, right, rounded_by)
        cases.measure(rank, case, call)


def _scaled(rank: Rank, case: Case) -> None:
    """Multiply in FP8 with one scale for each factor, as torchao and vLLM do."""
    if isinstance(rank.device, Cuda) and rank.device.capability < FIRST_WITH_FP8:
        raise Missing("needs a GPU of compute capability 8.9")
    if not hasattr(torch, "_scaled_mm"):
        raise Missing("this torch has no FP8 product")
    shape = _shape(rank, *LINEAR["a linear layer"])
    left = precision.random(rank, case.dtype, shape.rows, shape.inner).detach()
    right = precision.random(rank, FP8_DTYPES[0], shape.columns, shape.inner).detach().t()  # cuBLAS needs it by column
    left_scale, right_scale = (torch.tensor(scale, device=rank.device.target) for scale in (0.5, 0.125))

    def call() -> "torch.Tensor":
        product = torch._scaled_mm(left, right, scale_a=left_scale, scale_b=right_scale, out_dtype=torch.bfloat16)
        return product[0] if isinstance(product, tuple) else product  # up to torch 2.4, it came with its maximum

    try:
        actual = call()
    except RuntimeError as error:
        # The first releases of torch and of cuBLAS with FP8 lack it on 8.9.
        if not re.search(r"compute capability|CUBLAS_STATUS_NOT_SUPPORTED", str(error)):
            raise
        raise Missing(optional.first_line(error)) from None
    scaled = left.float() * left_scale, right.float() * right_scale
    _expect_product(rank, f"the output, of {case.title}", actual, *scaled, rounded_by="bfloat16")
    cases.measure(rank, case, call)


def run(rank: Rank) -> None:
    linear = [Case(name, dtype, _linear) for dtype in DTYPES for name in LINEAR]
    batched = [Case("batched products", dtype, _batched) for dtype in DTYPES]
    scaled = [Case("a scaled product", dtype, _scaled) for dtype in FP8_DTYPES]
    cases.run_all(rank, [*linear, *batched, *scaled])
