"""Sizes and durations as people type and read them."""

import re

from stackproof.errors import UsageError

GIB = 1 << 30
LARGEST_BYTES = 16 << 40
LONGEST_DAYS = 365
_NUMBER = r"(\d+(?:\.\d+)?)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])i?)?b?")
_DURATION = re.compile(rf"(?:{_NUMBER}\s*h)?\s*(?:{_NUMBER}\s*m(?:in)?)?\s*(?:{_NUMBER}\s*s)?")
_BYTES_IN = {None: 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def parse_bytes(text: str) -> int:
    """Read a size such as 64K. Suffixes are powers of 1024, as in nccl-tests and Docker."""
    match = _SIZE.fullmatch(text.strip().lower())
    size = float(match[1]) * _BYTES_IN[match[2]] if match else 0
    if size < 1:
        raise UsageError(f"{text!r} is not a size. Write it like 8, 64K, 16M or 2G.")
    if size > LARGEST_BYTES:
        raise UsageError(
            f"The size {text[:40]!r} is over the limit of {show_bytes(LARGEST_BYTES)}. Give a smaller one."
        )
    return int(size)


def parse_seconds(text: str, or_zero: bool = False) -> float:
    """Read a duration such as 90s or 1h30m. A bare number is in seconds."""
    written = text.strip().lower()
    if re.fullmatch(_NUMBER, written):
        written += "s"
    match = _DURATION.fullmatch(written)
    if written and match:
        hours, minutes, seconds = (float(part or 0) for part in match.groups())
        total = hours * 3600 + minutes * 60 + seconds
        if total > LONGEST_DAYS * 24 * 3600:
            raise UsageError(
                f"The duration {text[:40]!r} is over the limit of {LONGEST_DAYS} days. Give a shorter one."
            )
        if total or or_zero:
            return total
    raise UsageError(f"{text!r} is not a duration. Write it like 90s, 20m or 1h30m.")


def show_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def show_seconds(seconds: float) -> str:
    milliseconds = round(seconds * 1000, 4)
    if milliseconds < 999.5:
        return f"{milliseconds:.3g} ms"
    if seconds < 100:
        return f"{seconds:.3g} s"
    minutes = round(seconds / 60)
    if minutes < 120:
        return f"{minutes} min"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if minutes else f"{hours} h"


def show_gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
