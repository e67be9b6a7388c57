"""Curves of bandwidth and latency, as SVG."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from stackproof import units
from stackproof.judge.launches import REFERENCE
from stackproof.store import Json

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
MARKERS = "os^Dv<>P"


@dataclass(frozen=True)
class Chart:
    title: str
    uri: str
    rows: list[Json]
    has_reference: bool


def colour(place: int) -> str:
    return COLOURS[place % len(COLOURS)]


def _draw(rows: Sequence[Json], stacks: Sequence[str]) -> str:
    figure = Figure(figsize=(10.5, 3.2))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.16, top=0.95, wspace=0.2)
    bandwidth, latency = figure.subplots(1, 2)
    for place, stack in enumerate(stacks):
        for reference in (False, True):
            line = [row for row in rows if row["stack"] == stack and (row["check"] == REFERENCE) == reference]
            line.sort(key=lambda row: row["bytes"])
            sizes = [row["bytes"] for row in line]
            style: Json = {"color": colour(place), "marker": MARKERS[place % len(MARKERS)], "markersize": 3.5}
            style.update(linestyle="--" if reference else "-", linewidth=1.3)
            bandwidth.plot(sizes, [row["busbw_gb_s"] or 0 for row in line], **style)
            latency.plot(sizes, [row["time_us"] for row in line], **style)
            if line and "fastest_us" in line[0]:
                low, high = ([row[key] for row in line] for key in ("fastest_us", "slowest_us"))
                latency.fill_between(sizes, low, high, color=colour(place), alpha=0.12, linewidth=0)
    latency.set_yscale("log")
    latency.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    if latency.get_ylim()[1] < 20 * latency.get_ylim()[0]:
        latency.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
    latency.yaxis.set_minor_formatter(NullFormatter())
    bandwidth.set_ylim(bottom=0)
    for axes, label in ((bandwidth, "bus bandwidth (GB/s)"), (latency, "time per call (\u00b5s)")):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_locator(LogLocator(base=2, numticks=7))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: units.show_bytes(value)))
        axes.set(xlabel="message size", ylabel=label)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "stackproof"}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def charts(measurements: Sequence[Json], stacks: Sequence[str]) -> list[Chart]:
    """One per collective, type, mode and rank count. nccl-tests' curve joins the one that it corresponds to."""
    groups: dict[str, list[Json]] = defaultdict(list)
    for row in measurements:
        if row["bytes"] and row["check"] != "bench/ddp_step":
            name = row.get("collective") or row["check"].removeprefix("bench/")
            groups[f"{name}, {row['dtype']}, {row['mode']}, {row['ranks']} ranks"].append(row)
    return [
        Chart(title, _draw(rows, stacks), rows, any(row["check"] == REFERENCE for row in rows))
        for title, rows in groups.items()
    ]
