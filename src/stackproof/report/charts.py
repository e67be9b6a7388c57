"""Bandwidth, latency and the ratio to the baseline against size, and start-up time by phase."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.colors import LinearSegmentedColormap

from stackproof.judge import traits
from stackproof.judge.enums import Change
from stackproof.report import drawing, palette, wording
from stackproof.report.summary import Measurement, Summary
from stackproof.store import Manifest
from stackproof.system import units
from stackproof_suites.protocol import Phase, Timing

MOST_LINES = 7  # more stacks than this are drawn faintly, and their ratios as a map
_RATIO_COLOURS = LinearSegmentedColormap.from_list("ratio", ["#1f83c6", "#80808026", "#c62f1f"])
_WIDEST_RATIO = 2.0


class Setting(NamedTuple):
    """What the curves of one chart have in common."""

    collective: str
    dtype: str
    mode: str
    ranks: int
    nodes: int


KEYS = list(Setting._fields)


@dataclass(frozen=True)
class Chart:
    """The panels of one setting."""

    title: str
    panels: list[Markup]
    stacks: list[str]  # those that stand out
    faint: int  # how many do not
    has_reference: bool
    mapped: bool  # the ratios are a map, and not lines


def _style(place: int, bold: bool) -> dict[str, Any]:
    if not bold:
        return {"color": palette.colour(place), "linewidth": 0.6, "alpha": 0.35}
    marker = palette.MARKERS[place % len(palette.MARKERS)]
    return {"color": palette.colour(place), "marker": marker, "markersize": 3, "linewidth": 1.3, "zorder": 3}


def _curves(rows: pd.DataFrame, places: dict[str, int], bold: Sequence[str], column: str, label: str) -> Markup:
    axes = drawing.panel()
    for (stack, _), line in rows.groupby(["stack", "check"], sort=False):
        style = _style(places[str(stack)], stack in bold)
        axes.plot(line["bytes"], line[column], linestyle="--" if line["reference"].any() else "-", **style)
        if stack in bold:
            ends = [line["low"], line["high"]]
            if column != "time_us":  # a bandwidth falls as the time grows
                ends = [line[column] * line["time_us"] / end for end in ends]
            axes.fill_between(line["bytes"], ends[0], ends[1], color=style["color"], alpha=0.16, linewidth=0)
    drawing.sizes_across(axes, sorted(set(rows["bytes"])))
    if column == "time_us":
        drawing.log_upward(axes)
    else:
        axes.set_ylim(bottom=0)
    axes.set_ylabel(label)
    return drawing.svg(axes, f"{label} against message size")


def _ratio_lines(ratios: pd.DataFrame, places: dict[str, int], threshold: float) -> Markup:
    axes = drawing.panel()
    axes.axhline(1, color=drawing.INK, linewidth=0.7)
    for level in (1 + threshold, 1 / (1 + threshold)):
        axes.axhline(level, color=drawing.INK, linewidth=0.7, linestyle=":")
    for stack, line in ratios.groupby("stack", sort=False):
        style = _style(places[str(stack)], True)
        axes.plot(line["bytes"], line["ratio"], **style)
        axes.fill_between(line["bytes"], line["low"], line["high"], color=style["color"], alpha=0.16, linewidth=0)
    drawing.sizes_across(axes, sorted(set(ratios["bytes"])))
    low = min(ratios["ratio"].min(), 1 - 2 * threshold)
    high = max(ratios["ratio"].max(), 1 + 2 * threshold)
    axes.set_ylim(max(low - 0.3 * (high - low), 0), high + 0.3 * (high - low))
    axes.set_ylabel("time / baseline's (higher is slower)")
    return drawing.svg(axes, "Time relative to the baseline against message size")


def _ratio_map(ratios: pd.DataFrame, places: dict[str, int], threshold: float) -> Markup:
    table = ratios.assign(place=ratios["stack"].map(places)).pivot_table("ratio", "place", "bytes")
    axes = drawing.panel(max(2.9, 0.125 * len(table) + 0.6), left=0.13)
    # Within the threshold a cell is plain, so that only what counts has a colour.
    logs = np.log(table.to_numpy())
    logs[abs(logs) < np.log1p(threshold)] = 0
    limit = np.log(_WIDEST_RATIO)
    shown = np.sign(logs) * np.sqrt(abs(logs) / limit)
    axes.imshow(shown, cmap=_RATIO_COLOURS, vmin=-1, vmax=1, aspect="auto", interpolation="none")
    rows, columns = np.nonzero(logs > 0)
    axes.plot(columns, rows, "+", color="#000000", markersize=3, markeredgewidth=0.6)
    axes.set_yticks(range(len(table)), [str(place + 1) for place in table.index], fontsize=7)
    ticks = range(0, len(table.columns), math.ceil(len(table.columns) / drawing.MOST_TICKS))
    axes.set_xticks(ticks, [units.show_bytes(int(table.columns[tick])) for tick in ticks])
    axes.set(xlabel="message size", ylabel="stack")
    return drawing.svg(axes, "Time relative to the baseline, by stack and message size")


def _places(summary: Summary) -> dict[str, int]:
    return {stack.name: place for place, stack in enumerate(summary.stacks)}


def _point(row: Measurement, timing: Timing) -> dict[str, object]:
    low, high = row.interval_us or (row.fastest_us, row.slowest_us)
    return row.model_dump(include={"stack", "check", "bytes", "time_us", "busbw_gb_s", *KEYS}) | {
        "collective": row.collective or traits.short_name(row.check),
        "reference": timing is Timing.REFERENCE,
        "low": low,
        "high": high,
    }


def _sweeps(summary: Summary, manifest: Manifest) -> pd.DataFrame:
    """A row for each point of each curve."""
    points = []
    for row in summary.measurements:
        timing = traits.of(manifest, row.check).timing
        if row.bytes and timing is not Timing.WHOLE:
            points.append(_point(row, timing))
    if not points:
        return pd.DataFrame()
    frame = pd.DataFrame(points).astype({"busbw_gb_s": float, "low": float, "high": float})
    # An imported log may hold several launches, a row each.
    return frame.groupby([*KEYS, "stack", "check", "bytes"], sort=False, as_index=False).median(numeric_only=True)


def _ratios(summary: Summary, setting: Setting) -> pd.DataFrame | None:
    """A row for each stack and size that was compared in this setting."""
    points = []
    for row in summary.comparisons:
        own = (traits.short_name(row.check), row.dtype, row.mode, row.ranks, row.nodes)
        if own == setting and row.bytes_from == row.bytes_to:
            low, high = row.interval or (math.nan, math.nan)
            points.append({"stack": row.stack, "bytes": row.bytes_to, "ratio": row.ratio, "low": low, "high": high})
    return pd.DataFrame(points).sort_values("bytes", kind="stable") if points else None


def _standing_out(summary: Summary, present: list[str], collective: str) -> list[str]:
    """Of many stacks, the first and those that are slower."""
    if len(present) <= MOST_LINES:
        return present
    worse = [row for row in summary.comparisons if row.change is Change.WORSE]
    slower = {row.stack for row in worse if traits.short_name(row.check) == collective}
    return [present[0], *(name for name in present[1:] if name in slower)][:MOST_LINES]


def _chart(summary: Summary, setting: Setting, rows: pd.DataFrame, threshold: float) -> Chart:
    places = _places(summary)
    present = sorted(set(rows["stack"]), key=places.__getitem__)
    bold = _standing_out(summary, present, setting.collective)
    panels = [
        _curves(rows, places, bold, "busbw_gb_s", "bus bandwidth (GB/s)"),
        _curves(rows, places, bold, "time_us", "time per call (\u00b5s)"),
    ]
    mapped = len(present) > MOST_LINES
    ratios = _ratios(summary, setting)
    if ratios is not None:
        draw = _ratio_map if mapped else _ratio_lines
        panels.append(draw(ratios, places, threshold))
    title = f"{setting.collective}, {setting.dtype}, {setting.mode}, {wording.ranks(setting.ranks, setting.nodes)}"
    return Chart(title, panels, bold, len(present) - len(bold), bool(rows["reference"].any()), mapped)


def curves(summary: Summary, manifest: Manifest) -> list[Chart]:
    """One per collective, type, mode and rank count. nccl-tests' curve joins the one that it corresponds to."""
    frame = _sweeps(summary, manifest)
    if frame.empty:
        return []
    # The widest launches first. Of the narrower ones only the main benchmark's first setting is drawn.
    widest = frame["nodes"].max()
    main = traits.short_name(traits.main_benchmark(manifest) or "")
    frame = frame[(frame["nodes"] == widest) | (frame["collective"] == main)]
    first = frame.iloc[0]
    charts = []
    for key, rows in frame.sort_values("nodes", ascending=False, kind="stable").groupby(KEYS, sort=False):
        setting = Setting._make(key)
        if setting.nodes == widest or (setting.dtype, setting.mode) == (first["dtype"], first["mode"]):
            charts.append(_chart(summary, setting, rows.sort_values("bytes", kind="stable"), manifest.threshold))
    return charts


