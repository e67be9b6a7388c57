"""Bandwidth, latency and the ratio to the baseline against size, and start-up time by phase."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.colors import LinearSegmentedColormap

from stackproof.judge.launches import REFERENCE
from stackproof.report import drawing, palette
from stackproof.store import Json
from stackproof.system import units

MOST_LINES = 7  # more stacks than this are drawn faintly, and their ratios as a map
KEYS = ["collective", "dtype", "mode", "ranks", "nodes"]
_RATIO_COLOURS = LinearSegmentedColormap.from_list("ratio", ["#1f83c6", "#80808026", "#c62f1f"])
_WIDEST_RATIO = 2.0


@dataclass(frozen=True)
class Chart:
    title: str
    panels: list[Markup]
    stacks: list[str]  # those that stand out
    faint: int
    has_reference: bool
    mapped: bool


def _style(place: int, bold: bool) -> dict[str, Any]:
    if not bold:
        return {"color": palette.colour(place), "linewidth": 0.6, "alpha": 0.35}
    marker = palette.MARKERS[place % len(palette.MARKERS)]
    return {"color": palette.colour(place), "marker": marker, "markersize": 3, "linewidth": 1.3, "zorder": 3}


def _curves(rows: pd.DataFrame, places: dict[str, int], bold: Sequence[str], column: str, label: str) -> Markup:
    axes = drawing.panel()
    for (stack, check), line in rows.groupby(["stack", "check"], sort=False):
        style = _style(places[str(stack)], stack in bold)
        axes.plot(line["bytes"], line[column], linestyle="--" if check == REFERENCE else "-", **style)
        if stack in bold:
            ends = [
                line[end] if column == "time_us" else line[column] * line["time_us"] / line[end]
                for end in ("low", "high")
            ]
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
    low, high = min(ratios["ratio"].min(), 1 - 2 * threshold), max(ratios["ratio"].max(), 1 + 2 * threshold)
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
    ticks = range(0, len(table.columns), -(len(table.columns) // -5))
    axes.set_xticks(ticks, [units.show_bytes(int(table.columns[tick])) for tick in ticks])
    axes.set(xlabel="message size", ylabel="stack")
    return drawing.svg(axes, "Time relative to the baseline, by stack and message size")


def _with_ends(rows: Sequence[Json], key: str) -> pd.DataFrame:
    ends: list[Any] = [row.get(key) or (row.get("fastest_us"), row.get("slowest_us")) for row in rows]
    frame = pd.DataFrame(rows).assign(low=[end[0] for end in ends], high=[end[1] for end in ends])
    named = frame["check"].str.removeprefix("bench/")
    frame["collective"] = frame["collective"].fillna(named) if "collective" in frame else named
    return frame.astype({"low": float, "high": float})


def curves(summary: Json, threshold: float) -> list[Chart]:
    """One per collective, type, mode and rank count. nccl-tests' curve joins the one that it corresponds to."""
    places = {stack["name"]: place for place, stack in enumerate(summary["stacks"])}
    swept = [row for row in summary["measurements"] if row["bytes"] and row["check"] != "bench/ddp_step"]
    if not swept:
        return []
    frame = _with_ends(swept, "interval_us").astype({"busbw_gb_s": float})
    # An imported log may hold several launches, a row each.
    frame = frame.groupby([*KEYS, "stack", "check", "bytes"], sort=False, as_index=False).median(numeric_only=True)
    single = [
        row | {"bytes": row["bytes_to"]} for row in summary["comparisons"] if row["bytes_from"] == row["bytes_to"]
    ]
    compared = dict(iter(_with_ends(single, "interval").sort_values("bytes").groupby(KEYS))) if single else {}
    worse = {(row["stack"], row["check"]) for row in summary["comparisons"] if row["change"] == "worse"}
    found = []
    # The widest launches first. Of the narrower ones only all-reduce is drawn; the CSV has the rest.
    frame = frame[(frame["nodes"] == frame["nodes"].max()) | (frame["collective"] == "all_reduce")]
    for key, rows in frame.sort_values("nodes", ascending=False, kind="stable").groupby(KEYS, sort=False):
        if key[4] != frame["nodes"].max() and key[1:3] != tuple(frame.iloc[0][KEYS[1:3]]):
            continue
        rows = rows.sort_values("bytes", kind="stable")
        bold = present = sorted(set(rows["stack"]), key=places.__getitem__)
        if len(present) > MOST_LINES:
            bold = [present[0], *(name for name in present[1:] if (name, f"bench/{key[0]}") in worse)][:MOST_LINES]
        panels = [
            _curves(rows, places, bold, "busbw_gb_s", "bus bandwidth (GB/s)"),
            _curves(rows, places, bold, "time_us", "time per call (\u00b5s)"),
        ]
        mapped = len(present) > MOST_LINES
        if key in compared:
            panels.append((_ratio_map if mapped else _ratio_lines)(compared[key], places, threshold))
        reference = bool((rows["check"] == REFERENCE).any())
        found.append(
            Chart(
                "{}, {}, {}, {} ranks".format(*key) + f" on {key[4]} nodes" * (key[4] != 1),
                panels,
                bold,
                len(present) - len(bold),
                reference,
                mapped,
            )
        )
    return found


