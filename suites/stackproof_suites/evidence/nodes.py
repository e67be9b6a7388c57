"""Puts the evidence of a job's nodes together."""

from typing import Optional, Sequence

from stackproof_suites.protocol import Evidence
from stackproof_suites.system import files

MOST_ENDINGS = 8


def on_node(evidence: Evidence, name: Optional[str]) -> Evidence:
    return evidence._replace(
        ranks=[rank._replace(node=name) for rank in evidence.ranks],
        processes=[process._replace(node=name) for process in evidence.processes],
    )


def shifted(evidence: Evidence, seconds: float) -> Evidence:
    """Return the evidence with its times on another node's clock."""
    ranks = [rank._replace(failed_t=rank.failed_t + seconds) if rank.failed_t else rank for rank in evidence.ranks]
    return evidence._replace(ranks=ranks)


def endings(outputs: Sequence[str]) -> str:
    """Return the end of each node's output. Many nodes share the room of a few."""
    characters = files.TAIL_CHARACTERS * MOST_ENDINGS // len(outputs)
    return "\n".join(output[-characters:] for output in outputs if output)


def merged(parts: Sequence[Evidence]) -> Evidence:
    ranks = [rank for part in parts for rank in part.ranks]
    lines_by_site = {line.site: line for part in parts for line in part.source}
    return Evidence(
        ranks=sorted(ranks, key=lambda rank: rank.rank or 0),
        launcher_log=endings([part.launcher_log for part in parts]),
        processes=[process for part in parts for process in part.processes],
        used_nccl=any(part.used_nccl for part in parts),
        source=list(lines_by_site.values()),
    )
