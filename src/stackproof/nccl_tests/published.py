"""Published figures for the same hardware, to answer "is my number normal?"."""

import functools
import math
import re
import tomllib
from collections.abc import Sequence
from importlib import resources

from stackproof.store import Json, Run
from stackproof.system import units

LARGE = 8 << 30
# Bandwidth climbs with the size up to about here, so a much smaller message would make a healthy host look slow.
PLATEAU = 1 << 30
NEAR = 4


@functools.cache
def _figures() -> list[Json]:
    figures: list[Json] = tomllib.loads((resources.files(__package__) / "published.toml").read_text())["figure"]
    return figures


def in_words(row: Json) -> str:
    """One row of `beside`, with both sizes."""
    size = units.show_bytes(row["published_bytes"]) if row["published_bytes"] else "an unstated large size"
    ours = f"{row['busbw_gb_s']:.1f} GB/s bus bandwidth at {units.show_bytes(row['bytes'])}"
    theirs = f"{row['published_busbw_gb_s']} GB/s at {size}"
    return f"{row['stack']}: {ours}; published for {row['system']}: {theirs} ({row['source']})"


def beside(run: Run, measurements: Sequence[Json]) -> list[Json]:
    """For each stack, its own figure at the size nearest to each published one for its hardware, if that is near."""
    found = []
    for name, facts in run.facts.items():
        gpus = facts.observed.get("gpu_names")
        own = [
            m
            for m in measurements
            if (m["stack"], m["check"]) == (name, "bench/all_reduce") and m["bytes"] and m["busbw_gb_s"]
        ]
        for figure in _figures() if gpus and not run.manifest.shared_gpu else ():
            same = all(re.search(figure["gpu"], gpu) for gpu in gpus or ())
            size = figure.get("bytes", LARGE)
            matching = [m for m in own if (m["ranks"], m["nodes"]) == (figure["ranks"], figure.get("hosts", 1))]
            matching = [m for m in matching if m["bytes"] >= min(size / NEAR, PLATEAU)]
            if same and matching:
                ours = min(matching, key=lambda m: (abs(math.log(m["bytes"] / size)), m["mode"] != "pipelined"))
                theirs = {"published_bytes": figure.get("bytes"), "published_busbw_gb_s": figure["busbw_gb_s"]}
                about = {"stack": name, "system": figure["system"], "source": figure["source"]}
                found.append(about | theirs | {"bytes": ours["bytes"], "busbw_gb_s": ours["busbw_gb_s"]})
    return found
