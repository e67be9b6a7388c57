"""Text from files and terminals. This is the one place where a user's bytes become text."""

import codecs
import functools
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import webencodings

from stackproof.errors import UsageError
from stackproof.system import units

CHUNK_BYTES = 1 << 20
ENCODINGS = ("utf_8", "utf_16", "cp1252")
# The escape character itself, and as JSON, syslog and `cat -v` write it.
_ESCAPES = ("\x1b[", "\\u001b[", "#033[", "^[[")
# An expression for each escape is several times faster than one for all, which matters in a log of gigabytes.
_ANSI = [re.compile(re.escape(escape) + r"[0-9;?]*[A-Za-z]") for escape in _ESCAPES]
_NOT_IN_TEXT = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f\ufffd]")
_LINE_OF_TEXT = re.compile(r"[ -~]{40}\r?\n")


def strip_ansi(text: str) -> str:
    """Remove the codes that colour text or move the cursor."""
    for code in _ANSI:
        text = code.sub("", text)
    return text


def file_type(head: bytes) -> str | None:
    """Return the usual extension of a file that begins with these bytes, such as "gz", if its type is known."""
    import filetype  # here, to keep --help instant

    extension: str | None = filetype.guess_extension(head) if head else None
    return extension


def unzipped(stream: io.BufferedReader) -> io.BufferedIOBase:
    """Return the content of a stream that may be gzipped."""
    if file_type(stream.peek()) == "gz":
        return gzip.GzipFile(fileobj=stream)
    return stream


def binary_kind(head: bytes) -> str | None:
    """Say what a file is, if its first bytes are not text. A log may have some bad bytes in it."""
    if not head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return None
    if head[4:9] == b"\0\0\0\0{":  # a safetensors header is text, and can be very long
        return "a safetensors file"
    text = head.decode(errors="replace")
    extension = file_type(head)
    if extension and _NOT_IN_TEXT.search(text[:32]):  # some marks are only letters, as "BM" is
        return f"a binary file of type {extension}"
    text = text.replace("\0", "")  # UTF-16, and the holes that NFS leaves
    if _LINE_OF_TEXT.search(text) or len(_NOT_IN_TEXT.findall(text)) < len(text) / 10:
        return None
    return "a binary file"


def _without_nuls(text: str) -> str:
    """Drop NULs. They fill the holes that NFS leaves, and stand between the letters of UTF-16 that has no mark."""
    return text.replace("\0", "")


def decode(stream: io.BufferedIOBase) -> Iterator[str]:
    """Return the text of a log of any size, in chunks and without NUL characters.

    A log is UTF-8 unless a byte-order mark says otherwise. A stray byte becomes U+FFFD.
    """
    blocks = iter(functools.partial(stream.read, CHUNK_BYTES), b"")
    chunks, _ = webencodings.iter_decode(blocks, webencodings.UTF8)
    return map(_without_nuls, chunks)


def with_plain_spaces(text: str) -> str:
    """Turn every kind of line end into a line feed, and no-break spaces into spaces."""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\u00a0", " ")


def read_text(path: Path, most_bytes: int, advice: str) -> str:
    """Read a whole file, with plain line ends and spaces. `advice` says what to do if the file is too large."""
    from charset_normalizer import from_bytes  # here, to keep --help instant

    try:
        with open(path, "rb") as stream:
            data = unzipped(stream).read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except (EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {error}. Check the file.") from None
    if len(data) > most_bytes:
        raise UsageError(f"{path} is over the limit of {units.show_bytes(most_bytes)}. {advice}")
    # With no sample to judge by its looks, valid UTF-8 is always taken as UTF-8, however odd its text.
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=list(ENCODINGS), preemptive_behaviour=False).best()
    if match is None:
        raise UsageError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return with_plain_spaces(_without_nuls(str(match)))
