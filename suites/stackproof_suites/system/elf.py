"""Reads which libraries a binary was linked against."""

import struct
from typing import BinaryIO, List, Tuple

_MAGIC = b"\x7fELF\x02\x01"  # with 64 bits, and the least significant byte first
_HEADER = struct.Struct("<40xQ10xHH")  # where the sections are listed, the size of an entry, and their count
_SECTION = struct.Struct("<4xI16xQQI")  # its type, offset and size, and the section that holds its strings
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_DYNAMIC, _NEEDED = 6, 1
_LONGEST_NAME = 256


def _read(stream: BinaryIO, offset: int, size: int) -> bytes:
    stream.seek(offset)
    return stream.read(size)


def _sections(stream: BinaryIO) -> List[Tuple[int, ...]]:
    offset, size, count = _HEADER.unpack(_read(stream, 0, _HEADER.size))
    return [_SECTION.unpack(_read(stream, offset + number * size, _SECTION.size)) for number in range(count)]


def _needed(stream: BinaryIO) -> List[str]:
    sections = _sections(stream)
    names = []
    for kind, offset, size, strings in sections:
        if kind != _DYNAMIC:
            continue
        strings_offset = sections[strings][1]
        for tag, value in _DYNAMIC_ENTRY.iter_unpack(_read(stream, offset, size)):
            if tag == _NEEDED:
                name = _read(stream, strings_offset + value, _LONGEST_NAME).partition(b"\0")[0]
                names.append(name.decode(errors="replace"))
    return names


def needed_libraries(path: str) -> List[str]:
    """Return the names of the libraries. A file that is missing, damaged or no binary has none."""
    try:
        with open(path, "rb") as stream:
            return _needed(stream) if stream.read(len(_MAGIC)) == _MAGIC else []
    except (OSError, ValueError, IndexError, OverflowError, MemoryError, struct.error):
        return []