def _against_nodes(frame: pd.DataFrame, places: dict[str, int], size: int, column: str, label: str) -> Markup:
    axes = drawing.panel()
    for stack, line in frame[frame["bytes"] == size].sort_values("nodes").groupby("stack"):
        axes.plot(line["nodes"], line[column], **_style(places[str(stack)], True))
    counts = sorted(set(frame["nodes"]))
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, list(map(str, counts)))
    axes.minorticks_off()
    axes.set(xlabel="nodes", ylabel=f"{label} at {units.show_bytes(size)}", ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.grid()
    return drawing.svg(axes, f"{label} against the number of nodes")


def scaling(summary: Summary, manifest: Manifest) -> list[Markup]:
    """The main benchmark against the number of nodes, at the largest size that every count has and at the smallest."""
    check = traits.main_benchmark(manifest)
    rows = [row for row in summary.measurements if row.check == check and row.launches]
    if len({row.nodes for row in rows}) < 2:
        return []
    frame = pd.DataFrame([row.model_dump() for row in rows if (row.dtype, row.mode) == (rows[0].dtype, rows[0].mode)])
    frame = frame[frame["ranks"] == frame.groupby("nodes")["ranks"].transform("max")]
    places = _places(summary)
    largest = frame.groupby("nodes")["bytes"].max().min()
    return [
        _against_nodes(frame, places, largest, "busbw_gb_s", "bus bandwidth (GB/s)"),
        _against_nodes(frame, places, frame["bytes"].min(), "time_us", "time (\u00b5s)"),
    ]


def startups(summary: Summary, manifest: Manifest) -> Markup | None:
    """A bar for each stack's plain start, divided into its phases."""
    start = traits.plain_start(manifest)
    timed = {check.stack: check.phases_s for check in summary.checks if check.check == start and check.phases_s}
    if not timed:
        return None
    shown = (Phase.RENDEZVOUS, Phase.FIRST_COLLECTIVE, Phase.TEARDOWN)
    table = pd.DataFrame({phase.value: [each[phase] for each in timed.values()] for phase in shown})
    scale, unit = (1, "s") if table.sum(axis=1).max() > 2 else (1000, "ms")
    axes = drawing.panel(0.7 + min(0.3, 4.5 / len(table)) * len(table), left=0.13)
    starts = table.cumsum(axis=1) - table
    for phase in map(str, shown):
        axes.barh(
            range(len(table)),
            table[phase] * scale,
            left=starts[phase] * scale,
            height=0.7,
            linewidth=0.3,
            color=palette.PHASES[phase],
            edgecolor=drawing.INK,
        )
    places = _places(summary)
    axes.set_yticks(range(len(table)), [str(places[name] + 1) for name in timed], fontsize=8)
    axes.set_ylim(len(table) - 0.4, -0.6)
    axes.set(xlabel=f"median time ({unit})", ylabel="stack")
    return drawing.svg(axes, "Start-up time by phase")
