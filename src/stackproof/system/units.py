"""Sizes and durations as people type and read them."""

import re

from stackproof.errors import UsageError

GIB = 1 << 30


def parse_bytes(text: str) -> int:
    """Suffixes are powers of 1024, as in nccl-tests and Docker."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", text.strip(), re.IGNORECASE)
    size = int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())) if match else 0
    if size < 1:
        raise UsageError(f"{text!r} is not a size. Write it like 8, 64K, 16M or 2G.")
    return size


def parse_seconds(text: str, or_zero: bool = False) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(s|m|min|h)?", text.strip().lower())
    if not match or not (float(match[1]) or or_zero):
        raise UsageError(f"{text!r} is not a duration. Write it like 90s, 20m or 2h.")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[(match[2] or "s")[0]]


def show_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def show_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def show_gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
