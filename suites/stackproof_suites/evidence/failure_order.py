"""The order in which ranks failed, since the later failures often only follow from the first."""

import re
from typing import List, Sequence, Tuple

from stackproof_suites.protocol import RankSnapshot

# How Gloo and NCCL say that a peer has gone.
_PEER_GONE = re.compile(r"(?i)(?:closed|reset) by (?:remote )?peer|broken pipe|remote process exited|ncclRemoteError")
# How they and torch say that a wait, or the way to another rank, has failed.
_TRANSPORT_ERROR = re.compile(
    r"(?i)timed? ?out|connection|socket|gloo[/:]|NCCL (?:error|communicator)|nccl\w*Error|Dist\w+Error"
)
# A dying process closes its sockets before it can be reaped; with a CUDA context, seconds before.
DYING_S = 5.0


def lost_a_peer(rank: RankSnapshot) -> bool:
    return bool(_PEER_GONE.search(rank.message or ""))


def raised_its_own_error(rank: RankSnapshot) -> bool:
    """Tell whether a rank failed with an error that is neither about a wait nor about reaching another rank."""
    if not (rank.failed_t and rank.message) or rank.died_silently or lost_a_peer(rank):
        return False
    # A message may quote a traceback, whose indented lines are code.
    return not any(_TRANSPORT_ERROR.search(line) for line in rank.message.splitlines() if not line.startswith(" "))


def in_order(ranks: Sequence[RankSnapshot]) -> List[RankSnapshot]:
    """Sort the ranks by when they failed, with those that did not fail last."""
    losses_t = [rank.failed_t for rank in ranks if rank.failed_t and lost_a_peer(rank)]

    def when(rank: RankSnapshot) -> Tuple[float, int]:
        """Return when a rank failed, and a number that breaks ties: deaths, then own errors, then the rest."""
        failed_t = rank.failed_t or float("inf")
        died = rank.died_silently and not lost_a_peer(rank)
        if not (died or raised_its_own_error(rank)):
            return failed_t, 2
        # A rank failed no later than its peers lost it. An error, too, is seen late: after a `finally` left the job.
        noticed_t = [lost_t for lost_t in losses_t if lost_t > failed_t - DYING_S]
        return min([failed_t, *noticed_t]), 0 if died else 1

    return sorted(ranks, key=lambda rank: (when(rank), rank.failed_t or 0))
