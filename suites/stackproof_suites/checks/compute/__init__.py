"""Kernels: their values, their time and their memory. The timed checks share one launch of one process."""

import functools

from stackproof_suites.api.registry import check, group
from stackproof_suites.checks.compute import (
    attention,
    attention_edges,
    convolution,
    deterministic,
    large,
    matmul,
    norms,
    operators,
    optimizer,
    overheads,
    step,
)
from stackproof_suites.protocol import Timing

group("compute", "Kernels: must be right, and as fast and as small as the baseline's", noun="kernel check", place=25)

# The costs are assumptions for a data-centre GPU. The first check also loads cuBLAS, and the third cuDNN.
_timed = functools.partial(check, alone=True, timing=Timing.BY_CASE, takes_readings=True, priority=1)

_timed("compute/matmul", "A new cuBLAS that is slower or less exact in one type", work_s=2)(matmul.run)
_timed("compute/attention", "Attention that leaves its fused kernel, or gets a slower one", work_s=1.5)(attention.run)
_timed("compute/convolution", "Convolutions that leave cuDNN, or get a slower algorithm", work_s=1.5)(convolution.run)
_timed("compute/norms", "A norm that is slower, or loses precision", work_s=0.4)(norms.run)
_timed("compute/operators", "A loss, an embedding or a reduction that is slower or wrong", work_s=0.5)(operators.run)
_timed("compute/copies", "Slower loading of batches, offloading and checkpointing", work_s=0.5)(overheads.copies)
_timed("compute/launch", "Small models and token-by-token decoding that slow down", work_s=0.2)(overheads.launches)
# Each of the next three imports torch's compiler, which takes longer than all of the above.
_timed("compute/optimizer", "A fused optimizer that is slower or wrong", trains=True, thorough=True, work_s=0.4)(
    optimizer.run
)
_timed(
    "compute/deterministic",
    "A job that slows or grows only in deterministic mode",
    trains=True,
    thorough=True,
    work_s=0.3,
)(deterministic.run)
_timed(
    "compute/transformer-step",
    "A slower or larger training step, whichever kernel or loader is the cause",
    timing=Timing.WHOLE,
    trains=True,
    thorough=True,
    work_s=2,
)(step.run)

_untimed = functools.partial(check, alone=True, thorough=True, priority=1)

# Most of its cost is the kernel that cuDNN builds for each shape.
_untimed("compute/attention-edges", "NaN gradients that need a certain mask, length and score together", work_s=15)(
    attention_edges.run
)
_untimed("compute/large-inputs", "A video, a long sequence or a large vocabulary that breaks a kernel", work_s=3)(
    large.run
)
