"""The axes of a chart: where a value lies along one, and which values get a tick."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from stackproof.system import units

MOST_TICKS = 5
_LOG_STEPS = ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))
_RATIO_STEPS = (1.01, 1.02, 1.05, 1.1, 1.2, 1.3, 1.4, 1.5, 2, 3, 5, 10, 100)


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    log: bool = False

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies: 0 at its low end, and 1 at its high end."""
        if self.log:
            return math.log(max(value, self.low / 10) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def _plain(value: float) -> str:
    return f"{value / 1000:g}k" if 1e4 <= abs(value) < 1e7 else f"{value:.6g}"


def _every_few(values: Sequence[float]) -> Sequence[float]:
    return values[:: math.ceil(len(values) / (MOST_TICKS + 1)) or 1]


def linear(title: str, low: float, high: float, whole: bool = False) -> Axis:
    """Make an axis with ticks at round numbers. `whole` keeps them to integers."""
    if high - low <= abs(high) * 1e-9:
        low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
    least = max((high - low) / MOST_TICKS, whole)
    decade = 10.0 ** math.floor(math.log10(least))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)
    ticks = [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return Axis(title, low, high, [(tick, _plain(tick)) for tick in ticks])


def from_zero(title: str, values: Iterable[float]) -> Axis:
    return linear(title, 0, 1.08 * max(values, default=0) or 1)


def logarithmic(title: str, values: Iterable[float]) -> Axis:
    positive = [value for value in values if value > 0] or [1]
    low, high = min(positive) / 1.25, max(positive) * 1.25
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in _LOG_STEPS:
        ticks = [step * 10.0**decade for decade in decades for step in steps if low <= step * 10.0**decade <= high]
        if len(ticks) <= MOST_TICKS + 1:
            break
    return Axis(title, low, high, [(tick, _plain(tick)) for tick in _every_few(ticks)], log=True)


def ratios(title: str, values: Iterable[float]) -> Axis:
    """Make a log axis around 1 that holds all of `values`. Twice as slow is as far as twice as fast."""
    logs = [0, *(math.log(value) for value in values if value > 0)]
    span = max(logs) - min(logs) or 0.1
    low, high = math.exp(min(logs) - span / 16), math.exp(max(logs) + span / 16)
    ticks = [1.0]
    for side in (_RATIO_STEPS, [1 / step for step in _RATIO_STEPS]):
        last = 1.0
        for step in side:
            if low <= step <= high and abs(math.log(step / last)) > span / (MOST_TICKS + 3):
                ticks.append(step)
                last = step
    return Axis(title, low, high, [(tick, f"{round(tick, 2):g}x") for tick in sorted(ticks)], log=True)


def doubling(title: str, values: Iterable[float], show: Callable[[float], str] = _plain) -> Axis:
    """Make a log axis whose ticks are among its own values, as for counts of nodes."""
    ordered = sorted(set(values))
    return Axis(title, ordered[0] / 1.2, ordered[-1] * 1.2, [(tick, show(tick)) for tick in _every_few(ordered)], True)


def sizes(values: Iterable[float]) -> Axis:
    return apart(doubling("message size", values, units.show_bytes))


def apart(axis: Axis) -> Axis:
    """Without the ticks whose labels would run into the one before."""
    kept = list(axis.ticks[:1])
    for tick in axis.ticks[1:]:
        if axis.share(tick[0]) - axis.share(kept[-1][0]) > 0.16:
            kept.append(tick)
    return Axis(axis.title, axis.low, axis.high, kept, axis.log)
