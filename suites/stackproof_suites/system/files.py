"""Reads the logs of ranks, which may be missing, huge or not even text, and removes what they leave."""

import contextlib
import os
import re
import shutil

TAIL_CHARACTERS = 8000
SEARCHED_BYTES = 1 << 17
LOG_LIMIT_BYTES = 16 << 20
_BACKTRACE_LINE = re.compile(rb"^(?:\[rank\d+\]: ?)?frame #\d+: .*\n", re.MULTILINE)


def read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as stream:
            return stream.read()
    except OSError:
        return ""


def ending(log: bytes) -> str:
    """Return the end of a log, without the C++ backtraces that would push the error itself out of it."""
    log = _BACKTRACE_LINE.sub(b"", log)
    end = log[-TAIL_CHARACTERS:]
    if len(log) > len(end):  # half a line may have a secret without the name by which it would be masked
        whole_lines = end.partition(b"\n")[2]
        end = whole_lines if whole_lines.strip() else end
    return end.decode(errors="replace").lstrip("\0")


def tail(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        stream.seek(max(os.path.getsize(path) - SEARCHED_BYTES, 0))
        return ending(stream.read(SEARCHED_BYTES))
    return ""


def trim(path: str) -> None:
    """Keep a flooded log from filling the disk, or in a container the memory."""
    with contextlib.suppress(OSError):
        if os.stat(path).st_blocks * 512 > LOG_LIMIT_BYTES:
            kept = tail(path)
            with open(path, "w", encoding="utf-8") as stream:
                stream.write(kept)


def remove_tree(path: str) -> None:
    """Remove a tree, including folders that a job or an overlay has left without permissions."""
    shutil.rmtree(path, ignore_errors=True)
    for parent, folders, _ in os.walk(path):
        for folder in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(folder):
                with contextlib.suppress(OSError):
                    os.chmod(folder, 0o700)
    shutil.rmtree(path, ignore_errors=True)
