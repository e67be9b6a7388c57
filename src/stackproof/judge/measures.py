"""The figures of one launch of a workload, and how much worse each must be to count."""

import enum
import math
import statistics
from collections.abc import Iterable

from stackproof.planning.settings import MIB
from stackproof.store import WorkloadEntry
from stackproof_suites.protocol import Curve, Source, Steps, Training

WARMUP_SHARE = 0.2  # of the steps, unless the workload gives their number
LEAST_TIMED = 3
# The watcher and the host look at a job about ten times a second, so a shorter time than this is taken to be this.
LEAST_SPAN_S = 1.0
STANDSTILL_SHARE = 0.25  # of a launch


class Measure(enum.StrEnum):
    """What is compared. Steps that were counted in different ways are different measures."""

    OPTIMIZER_STEP = "time per optimizer step"
    BACKWARD_PASS = "time per backward pass"
    PRINTED_STEP = "printed step time"
    THROUGHPUT = "time per unit of printed throughput"
    WALL_TIME = "wall time"
    BETWEEN_LINES = "time between printed steps"
    FIRST_STEP = "time to the first step"
    ENDING = "time after the last step"
    GPU_MEMORY = "peak GPU memory"
    HOST_MEMORY = "peak host memory"

    @property
    def is_speed(self) -> bool:
        return self in _SPEEDS.values() or self is Measure.WALL_TIME

    @property
    def is_memory(self) -> bool:
        return self in (Measure.GPU_MEMORY, Measure.HOST_MEMORY)


_SPEEDS = {
    Source.OPTIMIZER: Measure.OPTIMIZER_STEP,
    Source.BACKWARD: Measure.BACKWARD_PASS,
    Source.OUTPUT: Measure.PRINTED_STEP,
    Source.THROUGHPUT: Measure.THROUGHPUT,
}
# A rise must pass a share and an amount. Releases of torch differ by seconds and by 100s of MiB in their import alone.
_FLOORS = {
    Measure.WALL_TIME: (0.0, 0.5),
    Measure.BETWEEN_LINES: (0.2, 0.0),
    Measure.FIRST_STEP: (0.2, 5.0),
    Measure.ENDING: (0.2, 2.0),
    Measure.GPU_MEMORY: (0.0, 64.0 * MIB),
    Measure.HOST_MEMORY: (0.2, 512.0 * MIB),
}


def limit(measure: Measure, threshold: float, baseline: float) -> float:
    """Return the log of the smallest ratio that counts, where the baseline has this figure."""
    share, amount = _FLOORS.get(measure, (0.0, 0.0))
    return math.log1p(max(threshold, share, amount / baseline))


def speed_among(present: Iterable[Measure | None]) -> Measure | None:
    """Return the measure that stands for a job's speed. Its wall time does only if it has no steps."""
    speeds = [measure for measure in present if measure and measure.is_speed]
    return min(speeds, key=list(Measure).index, default=None)


def _after_warm_up(curve: Curve, seen: int, warmup_steps: int | None) -> list[float]:
    warmup = WARMUP_SHARE * seen if warmup_steps is None else warmup_steps
    skipped = math.ceil(max(warmup - 1, 0) / curve.stride)  # the first step has no time of its own
    return [mean for mean in curve.means[skipped:] if mean is not None]


def step_s(steps: Steps, warmup_steps: int | None) -> float | None:
    """Return the mean step time after the warm-up, pauses included, or None if too few steps are left."""
    timed = _after_warm_up(steps.seconds, steps.seen, warmup_steps)
    least = 1 if steps.source is Source.THROUGHPUT else LEAST_TIMED  # a rate is a mean already
    return statistics.fmean(timed) if len(timed) >= least else None


def _between_lines_s(steps: Steps, warmup_steps: int | None) -> float | None:
    """Return the mean time between printed steps. Unlike the printed times, it includes a job's pauses."""
    if not steps.between_lines or steps.source is not Source.OUTPUT:
        return None
    timed = _after_warm_up(steps.between_lines, steps.seen, warmup_steps)
    if len(timed) < LEAST_TIMED:
        return None
    return max(statistics.fmean(timed), LEAST_SPAN_S / (len(timed) * steps.between_lines.stride))


def _ending_s(training: Training, steps: Steps) -> float | None:
    if steps.last_s is None or not training.wall_s:
        return None
    seconds = training.wall_s - steps.last_s
    if training.cut:  # the limit may fall in a step or an evaluation, so only a far longer standstill counts
        gaps = steps.between_lines or steps.seconds
        seconds -= max(filter(None, gaps.means), default=0) * gaps.stride + STANDSTILL_SHARE * training.wall_s
    return max(seconds, LEAST_SPAN_S)


def figures(training: Training, entry: WorkloadEntry) -> dict[Measure, float]:
    """Return the figures that a launch has, in seconds and bytes."""
    measured: dict[Measure, float | None] = {}
    steps = training.steps
    if steps:
        measured[_SPEEDS[steps.source]] = step_s(steps, entry.warmup_steps)
        measured[Measure.BETWEEN_LINES] = _between_lines_s(steps, entry.warmup_steps)
        measured[Measure.FIRST_STEP] = steps.first_s
        measured[Measure.ENDING] = _ending_s(training, steps)
    is_inference = steps.source is Source.THROUGHPUT if steps else not entry.wants_steps
    if is_inference and not training.trained:
        measured[Measure.WALL_TIME] = training.wall_s
    measured[Measure.GPU_MEMORY] = training.gpu_bytes
    measured[Measure.HOST_MEMORY] = training.host_bytes
    return {measure: figure for measure, figure in measured.items() if figure and figure > 0}
