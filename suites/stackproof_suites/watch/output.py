"""Tells a job's new output from a warning that it merely repeats."""

import re
from typing import Set

# What follows a warning this closely may be the rest of it, as with Horovod's list of missing ranks.
BURST_S = 0.2
REMEMBERED = 10000
LONGEST_LINE = 4096
_WARNING = re.compile(
    rb"(?i:warn|retry|timed out|still waiting|waiting (?:for|in|on))|\bERROR\b|\[[WE][\d ]|\b[WE]\d{4} |: [WE] "
)
_VARYING = re.compile(rb"0x[0-9a-f]+|\d+")


class Output:
    def __init__(self) -> None:
        self._pending = b""
        self._seen: Set[bytes] = set()
        self._warned_t = float("-inf")

    def _is_new(self, key: bytes) -> bool:
        new = key not in self._seen
        if len(self._seen) > REMEMBERED:
            self._seen.clear()
        self._seen.add(key)
        return new

    def _line(self, line: bytes, now: float) -> bool:
        if _WARNING.search(line):
            self._warned_t = now
            return self._is_new(_VARYING.sub(b"#", line))
        return self._is_new(line) if now - self._warned_t < BURST_S else True

    def shows_progress(self, data: bytes, now: float) -> bool:
        *lines, rest = re.split(rb"[\r\n]", self._pending + data)
        self._pending = rest[-LONGEST_LINE:]
        new = [self._line(line[:LONGEST_LINE], now) for line in lines if line.strip()]
        # A row of dots has no end of line, and is progress too.
        return any(new) or (bool(rest.strip()) and not _WARNING.search(rest) and now - self._warned_t >= BURST_S)
