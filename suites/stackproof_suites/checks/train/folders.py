"""A checkpoint's files as a message, since neither two nodes nor two stacks need share a disk."""

import base64
import os
from typing import Dict, List

from stackproof_suites.api.lazy import dist
from stackproof_suites.api.rank import Rank

Files = Dict[str, str]  # in base64, by name


def new(rank: Rank, name: str) -> str:
    """Make a folder that the ranks of a node share."""
    folder = os.path.join(rank.plan.folder, name)
    os.makedirs(folder, exist_ok=True)
    return folder


def pack(folder: str) -> Files:
    files = {}
    for name in os.listdir(folder):
        with open(os.path.join(folder, name), "rb") as stream:
            files[name] = base64.b64encode(stream.read()).decode()
    return files


def unpack(rank: Rank, files: Files, folder: str) -> None:
    """Write the files on every node. Every rank calls this, and the first rank of each node writes."""
    if rank.slot.local == 0:
        for name, text in files.items():
            with open(os.path.join(folder, os.path.basename(name)), "wb") as stream:
                stream.write(base64.b64decode(text))
    rank.largest(0)


def spread(rank: Rank, folder: str) -> None:
    """Give every node the files that the others have written to their own folders."""
    rank.largest(0)
    if len(rank.plan.team.names) == 1:
        return
    by_rank: List[Files] = [{} for _ in range(rank.size)]
    with rank.collective("all_gather_object"):
        dist.all_gather_object(by_rank, pack(folder) if rank.slot.local == 0 else {})
    unpack(rank, {name: text for files in by_rank for name, text in files.items()}, folder)
