"""Standard streams on which a command can always print, so that it ends with its own exit code."""

import errno
import io
import os
import sys
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# The reader of a pipe has left, or the terminal has hung up.
_NO_READER = (errno.EPIPE, errno.EIO, errno.ECONNRESET)


class _Output(io.FileIO):
    """A stream that drops what nobody is left to read. If `needed`, it still reports faults such as a full disk."""

    def __init__(self, descriptor: int, needed: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._needed = needed

    def write(self, data: "ReadableBuffer") -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self._needed and error.errno not in _NO_READER:
                self._needed = False  # once is enough, and Python would try again as it exits
                raise OSError(error.errno, error.strerror, "standard output") from None
            return memoryview(data).nbytes


def _as_text(descriptor: int, given: TextIO | None, needed: bool) -> TextIO:
    encoding = given.encoding if given else "utf-8"
    buffered = io.BufferedWriter(_Output(descriptor, needed))
    return io.TextIOWrapper(buffered, encoding, "backslashreplace", line_buffering=True)


def take_over() -> None:
    """Outlast a pipe that closes, a stream that was never open, and letters that the locale lacks."""
    # A closed stream's descriptor would go to the next file that is opened, and a child would print into that file.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or open(0, closefd=False)  # noqa: SIM115
    # A program that calls the command in its own process may have put streams of its own in place.
    if sys.stdout is sys.__stdout__:
        sys.stdout = _as_text(1, sys.stdout, needed=True)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _as_text(2, sys.stderr, needed=False)
