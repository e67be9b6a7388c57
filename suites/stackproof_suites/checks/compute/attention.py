"""scaled_dot_product_attention at the sizes of real models, as torch chooses to run it and on each fused backend."""

import contextlib
import functools
import math
import re
import warnings
from typing import Any, Dict, Iterator, NamedTuple, Optional

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.compute import cases, precision
from stackproof_suites.checks.compute.cases import Case, Operation

DEFAULT = "default"
FUSED_BACKENDS = ("flash", "mem_efficient", "cudnn")  # as torch names their switches
BACKENDS = (*FUSED_BACKENDS, "math")
STAGES = 3  # the weights, their gradients and the output are each rounded before they are used
SCORE_ROUNDINGS = 8
_REFUSAL = re.compile(r"No available kernel|No viable backend|No (?:valid )?execution plans|cuDNN Frontend error")


class Problem(NamedTuple):
    """What attention is called with."""

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    head_width: int
    mask: str = "causal"  # or none, boolean or additive
    shift: float = 0.0  # of every element of the keys. The queries are shifted as far, so that the scores are extreme

    @property
    def usual_score(self) -> float:
        return self.shift * abs(self.shift) * math.sqrt(self.head_width)


def require_attention() -> None:
    if not hasattr(torch.nn.functional, "scaled_dot_product_attention"):
        raise Missing("no scaled_dot_product_attention")


def has_grouped_heads() -> bool:
    return "enable_gqa" in str(torch.ops.aten.scaled_dot_product_attention.default._schema)


@contextlib.contextmanager
def only(backend: str) -> Iterator[None]:
    """Let torch use only this backend. Raise Missing if the backend refuses the call."""
    if backend == DEFAULT:
        yield
        return
    switches = torch.backends.cuda
    before = {name: getattr(switches, f"{name}_sdp_enabled")() for name in BACKENDS if _has_switch(name)}
    try:
        for name in before:
            getattr(switches, f"enable_{name}_sdp")(name == backend)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each backend that it passes over
            yield
    except RuntimeError as error:
        if not _REFUSAL.search(str(error)):
            raise
        raise Missing(f"the backend refuses it here ({optional.first_line(error)})") from None
    finally:
        for name, was_enabled in before.items():
            getattr(switches, f"enable_{name}_sdp")(was_enabled)


def _has_switch(backend: str) -> bool:
    return hasattr(torch.backends.cuda, f"enable_{backend}_sdp")


def reference(
    query: "torch.Tensor", key: "torch.Tensor", value: "torch.Tensor", visible: Optional["torch.Tensor"]
) -> "torch.Tensor":
    """Write attention out. `visible` says which keys each query may see."""
    sharing = query.size(1) // key.size(1)
    key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
    scores = query @ key.transpose(2, 3) / math.sqrt(query.size(3))
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    weights = (scores - scores.detach().max(dim=3, keepdim=True)[0]).exp()
    return weights / weights.sum(dim=3, keepdim=True) @ value


def _visible(rank: Rank, problem: Problem) -> Optional["torch.Tensor"]:
    """Return which keys each query may see. An explicit mask is causal too, and hides the last keys as padding."""
    if problem.mask == "none":
        return None
    key_places = torch.arange(problem.keys, device=rank.device.target).view(1, 1, 1, -1)
    query_places = key_places.transpose(2, 3)[:, :, -problem.queries :]
    earlier = key_places <= query_places
    return earlier if problem.mask == "causal" else earlier & (key_places < problem.keys * 3 // 4)


def _options(problem: Problem, visible: Optional["torch.Tensor"], dtype: "torch.dtype") -> Dict[str, Any]:
    options: Dict[str, Any] = {"is_causal": problem.mask == "causal"}
    if problem.key_heads != problem.heads:
        options["enable_gqa"] = True
    if problem.mask == "boolean":
        options["attn_mask"] = visible
    elif problem.mask == "additive" and visible is not None:
        zeros = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
        options["attn_mask"] = zeros.masked_fill(~visible, torch.finfo(dtype).min)
    return options


def _tolerance(problem: Problem, rounded_by: str) -> float:
    of_scores = SCORE_ROUNDINGS * abs(problem.usual_score) * precision.ROUNDOFF["float32"]
    # What all keys have in common cancels in the gradient of the queries, and its rounding errors do not.
    return (1 + abs(problem.shift)) * (precision.tolerance(rounded_by, problem.keys, STAGES) + of_scores)


def operation(rank: Rank, problem: Problem, dtype: str, rounded_by: str) -> Operation:
    def heads(count: int, length: int, mean: float) -> "torch.Tensor":
        # As in a model, where the heads are a transposed view of a projection's output.
        projected = precision.random(rank, dtype, problem.batch, length, count, problem.head_width, mean=mean)
        return projected.detach().transpose(1, 2).requires_grad_(problem.queries > 1)

    inputs = {
        "the queries": heads(problem.heads, problem.queries, abs(problem.shift)),
        "the keys": heads(problem.key_heads, problem.keys, problem.shift),
        "the values": heads(problem.key_heads, problem.keys, 0.0),
    }
    visible = _visible(rank, problem)
    options = _options(problem, visible, precision.torch_type(rank, dtype))
    function = functools.partial(torch.nn.functional.scaled_dot_product_attention, **options)
    written_out = functools.partial(reference, visible=visible)
    return Operation(function, written_out, inputs, _tolerance(problem, rounded_by))


def _run_case(problem: Problem, backend: str, rank: Rank, case: Case) -> None:
    if problem.key_heads != problem.heads and not has_grouped_heads():
        raise Missing("this torch has no enable_gqa")
    with precision.products_in(rank, case.dtype) as rounded_by, only(backend):
        timed = operation(rank, problem, case.dtype, rounded_by)
        cases.verify_and_measure(rank, case, timed._replace(last_row_only=not rank.device.is_small))


def run(rank: Rank) -> None:
    require_attention()
    causal = Problem(2, 4, 4, 64, 64, 32) if rank.device.is_small else Problem(4, 16, 16, 2048, 2048, 128)
    dtype = precision.sixteen_bit_type(rank)
    variants = [
        ("causal attention", dtype, causal, DEFAULT),
        ("causal attention", "float32", causal._replace(batch=1), DEFAULT),
        ("masked attention", dtype, causal._replace(mask="boolean"), DEFAULT),
        ("causal attention with grouped heads", dtype, causal._replace(key_heads=2), DEFAULT),
        ("decoding one token", dtype, causal._replace(batch=8 * causal.batch, queries=1, mask="none"), DEFAULT),
        *((f"causal attention on the {backend} backend", dtype, causal, backend) for backend in FUSED_BACKENDS),
    ]
    cases.run_all(
        rank,
        [
            Case(name, dtype, functools.partial(_run_case, problem, backend))
            for name, dtype, problem, backend in variants
        ],
    )
