"""What all charts share: a panel, its axes, and SVG that takes the page's text colour."""

import io
import math
import re
from contextlib import AbstractContextManager
from typing import Any, cast

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from stackproof.system import units

INK = "#010203"  # a stand-in that becomes currentColor, so that one chart serves light mode, dark mode and print
MOST_TICKS = 5
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "stackproof",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.15,
    **dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), INK
    ),
}


def styled() -> AbstractContextManager[None]:
    return matplotlib.rc_context(STYLE)


def panel(height: float = 2.9, left: float = 0.2) -> Axes:
    figure = Figure(figsize=(3.9, height))
    figure.subplots_adjust(left=left, right=0.95, bottom=0.45 / height, top=1 - 0.1 / height)
    return figure.subplots()


def sizes_across(axes: Axes, sizes: list[int]) -> None:
    """Put message sizes on the x axis."""
    axes.set_xscale("log", base=2)
    ticks = sizes[:: math.ceil(len(sizes) / MOST_TICKS)]
    axes.set_xticks(ticks, [units.show_bytes(size) for size in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("message size")
    axes.grid()


def log_upward(axes: Axes) -> None:
    """Make the y axis logarithmic, with plain numbers."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 30 * low else (1, 1.5, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value / 1000:g}k" if value >= 10000 else f"{value:g}")
    )
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_minor_locator(NullLocator())


def svg(axes: Axes, label: str) -> Markup:
    """The panel as an element of the page."""
    text = io.StringIO()
    cast(Figure, axes.figure).savefig(
        text, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    body = text.getvalue().partition("<svg")[2]
    view = re.findall(r'viewBox="[^"]*"', body)[0]
    # Group ids would repeat across the page, and fonts are the page's own.
    body = re.sub(r'(?<=<g) id="[^"]*"|<style.*?</style>|, sans-serif', "", body.partition(">")[2], flags=re.DOTALL)
    body = re.sub(
        r"font(?:-family)?: (\d[\d.]*px )?'DejaVu Sans'[^;\"]*", lambda m: f"font-size: {m[1] or '9px'}", body
    )
    body = re.sub(r"\s+", " ", re.sub(r"(\.\d\d)\d{3,}", r"\1", body)).replace(INK, "currentColor")
    return Markup('<svg role="img" aria-label="{}" ').format(label) + Markup(f"{view}>{body}")
