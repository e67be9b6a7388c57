"""AdamW in each of torch's implementations, against its formulas."""

import functools
import re
from typing import Any, Dict, List

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.compute import cases, precision
from stackproof_suites.checks.compute.cases import Case

RATE, FIRST_DECAY, SECOND_DECAY, EPSILON, WEIGHT_DECAY = 0.1, 0.9, 0.95, 1e-9, 0.1
STEPS = 3
STAGES = 4 * STEPS  # each step updates two moments, decays the weight and moves it
IMPLEMENTATIONS = {"fused AdamW": {"fused": True}, "foreach AdamW": {"foreach": True}, "default AdamW": {}}


def adamw(parameters: List["torch.Tensor"], rate: float, options: Dict[str, Any]) -> Any:
    """Return the optimizer, or raise Missing if this torch lacks the implementation on this device."""
    settings: Dict[str, Any] = {"betas": (FIRST_DECAY, SECOND_DECAY), "eps": EPSILON, "weight_decay": WEIGHT_DECAY}
    try:
        return torch.optim.AdamW(parameters, lr=rate, **settings, **options)
    except (RuntimeError, TypeError) as error:
        if not re.search("`fused=True` requires|unexpected keyword argument", str(error)):
            raise
        raise Missing(optional.first_line(error)) from None


def _reference(weight: "torch.Tensor", gradients: List["torch.Tensor"]) -> "torch.Tensor":
    mean = square = torch.zeros_like(weight)
    for step, gradient in enumerate(gradients, 1):
        mean = FIRST_DECAY * mean + (1 - FIRST_DECAY) * gradient
        square = SECOND_DECAY * square + (1 - SECOND_DECAY) * gradient * gradient
        update = mean / (1 - FIRST_DECAY**step) / ((square / (1 - SECOND_DECAY**step)).sqrt() + EPSILON)
        weight = weight * (1 - RATE * WEIGHT_DECAY) - RATE * update
    return weight


def _flat(tensors: List["torch.Tensor"]) -> "torch.Tensor":
    return torch.cat([tensor.detach() for tensor in tensors]).double()


def _run_case(options: Dict[str, bool], rank: Rank, case: Case) -> None:
    # Many tensors of unequal and odd lengths, as a fused kernel splits them into chunks and launches.
    largest = 1 << 13 if rank.device.is_small else 1 << 22
    lengths = [largest // divisor + 1 for divisor in range(1, 65)]
    weights = [precision.random(rank, case.dtype, length) for length in lengths]
    first_weights = _flat(weights)
    optimizer = adamw(weights, RATE, options)
    gradients = []
    for _ in range(STEPS):
        # No gradient is near 0, where it would matter that early releases add EPSILON at another point.
        of_this_step = [(torch.rand_like(weight) + 0.5) * torch.randn_like(weight).sign() for weight in weights]
        for weight, gradient in zip(weights, of_this_step):
            weight.grad = gradient
        gradients.append(_flat(of_this_step))
        optimizer.step()
    exact = _reference(first_weights, gradients)
    tolerance = precision.tolerance(case.dtype, 1, STAGES)
    precision.expect_close(rank, f"the weights, after {STEPS} steps of {case.title}", _flat(weights), exact, tolerance)
    cases.measure(rank, case, optimizer.step)


def run(rank: Rank) -> None:
    cases.run_all(
        rank,
        [Case(name, "float32", functools.partial(_run_case, options)) for name, options in IMPLEMENTATIONS.items()],
    )
