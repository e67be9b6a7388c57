"""Reading a file that a person wrote or saved, on any system."""

import codecs
import os
from pathlib import Path

from stackproof.errors import UsageError
from stackproof.system import units


def read_text(path: Path, most_bytes: int, advice: str) -> str:
    try:
        with open(path, "rb") as stream:
            data = b"" if os.path.getsize(path) > most_bytes else stream.read(most_bytes + 1)
            too_large = max(len(data), os.path.getsize(path)) > most_bytes
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if too_large:
        raise UsageError(f"{path} is over the limit of {units.show_bytes(most_bytes)}. {advice}")
    try:
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\u00a0", " ")
