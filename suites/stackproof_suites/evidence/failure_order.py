"""The order in which ranks failed, since the later failures often only follow from the first."""

import re
from typing import List, Sequence, Tuple

from stackproof_suites.protocol import RankSnapshot

# How Gloo and NCCL say that a peer has gone.
_PEER_GONE = re.compile(r"(?i)(?:closed|reset) by (?:remote )?peer|broken pipe|remote process exited|ncclRemoteError")
# A dying process closes its sockets before it can be reaped; with a CUDA context, seconds before.
DYING_S = 5.0


def _lost_a_peer(rank: RankSnapshot) -> bool:
    return bool(_PEER_GONE.search(rank.message or ""))


def in_order(ranks: Sequence[RankSnapshot]) -> List[RankSnapshot]:
    """The earliest to fail first, and those that did not fail last."""
    losses_t = [rank.failed_t for rank in ranks if rank.failed_t and _lost_a_peer(rank)]

    def when(rank: RankSnapshot) -> Tuple[float, bool]:
        failed_t = rank.failed_t or float("inf")
        if rank.died_silently and not _lost_a_peer(rank):
            # It died no later than its peers lost it, so it goes before them.
            noticed_t = [lost_t for lost_t in losses_t if lost_t > failed_t - DYING_S]
            return min([failed_t, *noticed_t]), False
        return failed_t, True

    return sorted(ranks, key=when)
