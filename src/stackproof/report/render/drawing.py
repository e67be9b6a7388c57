"""A line chart as data. templates/chart.html draws it as SVG, which the page's style sheet colours.

A report has dozens, and a plotting library would take longer over them than all the rest of `report` does.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from stackproof.report.render.scales import Axis


@dataclass(frozen=True)
class Line:
    """One stack's. A point whose y is NaN is a gap."""

    place: int  # of the stack, which gives its colour and its marker
    points: Sequence[tuple[float, float]]
    style: Literal["marked", "dashed", "faint", "unmarked"] = "marked"


@dataclass(frozen=True)
class Band:
    place: int | None  # None is grey
    points: Sequence[tuple[float, float, float]]  # x, and the low and the high y


@dataclass(frozen=True)
class Flag:
    """A labelled vertical line."""

    x: float
    label: str
    place: int | None = None


@dataclass(frozen=True)
class Panel:
    label: str  # for screen readers
    x: Axis
    y: Axis
    lines: Sequence[Line]
    bands: Sequence[Band] = ()
    levels: Sequence[float] = ()  # dotted horizontal lines
    flags: Sequence[Flag] = ()

    WIDTH: ClassVar[int] = 370
    HEIGHT: ClassVar[int] = 216
    LEFT: ClassVar[int] = 44
    RIGHT: ClassVar[int] = 352
    TOP: ClassVar[int] = 12
    BOTTOM: ClassVar[int] = 180
    LABEL: ClassVar[int] = 11  # the height of a line of text

    def across(self, value: float) -> float:
        return round(self.LEFT + self.x.share(value) * (self.RIGHT - self.LEFT), 1)

    def up(self, value: float) -> float:
        """What lies beyond the axis is drawn on its edge."""
        return round(self.BOTTOM - min(max(self.y.share(value), 0), 1) * (self.BOTTOM - self.TOP), 1)

    def _path(self, points: Sequence[tuple[float, float]]) -> str:
        return "M" + " ".join(f"{self.across(x):g},{self.up(y):g}" for x, y in points)

    def line_path(self, line: Line) -> str:
        parts = itertools.groupby(line.points, lambda point: math.isfinite(point[1]))
        return "".join(self._path(list(points)) for finite, points in parts if finite)

    def marks(self, line: Line) -> list[str]:
        """Return where the line's markers go, each as the start of a path."""
        return [self._path([point]) for point in line.points if math.isfinite(point[1])]

    def end_labels(self) -> list[tuple[float, float, str]]:
        """Place the stacks' numbers where their lines end. Lines that hide each other share a label."""
        ends = []
        for line in self.lines:
            finite = [point for point in line.points if math.isfinite(point[1])]
            if finite and line.style in ("marked", "unmarked"):
                ends.append((self.across(finite[-1][0]), self.up(finite[-1][1]), line.place + 1))
        groups: dict[tuple[float, float], list[int]] = {}
        for x, y, number in sorted(ends, key=lambda end: end[1]):
            near = (at for at in groups if abs(at[0] - x) < 3 * self.LABEL and y - at[1] < self.LABEL)
            groups.setdefault(next(near, (x, y)), []).append(number)
        labels = [(x, y, ", ".join(map(str, sorted(numbers)))) for (x, y), numbers in groups.items()]
        return labels if len(ends) > 1 else []

    def band_path(self, band: Band) -> str:
        paths = []
        for finite, points in itertools.groupby(band.points, lambda point: all(map(math.isfinite, point))):
            if finite:
                edges = list(points)
                outline = [*((x, low) for x, low, _ in edges), *((x, high) for x, _, high in reversed(edges))]
                paths.append(self._path(outline) + "z")
        return "".join(paths)
