"""Reads the file that nccl-tests writes with -J. Its `env` holds the whole environment and is never read."""

import json
import math
import re
from typing import Any

from stackproof.nccl_tests.table import Device, Table, collective_of, row
from stackproof.store import Json, PrintedFigures
from stackproof.store.soundness import MOST_RANKS
from stackproof_suites.harness.probe import version_text

MISREADINGS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def _number(value: Any) -> float | None:
    number = math.nan if value is None else float(value)  # NaN is written as a string
    return number if math.isfinite(number) else None


def _true(value: Any) -> bool:
    return str(value).lower() not in ("false", "0", "none")


def _placement(figures: Json) -> PrintedFigures:
    return {
        "time_us": float(figures["time"] if "time" in figures else figures["cpu_time"]),
        "algbw_gb_s": _number(figures["alg_bw"]),
        "busbw_gb_s": _number(figures["bus_bw"]),
        "wrong": _number(figures.get("nwrong")),
    }


def _load(text: str) -> Json:
    """Return the document, or as much of it as was written before a hang."""
    ends = [match.end() for match in re.finditer(r'[}\]](?=\s*(?:,|$))|"results"\s*:\s*\[', text)]
    candidates = [text]
    for end in reversed(ends[-40:]):
        candidates += [text[:end] + "]}", text[:end] + "}"]
    for candidate in candidates:
        try:
            document: Json = json.loads(candidate, strict=False)
        except ValueError:
            continue
        return document
    raise ValueError("it is not valid JSON")


def _add_devices(table: Table, processes: list[Json]) -> None:
    """Add every GPU. The file has one entry per process, however many GPUs the process drives."""
    for number, process in enumerate(processes):
        group = int(process.get("group", 0))
        host = str(process.get("hostname", ""))
        name = str(process.get("device_info", "")).strip()
        for gpu in range(table.gpus_per_process):
            rank = number * table.gpus_per_process + gpu
            table.devices[group, rank] = Device(host, f"{process.get('device_hex', number)}/{gpu}", name)


def _add_row(table: Table, result: Json) -> None:
    placements = [_placement(result[key]) for key in ("out_of_place", "in_place") if result.get(key)]
    root = int(result["root"]) if str(result.get("root", "")).strip() else None
    if placements:
        redop = str(result.get("redop", "")).strip() or None
        size, count = int(result["size"]), int(result["count"])
        table.rows.append(row(size, count, str(result["type"]), redop, root, placements))


def parse(text: str) -> Table:
    """Read a run, or raise one of MISREADINGS if the text is not nccl-tests' JSON."""
    document = _load(text)
    config = document["config"]
    command = document.get("args") or [""]
    table = Table(collective=collective_of(command[0]), announced=True)
    table.nccl = version_text(int(document["nccl_version"])) if "nccl_version" in document else None
    table.graph = _true(config.get("graph"))
    table.blocking = _true(config.get("blocking_collectives"))
    table.gpus_per_process = int(config.get("nthreads", 1)) * int(config.get("ngpus", 1))
    processes = config.get("devices", [])
    ranks = table.gpus_per_process * max(len(processes), 1)
    if not 0 < ranks <= MOST_RANKS:
        raise ValueError("no run of nccl-tests has so many ranks")
    _add_devices(table, processes)
    for result in document.get("results", []):
        _add_row(table, result)
    table.finished = "out_of_bounds" in document
    table.out_of_bounds = int(document.get("out_of_bounds", {}).get("count", 0))
    errors = [str(error).strip() for error in document.get("errors", [])]
    table.failure = next(filter(None, errors), None)
    return table
