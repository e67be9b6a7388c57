"""The site's front page: every run with its verdicts, and trends per host and stack."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
from markupsafe import Markup
from matplotlib import dates

from stackproof.publish.entry import Entry
from stackproof.report import drawing, html, palette
from stackproof.system import units

STACKS_PER_CHART = 12


@dataclass(frozen=True)
class Trends:
    """The panels of some stacks on one host."""

    title: str
    stacks: list[str]
    panels: list[Markup]


def _trend(points: pd.DataFrame, label: str, places: dict[str, int]) -> Markup:
    axes = drawing.panel()
    for name, line in points.dropna(subset=label).groupby("name", sort=False):
        place = places[str(name)]
        marker = palette.MARKERS[place % len(palette.MARKERS)]
        axes.plot(line["started"], line[label], color=palette.colour(place), marker=marker, markersize=4)
    first = points["started"].min()
    last = points["started"].max()
    margin = (last - first) / 20 if last > first else pd.Timedelta(days=2)
    axes.set_xlim(first - margin, last + margin)
    locator = dates.AutoDateLocator(minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    axes.set_ylim(0, 1.15 * points[label].max())
    axes.set_ylabel(label)
    axes.grid()
    return drawing.svg(axes, f"{label} over time")


def _all_reduce_columns(runs: pd.DataFrame, setting: str) -> dict[str, list[float | None]]:
    """Only like is drawn with like: one setting, at the sizes that the most runs have."""
    curves: list[dict[int, tuple[float, float | None]]] = [
        curve if own == setting else {} for curve, own in zip(runs["all_reduce"], runs["setting"], strict=True)
    ]
    seen = Counter(size for curve in curves for size in curve)
    common = [size for size, count in seen.items() if count == max(seen.values())]
    small = min(common)
    large = max(common)
    missing = (None, None)
    return {
        f"bus bandwidth (GB/s) at {units.show_bytes(large)}": [curve.get(large, missing)[1] for curve in curves],
        f"time (\u00b5s) at {units.show_bytes(small)}": [curve.get(small, missing)[0] for curve in curves],
    }


def _trends(title: str, runs: pd.DataFrame, places: dict[str, int]) -> Trends:
    columns = {}
    settings = runs["setting"].dropna()
    if not settings.empty:
        latest = settings.iloc[-1]
        columns = _all_reduce_columns(runs, latest)
        title += f"; all-reduce on {latest}"
    columns["start-up (s)"] = list(runs["startup_s"])
    points = runs.assign(**{label: pd.Series(values, runs.index, dtype=float) for label, values in columns.items()})
    panels = [_trend(points, label, places) for label in columns if points[label].notna().any()]
    return Trends(title, sorted(set(runs["name"]), key=places.__getitem__), panels)


def _of_host(title: str, runs: pd.DataFrame, places: dict[str, int]) -> Iterator[Trends]:
    """The stacks that ran most recently come first."""
    names = list(dict.fromkeys(runs["name"][::-1]))
    for start in range(0, len(names), STACKS_PER_CHART):
        own = runs[runs["name"].isin(names[start : start + STACKS_PER_CHART])]
        yield _trends(f"{title}, more stacks" if start else title, own, places)


def render(entries: Sequence[Entry]) -> str:
    """The front page, given the runs from the oldest to the newest."""
    rows = [
        stack.model_dump() | {"where": f"{entry.host}, {entry.hardware}", "started": entry.started}
        for entry in entries
        if entry.has_trends
        for stack in entry.stacks
    ]
    places = {name: place for place, name in enumerate(dict.fromkeys(row["name"] for row in rows))}
    hosts: list[Trends] = []
    if rows:
        frame = pd.DataFrame(rows)
        frame["started"] = pd.to_datetime(frame["started"], utc=True, format="ISO8601")
        with drawing.styled():
            for title, runs in frame.groupby("where"):
                hosts += [trends for trends in _of_host(str(title), runs, places) if trends.panels]
    return html.environment().get_template("site.html").render(entries=entries[::-1], hosts=hosts, places=places)
