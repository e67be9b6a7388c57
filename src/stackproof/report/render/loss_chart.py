"""The losses of one workload on every stack, beside the range of the baseline's own launches."""

import math
from collections.abc import Iterable, Mapping, Sequence

from stackproof.judge import losses
from stackproof.report.render import scales
from stackproof.report.render.drawing import Band, Flag, Line, Panel
from stackproof.report.summary import Loss
from stackproof_suites.protocol import Curve, Source

# A loss on its way to infinity would flatten every other curve, so the axis ends this far beyond the baseline's range.
BEYOND = 1.0
LARGEST = 1e30
Points = list[tuple[float, float]]


def _step(index: int, stride: int) -> float:
    """Return the step in the middle of those that a mean covers."""
    return index * stride + (stride + 1) / 2


def _points(means: Sequence[float | None], stride: int) -> Points:
    values = [math.nan if mean is None else min(max(mean, -LARGEST), LARGEST) for mean in means]
    return [(_step(index, stride), value) for index, value in enumerate(values)]


def _band(low: Points, high: Points) -> Band:
    return Band(None, [(step, bottom, top) for (step, bottom), (_, top) in zip(low, high, strict=False)])


def _finite(curves: Iterable[Sequence[tuple[float, float]]]) -> list[float]:
    return [value for points in curves for _, value in points if math.isfinite(value)]


def _steps(lines: Sequence[Line], source: Source) -> scales.Axis:
    last = max((step for line in lines for step, _ in line.points), default=1)
    return scales.linear(losses.UNITS[source], 0, last, whole=True)


def _leaving(lines: Sequence[Line], low: float, high: float) -> list[Flag]:
    """Mark where each line first leaves the chart, or it would look as if it levelled off there."""
    flags = []
    for line in lines:
        outside = [(step, value) for step, value in line.points if value < low or value > high]
        flags += [Flag(step, "\u2191" if value > high else "\u2193", line.place) for step, value in outside[:1]]
    return flags


def _curves(by_place: Mapping[int, Loss], baseline: Loss) -> Panel:
    lines = [Line(place, _points(loss.median, loss.stride), "unmarked") for place, loss in by_place.items()]
    edges = [_points(ends, baseline.stride) for ends in (baseline.low, baseline.high)]
    everything = _finite([*edges, *(line.points for line in lines)]) or [0]
    low, high = min(everything), max(everything)
    usual = _finite(edges) or [0]
    if span := max(usual) - min(usual):
        low = max(low, min(usual) - BEYOND * span)
        high = min(high, max(usual) + BEYOND * span)
    flags = [
        Flag(_step(loss.median.index(None), loss.stride), "\u00d7", place)
        for place, loss in by_place.items()
        if None in loss.median
    ]
    flags += _leaving(lines, low, high)
    up = scales.linear("Loss", low - (high - low) / 20, high + (high - low) / 20)
    return Panel("The loss against the step", _steps(lines, baseline.source), up, lines, [_band(*edges)], flags=flags)


def _relative(means: Sequence[float | None], loss: Loss, baseline: Loss, stride: int) -> Points:
    """Return a curve's difference from the baseline's median, in percent."""
    ours = _points(losses.coarser(Curve(list(means), loss.stride), stride), stride)
    theirs = _points(losses.coarser(Curve(baseline.median, baseline.stride), stride), stride)
    return [
        (step, 100 * (value - base) / abs(base) if base else math.nan)
        for (step, value), (_, base) in zip(ours, theirs, strict=False)
    ]


def _differences(by_place: Mapping[int, Loss], baseline: Loss) -> Panel:
    stride = max(loss.stride for loss in by_place.values())
    edges = [_relative(ends, baseline, baseline, stride) for ends in (baseline.low, baseline.high)]
    lines = [Line(at, _relative(loss.median, loss, baseline, stride), "unmarked") for at, loss in by_place.items()]
    shown = [-1, 1, *_finite([*edges, *(line.points for line in lines)])]
    low, high = max(1.05 * min(shown), -100), min(1.05 * max(shown), 100)
    up = scales.linear("Difference from the baseline (%)", low, high)
    label = "The loss's difference from the baseline against the step"
    return Panel(label, _steps(lines, baseline.source), up, lines, [_band(*edges)], flags=_leaving(lines, low, high))


def panels(by_place: Mapping[int, Loss]) -> list[Panel]:
    """Draw the losses, which are given by each stack's place. A second panel subtracts the baseline's."""
    if not by_place:
        return []
    first = next(iter(by_place.values()))
    if 0 not in by_place or len(by_place) == 1:
        return [_curves(by_place, first)]
    return [_curves(by_place, first), _differences(by_place, first)]
