"""The timed loops. Whatever is added here is measured as if it were the collective."""

from time import perf_counter
from typing import Callable, List, Sequence

Call = Callable[[], object]


def pipelined(calls: Sequence[Call], queued: Call, synchronize: Call) -> float:
    """Return the seconds for calls made back to back, with one wait at the end."""
    started = perf_counter()
    for call in calls:
        call()
    queued()
    synchronize()
    return perf_counter() - started


def blocking(calls: Sequence[Call], synchronize: Call) -> List[float]:
    """Return the seconds for each call on its own."""
    seconds = []
    for call in calls:
        started = perf_counter()
        call()
        synchronize()
        seconds.append(perf_counter() - started)
    return seconds
