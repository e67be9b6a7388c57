"""The order in which ranks failed, since the later failures often only follow from the first."""

import re
from typing import Iterable, List, Tuple

from stackproof_suites.api.registry import Json

_PEER_GONE = re.compile(r"(?i)(?:closed|reset) by (?:remote )?peer|broken pipe|remote process exited|ncclRemoteError")
# A dying process closes its sockets before it can be reaped; with a CUDA context, seconds before.
DYING_S = 5.0


def wordless(rank: Json) -> bool:
    """It died without raising, so its time is when that was noticed."""
    return bool(rank["outcome"] == "crash" or (rank["message"] or "").startswith("exit status"))


def in_order(ranks: Iterable[Json]) -> List[Json]:
    """The earliest first, and those that did not fail last. Needs `failed_t`, `outcome` and `message`."""
    ranks = list(ranks)
    lost_t = [rank["failed_t"] for rank in ranks if rank["failed_t"] and _PEER_GONE.search(rank["message"] or "")]

    def when(rank: Json) -> Tuple[float, bool]:
        failed_t, message = rank["failed_t"] or float("inf"), rank["message"] or ""
        if wordless(rank) and not _PEER_GONE.search(message):
            return min([failed_t, *(t for t in lost_t if t > failed_t - DYING_S)]), False
        return failed_t, True

    return sorted(ranks, key=when)
