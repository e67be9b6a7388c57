"""Reads the logs of ranks, which may be missing, huge or not even text."""

import contextlib
import os

TAIL_CHARACTERS = 8000
LOG_LIMIT_BYTES = 16 << 20


def read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as stream:
            return stream.read()
    except OSError:
        return ""


def tail(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        stream.seek(max(os.path.getsize(path) - TAIL_CHARACTERS, 0))
        return stream.read(TAIL_CHARACTERS).decode(errors="replace").lstrip("\0")
    return ""


def trim(path: str) -> None:
    """Keep a flooded log from filling the disk, or in a container the memory."""
    with contextlib.suppress(OSError):
        if os.stat(path).st_blocks * 512 > LOG_LIMIT_BYTES:
            kept = tail(path)
            with open(path, "w", encoding="utf-8") as stream:
                stream.write(kept)
