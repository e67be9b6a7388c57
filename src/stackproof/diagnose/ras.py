"""Reads how many collectives each rank has launched from the report of NCCL's RAS."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from stackproof_suites.evidence import recording
from stackproof_suites.evidence.counts import Groups
from stackproof_suites.protocol import GroupProgress, RankSnapshot

_COMMUNICATOR = re.compile(r"^#\d+-\d+ \((\w+)\) MISMATCH\n((?: .*\n?)+)", re.MULTILINE)
# NCCL 2.24 counts all collectives together. Later releases count each kind.
_SECTION = re.compile(r"Communicator ranks have different (\w+) operation counts\n((?: +(?:\d|Rank ).*\n?)+)")
_LAUNCHED = re.compile(r"launched (?:up to operation (\d+)|any operations)")
_MANY = re.compile(r" +(\d+) ranks ")
_RANK = re.compile(r" +Rank (\d+) .*managed by process (\d+) ")


def _launched(section: str, world: int, by_pid: Mapping[int, int]) -> dict[int, int]:
    """Return how many calls each rank has launched, by its rank in the job.

    RAS gives the rank in the communicator, and does not list the ranks of a large majority.
    """
    counts: dict[int, int] = {}
    pids: dict[int, int] = {}
    ranks_with_count: dict[int, int] = {}
    count = 0
    for line in section.splitlines():
        if launched := _LAUNCHED.search(line):
            count = int(launched[1] or 0)
            many = _MANY.match(line)
            ranks_with_count[count] = int(many[1]) if many else 1
        if rank := _RANK.match(line):
            counts[int(rank[1])] = count
            pids[int(rank[1])] = int(rank[2])
    if sum(ranks_with_count.values()) != world:  # a smaller communicator numbers its ranks differently
        return {by_pid[pid]: counts[rank] for rank, pid in pids.items() if pid in by_pid}
    unlisted = set(ranks_with_count) - set(counts.values())
    if len(unlisted) == 1:
        return dict.fromkeys(range(world), unlisted.pop()) | counts
    return counts


def progress(report: str, ranks: Iterable[RankSnapshot], world: int) -> dict[int, Groups]:
    by_pid = {rank.pid: rank.rank for rank in ranks if rank.pid and rank.rank is not None}
    by_rank: dict[int, Groups] = defaultdict(dict)
    for communicator, warnings in _COMMUNICATOR.findall(report):
        for kind, section in _SECTION.findall(warnings):
            counts = _launched(section, world, by_pid)
            op = "" if kind == "collective" else recording.op_name(kind)
            title = f"the {kind} calls on communicator {communicator}"
            members = sorted(counts)
            for rank, count in counts.items():
                by_rank[rank][title] = GroupProgress(members, op, entered=count, queued=count, done=count)
    return by_rank
