"""Time and bandwidth, with the values verified."""

import functools

from stackproof_suites.api.collectives import COLLECTIVES
from stackproof_suites.api.registry import check, each, feature, gpus, group
from stackproof_suites.checks.bench import ddp_step, fsdp_step, nccl_tests, sweep, together
from stackproof_suites.protocol import Timing

group("bench", "Benchmarks: must be ok, and as fast as the baseline", noun="benchmark", place=10)

KERNELS = {
    "all_reduce": "Slower gradient averaging in data-parallel training",
    "all_gather": "Slower weight gathering in sharded training",
    "reduce_scatter": "Slower gradient sharding in sharded training",
    "broadcast": "Slower distribution of weights at start-up and on restore",
    "all_to_all": "Slower token routing in mixture-of-experts models",
    "sendrecv": "Slower hand-over between pipeline stages",
}

for _name, _stands_for in KERNELS.items():
    _leads = _name == "all_reduce"
    _body = functools.partial(sweep.run, COLLECTIVES[_name])
    check("bench/" + _name, _stands_for, joined=True, timing=Timing.BY_SIZE, essential=_leads, vital=_leads)(_body)

check(
    "bench/ddp_step",
    "A slower training step, where the all-reduce overlaps compute",
    joined=True,
    timing=Timing.WHOLE,
    trains=True,
    work_s=3,
)(ddp_step.run)

check(
    "bench/fsdp_step",
    "A slower sharded training step, where gathering and scattering overlap compute",
    joined=True,
    timing=Timing.WHOLE,
    trains=True,
    thorough=True,
    work_s=3,
)(fsdp_step.run)

_together = functools.partial(check, joined=True, timing=Timing.WHOLE, thorough=True)
_together("bench/grouped_calls", "Slower groups of mixed calls, as in tensor parallelism", work_s=0.2)(
    together.grouped_calls
)
# Most of its assumed cost is the second communicator.
_together("bench/two_communicators", "A slower overlap of two kinds of parallelism", work_s=1.7)(
    together.two_communicators
)

check(
    "bench/nccl_tests",
    "A slowdown in NCCL itself, told apart from one in torch",
    layout=nccl_tests.layout,
    needs=each(gpus(2), feature("nccl_tests", "this stack has no nccl-tests binaries that use its NCCL")),
    timing=Timing.REFERENCE,
    starts=3,
    one_node=True,
)(nccl_tests.run)
