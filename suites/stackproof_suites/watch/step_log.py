"""The file in which a process of a workload records its steps, and what the files of all its processes show."""

import glob
import math
import os
import struct
from typing import Dict, List, Optional, Sequence

from stackproof_suites.protocol import Curve, Losses, NotFinite, Source, Steps, Training

RECORD = struct.Struct("<Bd")  # a kind, and its number
BACKWARD_T, OPTIMIZER_T, LOSS, GPU_BYTES, HOST_BYTES = range(5)
STEP_LOSS = 5  # not written: the sum of the losses since the last optimizer step
KINDS = range(6)
MOST_POINTS = 256  # of a curve
LASTING = 3  # a loss has not recovered if this many at its end are not finite
Log = Dict[int, List[float]]  # by kind


def path_for(folder: str, pid: int) -> str:
    return os.path.join(folder, f"steps-{pid}")


def _paths(folder: str) -> List[str]:
    return sorted(glob.glob(os.path.join(glob.escape(folder), "steps-*")))


def size(folder: str) -> int:
    """Return the bytes in all logs, which grow whenever a process takes a step."""
    return sum(os.path.getsize(path) for path in _paths(folder))


def _load(path: str) -> Log:
    with open(path, "rb") as stream:
        data = stream.read()
    log: Log = {kind: [] for kind in KINDS}
    summed = 0  # how many of the losses
    for kind, number in RECORD.iter_unpack(data[: len(data) - len(data) % RECORD.size]):
        log[kind].append(number)
        if kind == OPTIMIZER_T and len(log[LOSS]) > summed:
            log[STEP_LOSS].append(sum(log[LOSS][summed:]))
            summed = len(log[LOSS])
    return log


def _mean(values: Sequence[float]) -> Optional[float]:
    mean = sum(values) / len(values)
    return float(f"{mean:.7g}") if math.isfinite(mean) else None


def curve(values: Sequence[float]) -> Curve:
    """Shorten a series. The stride is a power of two, so that curves of any two lengths can be lined up."""
    stride = 1
    while len(values) // stride > MOST_POINTS:
        stride *= 2
    starts = range(0, len(values) - stride + 1, stride)
    return Curve([_mean(values[start : start + stride]) for start in starts], stride)


def _not_finite(values: Sequence[float]) -> Optional[NotFinite]:
    for number, value in enumerate(values, start=1):
        if not math.isfinite(value):
            lasts = not any(map(math.isfinite, values[-LASTING:]))
            return NotFinite(number, "NaN" if math.isnan(value) else "infinite", lasts)
    return None


def _worst(candidates: Sequence[Optional[NotFinite]]) -> Optional[NotFinite]:
    """Return the earliest loss that stayed NaN or infinite, or else the earliest that recovered."""
    return min(filter(None, candidates), key=lambda loss: (not loss.lasts, loss.number), default=None)


def _without_short_series(by_process: Sequence[List[float]]) -> List[List[float]]:
    """Leave out a process that took only a few steps, such as one that tunes the batch size before the ranks start."""
    most = max(map(len, by_process), default=0)
    return [values for values in by_process if values and 2 * len(values) >= most]


def losses(source: Source, by_process: Sequence[List[float]]) -> Optional[Losses]:
    """Return the mean loss over the processes. A loss that is not finite on any process counts."""
    chosen = _without_short_series(by_process)
    if not chosen:
        return None
    means = [sum(column) / len(column) for column in zip(*chosen)]
    worst = _worst([_not_finite(values) for values in chosen])
    return Losses(source, len(means), curve(means), worst)


def _steps(logs: Sequence[Log], began_t: float) -> Optional[Steps]:
    """Return the steps of the slowest process, for which the others wait."""
    for kind, source in ((OPTIMIZER_T, Source.OPTIMIZER), (BACKWARD_T, Source.BACKWARD)):
        chosen = _without_short_series([log[kind] for log in logs])
        if chosen:
            times = max(chosen, key=lambda times: (times[-1] - times[0]) / max(len(times) - 1, 1))
            seconds = [after - before for before, after in zip(times, times[1:])]
            first_s = max(series[0] for series in chosen) - began_t
            last_s = max(series[-1] for series in chosen) - began_t
            return Steps(source, len(times), round(first_s, 4), curve(seconds), round(last_s, 4))
    return None


def _peak(logs: Sequence[Log], kind: int) -> Optional[int]:
    return max((int(number) for log in logs for number in log[kind]), default=None)


def read(folder: str, began_t: float) -> Training:
    """Return what the logs in a folder show. `began_t` is when the command was started."""
    logs = [_load(path) for path in _paths(folder)]
    steps = _steps(logs, began_t)
    by_step = losses(Source.OPTIMIZER, [log[STEP_LOSS] for log in logs])
    return Training(
        steps=steps,
        trained=bool(steps),
        losses=by_step or losses(Source.BACKWARD, [log[LOSS] for log in logs]),
        gpu_bytes=_peak(logs, GPU_BYTES),
        host_bytes=_peak(logs, HOST_BYTES),
    )


def _combined_steps(by_node: Sequence[Steps]) -> Optional[Steps]:
    def mean_s(steps: Steps) -> float:
        return sum(filter(None, steps.seconds.means)) / max(len(steps.seconds.means), 1)

    if not by_node:
        return None
    return max(by_node, key=mean_s)._replace(first_s=max(steps.first_s for steps in by_node))


def _with_stride(series: Curve, stride: int) -> List[float]:
    means = [math.nan if mean is None else mean for mean in series.means]
    width = stride // series.stride
    return [sum(means[start : start + width]) / width for start in range(0, len(means) - width + 1, width)]


def _combined_losses(by_node: Sequence[Losses]) -> Optional[Losses]:
    if not by_node:
        return None
    stride = max(node.curve.stride for node in by_node)
    curves = [_with_stride(node.curve, stride) for node in by_node]
    means = [_mean(column) for column in zip(*curves)]
    worst = _worst([node.not_finite for node in by_node])
    return Losses(by_node[0].source, min(node.seen for node in by_node), Curve(means, stride), worst)


def together(by_node: Sequence[Training]) -> Training:
    """Combine the nodes' records, as those of one node's processes are combined."""
    if len(by_node) == 1:
        return by_node[0]
    return Training(
        steps=_combined_steps([node.steps for node in by_node if node.steps]),
        losses=_combined_losses([node.losses for node in by_node if node.losses]),
        gpu_bytes=max((node.gpu_bytes for node in by_node if node.gpu_bytes is not None), default=None),
        host_bytes=max((node.host_bytes for node in by_node if node.host_bytes is not None), default=None),
        trained=any(node.trained for node in by_node),
        torch=any(node.torch for node in by_node),
        on_gpu=any(node.on_gpu for node in by_node),
        programs_failed=[failed for node in by_node for failed in node.programs_failed],
        outputs=list({file.name: file for node in reversed(by_node) for file in node.outputs}.values()),
    )
