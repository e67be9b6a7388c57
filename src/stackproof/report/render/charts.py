"""Bandwidth, latency and the ratio to the baseline against size, and against the number of nodes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stackproof.judge import traits
from stackproof.judge.compare import Series, preference
from stackproof.judge.enums import Change
from stackproof.report import phrases
from stackproof.report.figures.overview import median_speed
from stackproof.report.render import scales
from stackproof.report.render.drawing import Band, Line, Panel
from stackproof.report.summary import Comparison, Measurement, Summary
from stackproof.store import Manifest
from stackproof.system import units
from stackproof_suites.protocol import Timing

MOST_LINES = 7  # more stacks than this are drawn faintly, but for the first and those that are slower
BANDWIDTH = "Bus bandwidth (GB/s)"
TIME = "Time per call (\u00b5s)"


class Setting(NamedTuple):
    """What the curves of one chart have in common."""

    collective: str
    dtype: str | None
    mode: str
    ranks: int
    nodes: int


class Point(NamedTuple):
    """One size of a curve, with the ends of its band in time. They are NaN where it has none."""

    size: int
    time_us: float
    busbw_gb_s: float
    low_us: float
    high_us: float


class Curve(NamedTuple):
    stack: str
    reference: bool  # the curve is that of nccl-tests in this stack
    points: list[Point]


@dataclass(frozen=True)
class Chart:
    """The panels of one setting."""

    title: str
    panels: list[Panel]
    stacks: list[str]  # the stacks that are drawn boldly
    faint: int  # how many do not
    has_reference: bool
    has_ratios: bool


def _places(summary: Summary) -> dict[str, int]:
    return {stack.name: place for place, stack in enumerate(summary.stacks)}


def _point(rows: Sequence[Measurement]) -> Point:
    first, speed = rows[0], median_speed(rows)
    low, high = first.interval_us or (first.fastest_us or math.nan, first.slowest_us or math.nan)
    return Point(first.bytes, speed.time_us, math.nan if speed.busbw_gb_s is None else speed.busbw_gb_s, low, high)


def _sweeps(summary: Summary, manifest: Manifest) -> dict[Setting, list[Curve]]:
    """nccl-tests' curve joins the one that it corresponds to."""
    rows: dict[tuple[Setting, str, str], dict[int, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for row in summary.measurements:
        if row.bytes and traits.of(manifest, row.check).timing is not Timing.WHOLE:
            setting = Setting(row.collective or traits.short_name(row.check), row.dtype, row.mode, row.ranks, row.nodes)
            rows[setting, row.stack, row.check][row.bytes].append(row)
    by_setting: dict[Setting, list[Curve]] = defaultdict(list)
    for (setting, stack, check), by_size in rows.items():
        reference = traits.of(manifest, check).timing is Timing.REFERENCE
        by_setting[setting].append(Curve(stack, reference, [_point(by_size[size]) for size in sorted(by_size)]))
    return by_setting


def _ratios(summary: Summary) -> dict[Setting, dict[str, list[Comparison]]]:
    """Return the comparisons of single sizes, by setting and stack."""
    by_setting: dict[Setting, dict[str, list[Comparison]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(summary.comparisons, key=lambda row: row.bytes_to):
        if row.bytes_from == row.bytes_to:
            setting = Setting(traits.short_name(row.check), row.dtype, row.mode, row.ranks, row.nodes)
            by_setting[setting][row.stack].append(row)
    return by_setting


def _standing_out(summary: Summary, present: list[str], collective: str) -> list[str]:
    """Choose the stacks to draw boldly. Of many, they are the first, the advised one and those that are slower."""
    if len(present) <= MOST_LINES:
        return present
    worse = [row for row in summary.comparisons if row.change is Change.WORSE]
    slower = {row.stack for row in worse if traits.short_name(row.check) == collective}
    chosen = [present[0], summary.newest_safe, *(name for name in present if name in slower)]
    return [name for name in present if name in list(dict.fromkeys(chosen))[:MOST_LINES]]


def _ys(lines: Sequence[Line], bands: Sequence[Band]) -> list[float]:
    """Return every value that an axis must hold, so that no band is cut."""
    values = [y for line in lines for _, y in line.points]
    values += [y for band in bands for _, *ends in band.points for y in ends]
    return [value for value in values if math.isfinite(value)]


def _line(place: int, points: Sequence[tuple[float, float]], bold: bool, reference: bool = False) -> Line:
    if not bold:
        return Line(place, points, "faint")
    return Line(place, points, "dashed" if reference else "marked")


def _speed_panels(curves: Sequence[Curve], places: Mapping[str, int], bold: Sequence[str]) -> list[Panel]:
    rates, rate_bands, times, time_bands = [], [], [], []
    for stack, reference, points in sorted(curves, key=lambda curve: curve.stack in bold):
        place = places[stack]
        rates.append(_line(place, [(point.size, point.busbw_gb_s) for point in points], stack in bold, reference))
        times.append(_line(place, [(point.size, point.time_us) for point in points], stack in bold, reference))
        if stack in bold:
            time_bands.append(Band(place, [(point.size, point.low_us, point.high_us) for point in points]))
            # A bandwidth falls as the time grows.
            ends = [(size, rate * time / high, rate * time / low) for size, time, rate, low, high in points if low]
            rate_bands.append(Band(place, ends))
    across = scales.sizes(point.size for curve in curves for point in curve.points)
    rate_axis = scales.from_zero(BANDWIDTH, _ys(rates, rate_bands))
    time_axis = scales.logarithmic(TIME, _ys(times, time_bands))
    return [
        Panel("Bus bandwidth against message size", across, rate_axis, rates, rate_bands),
        Panel("Time per call against message size", across, time_axis, times, time_bands),
    ]


def _ratio_panel(
    by_stack: Mapping[str, Sequence[Comparison]], places: Mapping[str, int], bold: Sequence[str], threshold: float
) -> Panel:
    lines, bands = [], []
    for stack in sorted(by_stack, key=lambda stack: stack in bold):
        rows = by_stack[stack]
        lines.append(_line(places[stack], [(row.bytes_to, row.ratio) for row in rows], stack in bold))
        if stack in bold:
            bands.append(Band(places[stack], [(row.bytes_to, *row.interval) for row in rows if row.interval]))
    levels = [1 / (1 + threshold), 1 + threshold]
    across = scales.sizes(row.bytes_to for rows in by_stack.values() for row in rows)
    up = scales.ratios("Time against the baseline (higher is slower)", [*levels, *_ys(lines, bands)])
    return Panel("Time relative to the baseline against message size", across, up, lines, bands, levels)


def _chart(
    summary: Summary,
    setting: Setting,
    curves: Sequence[Curve],
    ratios: Mapping[str, list[Comparison]],
    threshold: float,
) -> Chart:
    places = _places(summary)
    present = sorted({curve.stack for curve in curves}, key=places.__getitem__)
    bold = _standing_out(summary, present, setting.collective)
    panels = _speed_panels(curves, places, bold)
    if ratios:
        panels.append(_ratio_panel(ratios, places, bold, threshold))
    title = f"{setting.collective}, {setting.dtype}, {setting.mode}, {phrases.ranks(setting.ranks, setting.nodes)}"
    has_reference = any(curve.reference for curve in curves)
    return Chart(title, panels, bold, len(present) - len(bold), has_reference, bool(ratios))


def curves(summary: Summary, manifest: Manifest) -> list[Chart]:
    """Make a chart for each collective, type, mode and rank count. The first table quotes the first chart."""
    sweeps = _sweeps(summary, manifest)
    if not sweeps:
        return []
    main = traits.short_name(next((row.benchmark for row in summary.overview if row.benchmark), ""))
    collectives = list(dict.fromkeys([main, *(setting.collective for setting in sweeps)]))

    def order(setting: Setting) -> tuple[object, ...]:
        series = Series(setting.collective, setting.ranks, setting.dtype, setting.mode, setting.nodes)
        return collectives.index(setting.collective), *preference(series)

    settings = sorted(sweeps, key=order)
    widest = max(setting.nodes for setting in settings)
    # On fewer nodes than the most, only the main benchmark's first setting is drawn.
    drawn = [setting for setting in settings if setting.nodes == widest or setting[:3] == settings[0][:3]]
    ratios = _ratios(summary)
    return [_chart(summary, setting, sweeps[setting], ratios.get(setting, {}), manifest.threshold) for setting in drawn]


def _against_nodes(title: str, size: int, by_place: Mapping[int, Mapping[int, float]]) -> Panel:
    lines = [Line(place, sorted(by_nodes.items())) for place, by_nodes in by_place.items()]
    across = scales.doubling("nodes", (nodes for by_nodes in by_place.values() for nodes in by_nodes))
    up = scales.from_zero(f"{title} at {units.show_bytes(size)}", _ys(lines, []))
    return Panel(f"{title} against the number of nodes", across, up, lines)


def scaling(summary: Summary, manifest: Manifest) -> list[Panel]:
    """Draw the main benchmark against the number of nodes, at the largest size that all have and at the smallest."""
    check = traits.main_benchmark(manifest)
    rows = [row for row in summary.measurements if row.check == check and row.launches]
    rows = [row for row in rows if (row.dtype, row.mode) == (rows[0].dtype, rows[0].mode)]
    counts = {row.nodes for row in rows}
    if len(counts) < 2:
        return []
    largest = min(max(row.bytes for row in rows if row.nodes == nodes) for nodes in counts)
    smallest = min(row.bytes for row in rows)
    places = _places(summary)
    rates: dict[int, dict[int, float]] = defaultdict(dict)
    times: dict[int, dict[int, float]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: row.ranks):  # on each count of nodes, the most ranks stay
        if row.bytes == largest:
            rates[places[row.stack]][row.nodes] = row.busbw_gb_s or 0
        if row.bytes == smallest:
            times[places[row.stack]][row.nodes] = row.time_us
    return [_against_nodes(BANDWIDTH, largest, rates), _against_nodes(TIME, smallest, times)]
