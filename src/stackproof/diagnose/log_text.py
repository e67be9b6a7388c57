"""Reads a log of any size in pieces, and strips what terminals, launchers and encodings did to it."""

import bisect
import codecs
import functools
import gzip
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

CHUNK_BYTES = 1 << 20
# The end of each piece is repeated in the next, so that no message is cut in two.
OVERLAP_BYTES = 4096
SHOWN_CHARACTERS = 400

_COLOUR = re.compile(rb"(?:\x1b|\\u001b|#033|\^\[)\[[0-9;?]*[A-Za-z]")
# srun, mpirun, torchrun, Ray, pdsh, Docker Compose and CI time stamps. They matter only inside a wrapped message.
_PREFIX = re.compile(
    rb"\n(?: *\d+: |\[[\w,.:/ -]{1,60}\](?:<std(?:out|err)>)?:|\([\w .=,]{1,60}pid=[^)\n]{1,60}\) "
    rb"|[\w.-]{1,40}(?:: | +\| )(?<!Error: )|\d{4}-\d\d-\d\dT[\d:.]+Z )+"
)
_NOT_TEXT = bytes([*range(33), *range(127, 256)])


def squeeze(data: bytes) -> bytes:
    """Printable ASCII alone, so that neither wrapping nor box drawing can break a match."""
    return data.translate(None, _NOT_TEXT)


@dataclass
class Piece:
    data: bytes  # UTF-8 or something like it, without colour codes
    first_line: int
    repeated: int  # bytes at the start that the piece before also had

    @functools.cached_property
    def bare(self) -> bytes:
        return _PREFIX.sub(b"\n", self.data)

    @functools.cached_property
    def squeezed(self) -> bytes:
        return squeeze(self.bare)

    @functools.cached_property
    def fresh_from(self) -> int:
        """Where in `squeezed` the new text begins."""
        return len(squeeze(_PREFIX.sub(b"\n", self.data[: self.repeated])))

    @functools.cached_property
    def lines(self) -> list[bytes]:
        return self.data.split(b"\n")

    @functools.cached_property
    def _ends(self) -> list[int]:
        return list(itertools.accumulate(len(squeeze(line)) for line in self.bare.split(b"\n")))

    def line_at(self, offset: int) -> int:
        """The index in `lines` of an offset in `squeezed`."""
        return bisect.bisect_right(self._ends, offset)

    def shown(self, start: int, end: int) -> str:
        """The lines that hold this stretch of `squeezed`, cut down around it if they are long."""
        first = self.line_at(start)
        text = " ".join(b" ".join(self.lines[first : self.line_at(end - 1) + 1]).decode(errors="replace").split())
        skip = max(start - (self._ends[first - 1] if first else 0) - 100, 0) if len(text) > SHOWN_CHARACTERS else 0
        return "..." * bool(skip) + text[skip : skip + SHOWN_CHARACTERS] + "..." * (len(text) > skip + SHOWN_CHARACTERS)


def unzipped(stream: io.BufferedReader) -> io.BufferedIOBase:
    return gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream


def _utf16(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[:400:2].count(0), head[1:400:2].count(0)
    return None if abs(even - odd) <= len(head[:400]) / 4 else "utf-16-le" if odd > even else "utf-16-be"


def _chunks(stream: io.BufferedIOBase) -> Iterator[bytes]:
    head = stream.read(CHUNK_BYTES)
    chunks = itertools.chain([head], iter(functools.partial(stream.read, CHUNK_BYTES), b""))
    if encoding := _utf16(head):
        return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))
    return chunks


def pieces(stream: io.BufferedIOBase) -> Iterator[Piece]:
    carried, line = b"", 1
    for chunk in _chunks(stream):
        data = carried + chunk
        # Looking for the bracket first spares most logs the slower search.
        if any(mark in data for mark in (b"\x1b", b"1b[", b"33[", b"^[[")):
            data = _COLOUR.sub(b"", data)
        yield Piece(data, line, len(carried))
        carried = data[-OVERLAP_BYTES:]
        carried = carried[carried.find(b"\n") + 1 :] if len(data) > OVERLAP_BYTES else carried
        line += data.count(b"\n") - carried.count(b"\n")
