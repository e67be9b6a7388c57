"""The site's front page: every run with its verdicts, and trends per host and stack."""

import math
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from stackproof.publish.entry import Entry, StackEntry
from stackproof.report.render import html, scales
from stackproof.report.render.drawing import Flag, Line, Panel
from stackproof.system import units

STACKS_PER_CHART = 12
DAY_S = 86400
Figure = Callable[[StackEntry], float | None]


@dataclass(frozen=True)
class HostChange:
    """What was different in one run of a host from the runs before it, other than its stacks."""

    letter: str
    entry: Entry
    text: str


@dataclass(frozen=True)
class Trends:
    """The panels of some stacks on one host."""

    title: str
    stacks: list[str]
    panels: list[Panel]
    changes: list[HostChange]


def _when(entry: Entry) -> float:
    return datetime.fromisoformat(entry.started).timestamp()


def _changes(entries: Sequence[Entry]) -> list[HostChange]:
    """List when a host's driver, kernel or stackproof changed. A run that recorded no version is no change."""
    changes: list[HostChange] = []
    known: dict[str, str] = {}
    for entry in entries:
        versions = {"driver": entry.driver, "kernel": entry.kernel, "stackproof": entry.stackproof_version}
        now = {name: version for name, version in versions.items() if version}
        changed = [
            f"{name} {known[name]} \u2192 {now[name]}" for name in now if known.get(name, now[name]) != now[name]
        ]
        if changed:
            letter = string.ascii_uppercase[len(changes) % len(string.ascii_uppercase)]
            changes.append(HostChange(letter, entry, "; ".join(changed)))
        known |= now
    return changes


def _dates(entries: Sequence[Entry]) -> scales.Axis:
    times = [_when(entry) for entry in entries]
    span = max(times) - min(times)
    margin = span / 16 or DAY_S
    form = "%H:%M" if 0 < span < DAY_S else "%b %d" if span < 300 * DAY_S else "%b %Y"
    ticks = {f"{datetime.fromtimestamp(time, UTC):{form}}": time for time in reversed(times)}
    ordered = sorted((time, text) for text, time in ticks.items())
    return scales.apart(scales.Axis("UTC", min(times) - margin, max(times) + margin, ordered))


def _all_reduce_figures(stacks: Sequence[StackEntry], setting: str) -> dict[str, Figure]:
    """Only like is drawn with like: one setting, at the sizes that the most runs have."""
    seen = Counter(size for stack in stacks if stack.setting == setting for size in stack.all_reduce)
    common = [size for size, count in seen.items() if count == max(seen.values())]
    small, large = min(common), max(common)

    def at(stack: StackEntry, size: int) -> tuple[float | None, float | None]:
        return stack.all_reduce[size] if stack.setting == setting and size in stack.all_reduce else (None, None)

    return {
        f"Bus bandwidth (GB/s) at {units.show_bytes(large)}": lambda stack: at(stack, large)[1],
        f"Time (\u00b5s) at {units.show_bytes(small)}": lambda stack: at(stack, small)[0],
    }


def _lines(entries: Sequence[Entry], names: Sequence[str], figure: Figure, places: dict[str, int]) -> list[Line]:
    points = defaultdict(list)
    for entry in entries:
        for stack in entry.stacks:
            value = figure(stack) if stack.name in names else None
            if value is not None and math.isfinite(value):
                points[stack.name].append((_when(entry), value))
    return [Line(places[name], of_stack) for name, of_stack in points.items()]


def _trends(title: str, entries: Sequence[Entry], names: Sequence[str], places: dict[str, int]) -> Trends:
    stacks = [stack for entry in entries for stack in entry.stacks if stack.name in names]
    figures: dict[str, Figure] = {}
    if latest := next((stack.setting for stack in reversed(stacks) if stack.setting and stack.all_reduce), None):
        figures = _all_reduce_figures(stacks, latest)
        title += f"; all-reduce on {latest}"
    figures["Start-up (s)"] = lambda stack: stack.startup_s
    changes = _changes(entries)
    flags = [Flag(_when(change.entry), change.letter) for change in changes]
    panels = []
    for label, figure in figures.items():
        if lines := _lines(entries, names, figure, places):
            up = scales.from_zero(label, (value for line in lines for _, value in line.points))
            panels.append(Panel(f"{label} over time", _dates(entries), up, lines, flags=flags))
    return Trends(title, sorted(names, key=places.__getitem__), panels, changes)


def _host_trends(title: str, entries: Sequence[Entry], places: dict[str, int]) -> Iterator[Trends]:
    """Make a host's charts. The stacks that ran most recently come first."""
    names = list(dict.fromkeys(stack.name for entry in reversed(entries) for stack in entry.stacks))
    for start in range(0, len(names), STACKS_PER_CHART):
        in_chart = names[start : start + STACKS_PER_CHART]
        yield _trends(f"{title}, more stacks" if start else title, entries, in_chart, places)


def render(entries: Sequence[Entry]) -> str:
    """Return the front page, given the runs from the oldest to the newest."""
    by_host: dict[str, list[Entry]] = defaultdict(list)
    places: dict[str, int] = {}
    for entry in entries:
        if entry.has_trends:
            by_host[f"{entry.host}, {entry.hardware}"].append(entry)
            for stack in entry.stacks:
                places.setdefault(stack.name, len(places))
    hosts = [
        trends for title in sorted(by_host) for trends in _host_trends(title, by_host[title], places) if trends.panels
    ]
    return html.environment().get_template("site.html").render(entries=entries[::-1], hosts=hosts, places=places)
