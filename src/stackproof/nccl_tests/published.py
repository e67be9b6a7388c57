"""Published figures for the same hardware, to answer "is my number normal?"."""

import functools
import math
import re
import tomllib
from collections.abc import Sequence
from importlib import resources

from stackproof.store import Json, Run

LARGE = 8 << 30


@functools.cache
def _figures() -> list[Json]:
    figures: list[Json] = tomllib.loads((resources.files(__package__) / "published.toml").read_text())["figure"]
    return figures


def beside(run: Run, measurements: Sequence[Json]) -> list[Json]:
    """For each stack, its own figure at the size nearest to each published one that fits its hardware."""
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
            matching = [m for m in own if (m["ranks"], m["nodes"]) == (figure["ranks"], figure.get("hosts", 1))]
            if same and matching:
                size = figure.get("bytes", LARGE)
                ours = min(matching, key=lambda m: (abs(math.log(m["bytes"] / size)), m["mode"] != "pipelined"))
                theirs = {"published_bytes": figure.get("bytes"), "published_busbw_gb_s": figure["busbw_gb_s"]}
                about = {"stack": name, "system": figure["system"], "source": figure["source"]}
                found.append(about | theirs | {"bytes": ours["bytes"], "busbw_gb_s": ours["busbw_gb_s"]})
    return found
