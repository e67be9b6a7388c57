"""Writes a file whole or not at all."""

import contextlib
import os
from pathlib import Path

from stackproof.errors import Halted


def write_text(path: Path, text: str) -> None:
    """Write a file. A failure leaves what was there before, and raises an error that names the file."""
    part = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        part.unlink(missing_ok=True)
        part.write_text(text, encoding="utf-8", errors="replace")
        os.replace(part, path)
    except OSError as error:
        raise Halted(f"{path} cannot be written: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            part.unlink()
