"""One run at a time on a GPU, and no cleaning during a run. A lock goes with its process, however that ends."""

import contextlib
import fcntl
import functools
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from stackproof.system import paths
from stackproof.system.progress import Progress

# Not TMPDIR, which differs between users and between jobs.
FOLDER = "/tmp"


class Gpu(Protocol):
    """What a lock needs to know of a GPU."""

    @property
    def index(self) -> int: ...

    @property
    def uuid(self) -> str: ...


def _open(path: str) -> int:
    """Open a lock file that all users share. filelock would need to write to it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o444)
    except FileExistsError:  # another user's file in /tmp may be opened, but not with O_CREAT
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    os.fchmod(descriptor, 0o444)
    return descriptor


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(path: Path) -> bool:
    """Tell whether some process has this file locked, without making or changing the file."""
    try:
        with open(path, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # no such file, or a file system without locks
        pass
    return False


@contextlib.contextmanager
def on_gpus(gpus: Sequence[Gpu], progress: Progress) -> Iterator[None]:
    """Hold these GPUs against other stackproof runs, waiting for any that has one."""
    with contextlib.ExitStack() as held:
        # In one order, so that two runs never hold half each.
        for gpu in sorted(gpus, key=lambda gpu: gpu.uuid):
            lock = _open(f"{FOLDER}/stackproof-{gpu.uuid}.lock")
            held.callback(os.close, lock)
            if not try_lock(lock):
                progress.say(f"Another stackproof run has GPU {gpu.index}. Waiting for it; Ctrl-C gives up.", "yellow")
                while not try_lock(lock):
                    time.sleep(0.5)
        yield


def _cache_lock() -> int:
    paths.cache().mkdir(parents=True, exist_ok=True)
    return os.open(paths.cache() / "in-use.lock", os.O_RDWR | os.O_CREAT, 0o666)


@functools.cache
def use_cache() -> None:
    """Keep `clean` away until this process ends."""
    with contextlib.suppress(OSError):  # a cache that cannot be locked cannot be told to be in use either
        fcntl.flock(_cache_lock(), fcntl.LOCK_SH)


@contextlib.contextmanager
def cache_alone() -> Iterator[bool]:
    """Hold the cache against other runs, and say whether that was possible."""
    if not paths.cache().exists():
        yield True
        return
    with open(_cache_lock()) as lock:
        yield try_lock(lock.fileno())
