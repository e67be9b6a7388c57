"""Operators under torch.use_deterministic_algorithms, in which they take other kernels, at another cost."""

import functools
import warnings
from typing import Callable, Dict

from stackproof_suites.api import device
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.compute import cases, convolution, operators, precision
from stackproof_suites.checks.compute.cases import Case, Operation


def _copy_to_a_new_tensor(rank: Rank, dtype: str) -> Operation:
    """This shows what the mode adds to every allocation."""
    values = precision.random(rank, dtype, 1 << 18 if rank.device.is_small else 1 << 25).detach()
    return Operation(lambda given: torch.empty_like(given).copy_(given), lambda given: given, {"the input": values}, 0)


OPERATIONS: Dict[str, Callable[[Rank, str], Operation]] = {
    "a copy to a new tensor": _copy_to_a_new_tensor,
    convolution.IMAGE: functools.partial(convolution.operation, convolution.IMAGE),
    **{name: operators.OPERATIONS[name] for name in ("embedding", "index_add", "bilinear upsampling")},
}


def _run_case(make: Callable[[Rank, str], Operation], rank: Rank, case: Case) -> None:
    cases.verify_and_measure(rank, case, make(rank, case.dtype))


def run(rank: Rank) -> None:
    switch = getattr(torch, "use_deterministic_algorithms", None)
    if not switch or not device.accepts(switch, "warn_only"):
        raise Missing("no deterministic mode that allows the other operators")
    chosen = [
        Case(f"{name}, made deterministic,", "float32", functools.partial(_run_case, make))
        for name, make in OPERATIONS.items()
    ]
    rank.expect_to_take(cases.EXPECT_S)  # the switch imports torch's compiler
    switch(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cases.run_all(rank, chosen)
    finally:
        switch(False)