def scaling(summary: Json) -> list[Markup]:
    """All-reduce against the number of nodes, at the smallest and the largest size that every count has."""
    places = {stack["name"]: place for place, stack in enumerate(summary["stacks"])}
    rows = [row for row in summary["measurements"] if row["check"] == "bench/all_reduce" and "launches" in row]
    if len({row["nodes"] for row in rows}) < 2:
        return []
    frame = pd.DataFrame(rows)
    frame = frame[(frame["dtype"] == rows[0]["dtype"]) & (frame["mode"] == rows[0]["mode"])]
    frame = frame[frame["ranks"] == frame.groupby("nodes")["ranks"].transform("max")]
    counts, panels = sorted(set(frame["nodes"])), []
    ends = (
        (frame.groupby("nodes")["bytes"].max().min(), "busbw_gb_s", "bus bandwidth (GB/s)"),
        (frame["bytes"].min(), "time_us", "time (\u00b5s)"),
    )
    for size, column, label in ends:
        axes = drawing.panel()
        for stack, line in frame[frame["bytes"] == size].sort_values("nodes").groupby("stack"):
            axes.plot(line["nodes"], line[column], **_style(places[str(stack)], True))
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, list(map(str, counts)))
        axes.minorticks_off()
        axes.set(xlabel="nodes", ylabel=f"{label} at {units.show_bytes(size)}", ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.grid()
        panels.append(drawing.svg(axes, f"{label} against the number of nodes"))
    return panels


def startups(summary: Json) -> Markup | None:
    places = {stack["name"]: place for place, stack in enumerate(summary["stacks"])}
    timed = {c["stack"]: c["phases_s"] for c in summary["checks"] if c["check"] == "init/startup" and c["phases_s"]}
    if not timed:
        return None
    table = pd.DataFrame(timed).T.drop(columns=["import", "work"])
    scale, unit = (1, "s") if table.sum(axis=1).max() > 2 else (1000, "ms")
    axes = drawing.panel(0.7 + min(0.3, 4.5 / len(table)) * len(table), left=0.13)
    starts = table.cumsum(axis=1) - table
    for phase in table:
        bars: Json = {"left": starts[phase] * scale, "color": palette.PHASES[str(phase)], "edgecolor": drawing.INK}
        axes.barh(range(len(table)), table[phase] * scale, height=0.7, linewidth=0.3, **bars)
    axes.set_yticks(range(len(table)), [str(places[name] + 1) for name in table.index], fontsize=8)
    axes.set_ylim(len(table) - 0.4, -0.6)
    axes.set(xlabel=f"median time ({unit})", ylabel="stack")
    return drawing.svg(axes, "Start-up time by phase")
