"""Tells what a job's output shows: work, or only that it is waiting."""

import re
from typing import Dict, Set, Tuple

# What follows a complaint this closely may be the rest of it, as with Horovod's list of missing ranks.
BURST_S = 0.2
REMEMBERED = 10000
LONGEST_LINE = 4096
_WAITING = re.compile(
    rb"(?i)retry|timed out|still waiting|waiting (?:for|in|on)|failed to connect|connection refused|stall_inspector"
    rb"|missing ranks"
)
_VARYING = re.compile(rb"0x[0-9a-f]+|\d+")
# As tqdm draws it: a label, a bar, and then how much is done of how much.
_BAR = re.compile(rb"([^|]*?) *\d+%\|[^|]*\| *([\d.]+[kMGT]?)/([\d.]+[kMGT]?)")


class Output:
    def __init__(self, now: float) -> None:
        self.new_t = now  # the last output that was more than a repeated complaint
        self.bar_t = now  # the last advance of a progress bar
        self._pending = b""
        self._seen: Set[bytes] = set()
        self._bars: Dict[Tuple[bytes, bytes], bytes] = {}
        self._complained_t = float("-inf")

    def _is_new(self, key: bytes) -> bool:
        new = key not in self._seen
        if len(self._seen) > REMEMBERED:
            self._seen.clear()
        self._seen.add(key)
        return new

    def _is_progress(self, line: bytes, now: float) -> bool:
        if _WAITING.search(line):
            self._complained_t = now
            return self._is_new(_VARYING.sub(b"#", line))
        if now - self._complained_t < BURST_S:
            return self._is_new(line)
        return True

    def _follow_bar(self, line: bytes, now: float) -> None:
        bar = _BAR.match(line) if b"%|" in line else None
        if not bar:
            return
        if len(self._bars) > REMEMBERED:
            self._bars.clear()
        label, done, total = bar.groups()
        if self._bars.get((label, total), done) != done:
            self.bar_t = now
        self._bars[label, total] = done

    def shows_progress(self, data: bytes, now: float) -> bool:
        *lines, rest = re.split(rb"[\r\n]", self._pending + data)
        self._pending = rest[-LONGEST_LINE:]
        lines = [line[:LONGEST_LINE] for line in lines if line.strip()]
        for line in (*lines, self._pending):
            self._follow_bar(line, now)
        new = [self._is_progress(line, now) for line in lines]
        # A row of dots has no end of line, and is progress too.
        unfinished = bool(rest.strip()) and not _WAITING.search(rest) and now - self._complained_t >= BURST_S
        progressed = any(new) or unfinished
        if progressed:
            self.new_t = now
        return progressed
