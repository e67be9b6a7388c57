"""Walks a file, a folder or standard input, and opens what is compressed or archived in it, as a stream."""

import bz2
import functools
import gzip
import io
import itertools
import lzma
import math
import os
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple, Self

import natsort
import stream_unzip

from stackproof.system import units
from stackproof.system.text import file_type

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STDIN = "-"
BLOCK_BYTES = 1 << 16
MOST_LAYERS = 6  # an archive can be made to hold itself
LARGEST_TAR_HEADER = 1 << 20
UNPACK_IT = "Unpack it yourself, and name the logs."
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    "gz": gzip.open,
    "xz": lzma.open,
    "bz2": bz2.open,
    "zst": zstd.open,
}
_TAR_EXTENSIONS = (b"L", b"K", b"x", b"g", b"X")  # GNU's long names and links, and pax headers
_DROP_THE_HOLE = "Take them out first: tr -d '\\0'."


class _TooLarge(Exception):
    """A limit that an input exceeds. The arguments are the reason and the fix."""


_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, stream_unzip.UnzipError)
_FAULTS = (OSError, _TooLarge, *_DAMAGE)


class Member(NamedTuple):
    name: str
    stream: io.BufferedReader  # from its first byte, and valid until the next member is asked for
    head: bytes  # the first block of the file, which tells its type


class Problem(NamedTuple):
    """Why something was not read, or not to its end."""

    name: str
    reason: str
    fix: str


def _problem(name: str, error: Exception) -> Problem:
    if isinstance(error, _TooLarge):
        return Problem(name, *error.args)
    if isinstance(error, (EOFError, stream_unzip.TruncatedDataError)):
        return Problem(name, "it is cut short", "Copy it again.")
    if isinstance(error, stream_unzip.MissingPasswordError):
        return Problem(name, "it is encrypted", UNPACK_IT)
    if isinstance(error, stream_unzip.UnsupportedFeatureError):
        return Problem(name, "it is a rare kind of zip", UNPACK_IT)
    if isinstance(error, OSError) and error.strerror:
        return Problem(name, error.strerror, "Check the file.")
    return Problem(name, "it is damaged", "Copy it again.")


class _Joined(io.RawIOBase):
    """Blocks of bytes as one stream."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        block = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(block))
        buffer[:size] = block[:size]
        self._rest = block[size:]
        return size


def _blocks(stream: io.BufferedIOBase) -> Iterator[bytes]:
    # `read` would lose what it had decompressed when it came to a cut.
    return iter(functools.partial(stream.read1, BLOCK_BYTES), b"")


def _after_the_hole(blocks: Iterator[bytes], largest: float) -> Iterator[bytes]:
    """Skip the NUL bytes at the start of a log that was rotated by truncation."""
    size = 0
    for block in blocks:
        if block != bytes(len(block)):
            return itertools.chain([block], blocks)
        size += len(block)
        if size > largest:
            raise _TooLarge(f"it begins with over {units.show_bytes(largest)} of NUL bytes", _DROP_THE_HOLE)
    return iter(())


class _TarHeader(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        """Refuse a huge extension of a header, such as a long name, which tarfile would read into memory."""
        header = super().frombuf(buf, encoding, errors)
        if header.type in _TAR_EXTENSIONS and header.size > LARGEST_TAR_HEADER:
            raise _TooLarge(f"it has a header of over {units.show_bytes(LARGEST_TAR_HEADER)}", "Pack it again.")
        return header


def _member(name: str, blocks: Iterator[bytes]) -> Member:
    head = b""
    for block in blocks:
        head += block
        if len(head) >= BLOCK_BYTES:
            break
    return Member(name, io.BufferedReader(_Joined(itertools.chain([head], blocks))), head)


def _packing(head: bytes) -> str | None:
    if head.startswith(b"PK\3\4"):
        # torch.save writes a zip too, and the pickle in it is no concern of ours.
        return None if b"/data.pkl" in head[:512] else "zip"
    return file_type(head)


def _tar_content(tar: tarfile.TarFile, size: int) -> Iterator[bytes]:
    """Yield the blocks of the archive's current member. `extractfile` would lose the last block before a cut."""
    while size:
        block = tar.fileobj.read(min(size, BLOCK_BYTES))
        if not block:
            raise EOFError
        size -= len(block)
        yield block


