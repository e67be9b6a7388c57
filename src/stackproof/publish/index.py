"""The site's front page: every run with its verdicts, and trends per host and stack."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd
from markupsafe import Markup
from matplotlib import dates

from stackproof.report import drawing, html, palette
from stackproof.store import Json
from stackproof.system import units

STACKS_PER_CHART = 12


def _trend(points: pd.DataFrame, column: str, label: str, places: dict[str, int]) -> Markup:
    axes = drawing.panel()
    for name, line in points.dropna(subset=column).groupby("name", sort=False):
        place = places[str(name)]
        marker = palette.MARKERS[place % len(palette.MARKERS)]
        axes.plot(line["started"], line[column], color=palette.colour(place), marker=marker, markersize=4)
    first, last = points["started"].min(), points["started"].max()
    margin = (last - first) / 20 if last > first else pd.Timedelta(days=2)
    axes.set_xlim(first - margin, last + margin)
    locator = dates.AutoDateLocator(minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    axes.set_ylim(0, 1.15 * points[column].max())
    axes.set_ylabel(label)
    axes.grid()
    return drawing.svg(axes, f"{label} over time")


def _charts(title: str, runs: pd.DataFrame, places: dict[str, int]) -> Json:
    columns = {"start-up (s)": runs["startup_s"]}
    # Only like is drawn with like: the latest setting, at the sizes that the most runs have.
    if setting := next(filter(None, runs["setting"][::-1]), None):
        curves: list[Json] = [
            curve if own == setting else {} for curve, own in zip(runs["all_reduce"], runs["setting"], strict=True)
        ]
        seen = Counter(size for curve in curves for size in curve)
        common = sorted((size for size in seen if seen[size] == max(seen.values())), key=int)
        for size, part, what in ((common[0], 0, "time (\u00b5s)"), (common[-1], 1, "bus bandwidth (GB/s)")):
            values = [curve[size][part] if size in curve else None for curve in curves]
            columns = {f"{what} at {units.show_bytes(int(size))}": pd.Series(values, runs.index), **columns}
        title += f"; all-reduce on {setting}"
    points = runs.assign(**{label: values.astype(float) for label, values in columns.items()})
    panels = [_trend(points, label, label, places) for label in columns if points[label].notna().any()]
    return {"title": title, "stacks": sorted(set(runs["name"]), key=places.__getitem__), "panels": panels}


def _host(title: str, runs: pd.DataFrame, places: dict[str, int]) -> Iterator[Json]:
    """The stacks that ran most recently come first."""
    names = list(dict.fromkeys(runs["name"][::-1]))
    for start in range(0, len(names), STACKS_PER_CHART):
        own = runs[runs["name"].isin(names[start : start + STACKS_PER_CHART])]
        yield _charts(title + ", more stacks" * bool(start), own, places)


def render(entries: Sequence[Json]) -> str:
    rows = [
        stack | {"where": f"{entry['host']}, {entry['hardware']}", "started": entry["started"]}
        for entry in entries
        if entry["kind"] == "matrix"
        for stack in entry["stacks"]
    ]
    places = {name: place for place, name in enumerate(dict.fromkeys(row["name"] for row in rows))}
    hosts = []
    if rows:
        frame = pd.DataFrame(rows).assign(started=lambda f: pd.to_datetime(f["started"], utc=True, format="ISO8601"))
        with drawing.styled():
            hosts = [each for title, runs in frame.groupby("where") for each in _host(str(title), runs, places)]
    hosts = [host for host in hosts if host["panels"]]
    return html.environment().get_template("site.html").render(entries=entries[::-1], hosts=hosts, places=places)
