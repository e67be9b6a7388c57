"""How long a launch takes, and how much of the host it holds meanwhile."""

from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.planning import links
from stackproof.planning.settings import Settings
from stackproof_suites.api.registry import Check
from stackproof_suites.harness import launchers
from stackproof_suites.protocol import Timing

# Hazards mostly wait, so on CPU this many processes' worth of them overlap.
OVERLAPPING_RANKS = 32
# Until a bandwidth has been measured.
BYTES_PER_S = {"cpu": 0.7e9, "shared": 1e9, "cuda": 50e9}
# The checks of steps and kernels declare their cost on a GPU. On CPU their sizes are tiny, and they take this share.
CPU_SHARE = 1 / 6
# A communicator takes less time on fewer ranks, but no less than this share of the time on all.
LEAST_COMMUNICATOR_SHARE = 1 / 4


@dataclass(frozen=True)
class Pace:
    """How long a healthy stack takes on this host."""

    start_s: float
    import_s: float
    can_fork: bool = True
    context_s: float = 0.0  # the part of a start that a process pays only once
    bytes_per_s: float | None = None
    has_compiler: bool = True  # a forked rank need not import torch's compiler

    @property
    def communicator_s(self) -> float:
        return max(self.start_s - self.context_s, 0)


TYPICAL_PACE = {"cpu": Pace(0.15, 4.0), "cuda": Pace(9.0, 6.0, context_s=3.0)}


def slowest(paces: Sequence[Pace]) -> Pace:
    return Pace(
        max(pace.start_s for pace in paces),
        max(pace.import_s for pace in paces),
        all(pace.can_fork for pace in paces),
        max(pace.context_s for pace in paces),
        min((pace.bytes_per_s for pace in paces if pace.bytes_per_s), default=None),
        all(pace.has_compiler for pace in paces),
    )


def hazard_timeout_s(settings: Settings, pace: Pace) -> float:
    """Return a torch timeout that a healthy start never meets, though a rank waits for a context and for NCCL."""
    has_fewer_ranks = settings.nodes == 1 and len(settings.gpus) > 4  # than the start that was timed
    longest_wait_s = max(pace.context_s, pace.communicator_s * (3 / 4 if has_fewer_ranks else 1))
    return settings.timeout_s or max(10.0 if settings.gpus else 3.0, round(2 * longest_wait_s))


def gpus_taken(check: Check, settings: Settings) -> int:
    """Return how many GPUs a launch holds. The all-reduce that proves those of a hazard afterwards needs two."""
    if settings.nodes > 1:
        return settings.gpu_count
    processes = len(check.layout(settings.ranks_of(check)))
    least = settings.ranks_of(check) if check.must_be_ok else 2
    return min(max(processes, least), len(settings.gpus))


def runs_beside_others(check: Check, settings: Settings) -> bool:
    """Tell whether a required check is not timed, and leaves at least half of the GPUs free."""
    if check.timing is not Timing.NONE or check.on_pairs or not (check.must_be_ok and settings.gpus):
        return False
    if check.imports_packages and not settings.has_pairs:  # the stacks do not import at once, so nothing else would run
        return False
    return bool(check.alone or check.enough_ranks) and 2 * gpus_taken(check, settings) <= settings.gpu_count


def share(check: Check, settings: Settings) -> float:
    """Return the part of the host that one trial takes. On CPU, fresh interpreters compute, and so run alone."""
    if check.on_pairs:
        return 1 / links.at_once(settings)
    if check.undo or (check.must_be_ok and not runs_beside_others(check, settings)):
        return 1
    if settings.gpus:
        return gpus_taken(check, settings) / settings.gpu_count
    if check.launcher != "fork":
        return 1
    return 1 / max(OVERLAPPING_RANKS // settings.ranks, 2)


def _communicator_s(check: Check, settings: Settings, pace: Pace) -> float:
    return pace.communicator_s * max(settings.ranks_of(check) / settings.ranks, LEAST_COMMUNICATOR_SHARE)


def _work_s(check: Check, settings: Settings, pace: Pace) -> float:
    """Estimate the time that a check takes once it has started."""
    rate = pace.bytes_per_s or BYTES_PER_S["shared" if settings.shared_gpu else settings.device]
    if check.timing is Timing.BY_SIZE:
        seconds = 0.0
        for sweep in settings.sweeps(check):
            seconds += sum(sweep.sizes) * (3 + 3 * len(sweep.modes)) / rate
            seconds += len(sweep.sizes) * len(sweep.modes) * settings.profile.seconds_per_size
        return seconds
    if check.timing is Timing.WHOLE or check.alone:
        return check.work_s if settings.gpus else check.work_s * CPU_SHARE
    if check.timing is Timing.REFERENCE:  # nccl-tests makes about 50 calls at each of the doubling sizes
        return sum(100 * max(sizes) / rate for sizes in settings.params().nccl_tests.values())
    if check.joined:  # many of these also make a subgroup
        return 1 + _communicator_s(check, settings, pace) / 4 + check.work_s
    return check.pause_s + check.work_s


def _imports(checks: Sequence[Check], pace: Pace) -> int:
    """Return how often a launch waits for torch to be imported."""
    launcher = checks[0].launcher
    count = 0 if launcher == "fork" and pace.can_fork else 1
    if launcher in launchers.TORCHRUNS:  # which imports it too
        count += 1
    if launcher in launchers.RESTARTING:
        count += 1
    if not pace.has_compiler and any(check.trains for check in checks):  # torch's compiler takes as long
        count += 1
    return count


def launch_s(checks: Sequence[Check], settings: Settings, pace: Pace) -> float:
    """Estimate one launch. A hazard is taken to wait out torch's timeout, and then to have its GPUs proved."""
    check = checks[0]
    contexts = 2 if check.launcher in launchers.RESTARTING else 1
    communicator_s = 0 if check.alone else _communicator_s(check, settings, pace)
    seconds = _imports(checks, pace) * pace.import_s
    seconds += contexts * pace.context_s + check.starts * communicator_s
    seconds += sum(_work_s(member, settings, pace) for member in checks)
    if not check.must_be_ok:
        seconds += hazard_timeout_s(settings, pace) + (pace.context_s + communicator_s if settings.gpus else 0)
    return seconds