class Walk:
    """The members under one path, in turn. A fault ends only the file that has it, and is put in `problems`."""

    def __init__(self, path: str, largest_hole: float = math.inf) -> None:
        self._largest_hole = largest_hole
        self.name = "stdin" if path == STDIN else path
        self.problems: list[Problem] = []
        self._path = path

    def __iter__(self) -> Iterator[Member]:
        if self._path == STDIN:
            return self._unpacked(self.name, iter(lambda: sys.stdin.buffer.read(BLOCK_BYTES), b""), 0)
        if os.path.isdir(self._path):
            return itertools.chain.from_iterable(map(self._members_of_file, self._files_in_folder()))
        return self._members_of_file(self._path)

    def _record_fault(self, name: str, error: Exception) -> None:
        # One cut shows in every layer, and the first to see it knows best what it is.
        if not any(problem.name == name for problem in self.problems[-MOST_LAYERS:]):
            self.problems.append(_problem(name, error))

    def _files_in_folder(self) -> list[str]:
        """List the folder's files, with rank 2 before rank 10. Hidden folders, such as .git, hold no logs."""
        paths: list[str] = []
        for folder, subfolders, names in os.walk(
            self._path, onerror=lambda error: self._record_fault(error.filename, error)
        ):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            paths += (os.path.join(folder, name) for name in names)
        # Opening a pipe would wait for ever.
        return natsort.natsorted(filter(os.path.isfile, paths), alg=natsort.ns.PATH)

    def _members_of_file(self, path: str) -> Iterator[Member]:
        try:
            with open(path, "rb") as stream:
                yield from self._unpacked(path, _blocks(stream), 0)
        except OSError as error:
            self._record_fault(path, error)

    def _until_fault(self, name: str, blocks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            for block in blocks:  # noqa: UP028 - `yield from` would close them, and a zip must be read on
                yield block
        except _FAULTS as error:
            self._record_fault(name, error)

    def _unpacked(self, name: str, blocks: Iterator[bytes], layers: int) -> Iterator[Member]:
        try:
            member = _member(name, _after_the_hole(self._until_fault(name, blocks), self._largest_hole))
            packing = _packing(member.head) if layers < MOST_LAYERS else None
            if packing in _DECOMPRESSORS:
                yield from self._unpacked(name, _blocks(_DECOMPRESSORS[packing](member.stream)), layers + 1)
            elif packing == "tar":
                yield from self._members_of_tar(member, layers + 1)
            elif packing == "zip":
                yield from self._members_of_zip(member, layers + 1)
            else:
                yield member
        except _FAULTS as error:
            self._record_fault(name, error)

    def _members_of_tar(self, archive: Member, layers: int) -> Iterator[Member]:
        with tarfile.open(fileobj=archive.stream, mode="r|", bufsize=BLOCK_BYTES, tarinfo=_TarHeader) as tar:
            for entry in tar:
                if entry.isfile():
                    content = self._until_fault(archive.name, _tar_content(tar, entry.size))
                    yield from self._unpacked(f"{archive.name}/{entry.name}", content, layers)

    def _members_of_zip(self, archive: Member, layers: int) -> Iterator[Member]:
        # zipfile needs the index at the end, which a pipe gives too late and a cut file not at all.
        for name, _, blocks in stream_unzip.stream_unzip(_blocks(archive.stream)):
            content = self._until_fault(archive.name, blocks)
            yield from self._unpacked(f"{archive.name}/{name.decode(errors='replace')}", content, layers)
            for _unread in content:
                pass
