"""measurements.csv and workloads.csv."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from stackproof.report.summary import Launch, Summary

COLUMNS = [
    "stack",
    "check",
    "collective",
    "bytes",
    "ranks",
    "nodes",
    "dtype",
    "mode",
    "time_us",
    "algbw_gb_s",
    "busbw_gb_s",
]
EXTRA_COLUMNS = ["launches", "fastest_us", "slowest_us", "p50_us", "p99_us"]


def _not_a_formula(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    if isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell):
        return "'" + cell
    return cell


def _csv(summary: Summary, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["run", "device", "backend", *columns])
    for row in rows:
        writer.writerow(map(_not_a_formula, [summary.run, summary.device, summary.backend, *map(row.get, columns)]))
    return text.getvalue()


def _workload_times(summary: Summary) -> Iterator[dict[str, object]]:
    for row in summary.workloads:
        unit_s = 1 / row.throughput if row.throughput else None
        times_s = {"step": row.step_s, "throughput": unit_s, "first step": row.first_step_s, "wall": row.wall_s}
        for mode, seconds in times_s.items():
            if seconds:
                time_us = round(seconds * 1e6, 3)
                yield {
                    "stack": row.stack,
                    "check": row.check,
                    "mode": mode,
                    "time_us": time_us,
                    "launches": row.launches,
                }


def measurements(summary: Summary) -> str:
    """Write a row for each measurement, and for each time of a workload."""
    return _csv(summary, [*COLUMNS, *EXTRA_COLUMNS], [*map(dict, summary.measurements), *_workload_times(summary)])


def workloads(summary: Summary) -> str:
    """Write a row for each launch of a workload."""
    rows = [
        {"stack": row.stack, "check": row.check, "launch": number, **dict(launch)}
        for row in summary.workloads
        for number, launch in enumerate(row.by_launch, 1)
    ]
    return _csv(summary, ["stack", "check", "launch", *Launch.model_fields], rows)
