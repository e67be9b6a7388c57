"""What the checks of the whole image add to a run on GPUs, by the planner's estimates. Every cost here is assumed."""

from benchmark import Figure
from stackproof.accelerators.nvidia import Gpu
from stackproof.planning import costs, plan
from stackproof.planning.settings import Settings, select_checks

GPUS = 8
PACE = costs.TYPICAL_PACE["cuda"]
TARGETS_S = {"standard": 240, "quick": 45}
IMAGE_CHECKS = {
    "packages": ["packages"],
    "kernels": ["compute"],
    "serving": [
        "conform/groups,conform/bursts,conform/graph-replay,conform/symmetric-memory",
        "bench/grouped_calls,bench/two_communicators",
    ],
    "restarts": ["init/restart,hazard/restart-shared-store"],
    "behaviour": ["train/behaviour"],
}


def needed_s(profile, without=()):
    """The time per stack for the rounds that a verdict needs. Further rounds take only time that is left over."""
    left_out = select_checks(without) if without else []
    checks = [check for check in select_checks([]) if check not in left_out]
    gpus = [Gpu(index, f"GPU-{index}", "invented", "0", 80000, 0) for index in range(GPUS)]
    settings = Settings(checks, gpus, [GPUS], profile)
    return sum(plan.round_s(item, settings, PACE) * item.needed for item in plan.make(checks, settings))


def added_s(profile, patterns):
    return needed_s(profile) - needed_s(profile, patterns)


def figures():
    print(
        f"  Assumed: {PACE.start_s:g} s a start, of which {PACE.context_s:g} s for a CUDA context; "
        f"{PACE.import_s:g} s to import torch; and the `work_s` that each check declares. "
        "A check that runs beside others counts by its share of the GPUs."
    )
    everything = [pattern for patterns in IMAGE_CHECKS.values() for pattern in patterns]
    for profile, target_s in TARGETS_S.items():
        parts = ", ".join(f"{name} {added_s(profile, patterns):.0f}" for name, patterns in IMAGE_CHECKS.items())
        seconds = added_s(profile, everything)
        what = f"what the checks of the image add to {profile} on {GPUS} GPUs, at assumed costs"
        yield Figure(what, f"{seconds:.0f} s a stack ({parts})", f"{target_s} s", seconds <= target_s)
