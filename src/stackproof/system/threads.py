"""Does the same for several machines at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def in_parallel(items: Iterable[Item], action: Callable[[Item], Answer], at_once: int) -> list[Answer]:
    """Run the action on all items in threads. After an error or an interrupt, items that have not begun are dropped."""
    threads = ThreadPoolExecutor(at_once)
    try:
        return list(threads.map(action, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
