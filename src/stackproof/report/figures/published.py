"""Published figures for the same hardware, to answer "is my number normal?"."""

import functools
import math
import re
import statistics
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from stackproof.report.summary import Measurement, Published
from stackproof.store import Run
from stackproof.system import units

CHECK = "bench/all_reduce"  # what the published figures measure
LARGE = 8 << 30
# Bandwidth climbs with the size up to about here, so a much smaller message would make a healthy host look slow.
PLATEAU = 1 << 30
NEAR = 4


@dataclass(frozen=True)
class Figure:
    """One table of published.toml."""

    system: str
    gpu: str  # a regular expression for its name
    ranks: int
    busbw_gb_s: float
    source: str
    bytes: int | None = None
    hosts: int = 1


@functools.cache
def _figures() -> list[Figure]:
    tables = tomllib.loads((resources.files(__package__) / "published.toml").read_text())["figure"]
    return [Figure(**table) for table in tables]


def _nearest(figure: Figure, measurements: Sequence[Measurement]) -> Measurement | None:
    """Return the measurement on as many ranks and hosts whose size is nearest to the figure's, if any is near."""
    size = figure.bytes or LARGE
    smallest = min(size / NEAR, PLATEAU)
    alike = [row for row in measurements if (row.ranks, row.nodes) == (figure.ranks, figure.hosts)]
    near = [row for row in alike if row.bytes >= smallest]
    best = min(near, key=lambda row: (abs(math.log(row.bytes / size)), row.mode != "pipelined"), default=None)
    if not best:
        return None
    # An imported log has a row for each of its launches.
    launches = [row for row in near if (row.bytes, row.dtype, row.mode) == (best.bytes, best.dtype, best.mode)]
    return best.model_copy(update={"busbw_gb_s": round(statistics.median(row.busbw_gb_s or 0 for row in launches), 6)})


def _side_by_side(figure: Figure, ours: Measurement) -> Published:
    size = units.show_bytes(figure.bytes) if figure.bytes else "an unstated large size"
    our_bandwidth = ours.busbw_gb_s or 0
    return Published(
        stack=ours.stack,
        system=figure.system,
        source=figure.source,
        published_bytes=figure.bytes,
        published_busbw_gb_s=figure.busbw_gb_s,
        bytes=ours.bytes,
        busbw_gb_s=our_bandwidth,
        ours=f"{our_bandwidth:.1f} GB/s bus bandwidth at {units.show_bytes(ours.bytes)}",
        theirs=f"{figure.busbw_gb_s} GB/s at {size}",
    )


def beside(run: Run, measurements: Sequence[Measurement]) -> list[Published]:
    """Put each stack's figure beside each published one for its hardware, if it measured a size near that one."""
    if run.manifest.shared_gpu:
        return []
    all_reduces = [row for row in measurements if row.check == CHECK and row.bytes and row.busbw_gb_s]
    rows = []
    for stack, facts in run.facts.items():
        gpus = facts.observed.gpu_names
        of_stack = [row for row in all_reduces if row.stack == stack]
        for figure in _figures():
            same_hardware = gpus and all(re.search(figure.gpu, gpu) for gpu in gpus)
            if same_hardware and (ours := _nearest(figure, of_stack)):
                rows.append(_side_by_side(figure, ours))
    return rows
