"""Reads a workload's step times, throughput and losses from its output."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator

from stackproof.planning.workloads import Patterns
from stackproof.system.text import strip_ansi
from stackproof_suites.protocol import Source, Steps, Training
from stackproof_suites.watch import step_log

LONGEST_QUOTE = 500
FEW_RATES = 5
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_GROUP = re.compile(r"\(\?P<\w+>|\((?!\?)")
_NOT_FINITE = r"[-+]?(?i:nan|inf(?:inity)?)\b|"
# As inference jobs print it: "41.5 tokens/s", or "tokens/s: 41.5".
_NUMBER = r"(?<![\w.,])(\d[\d,]{0,20}(?:\.\d{1,20})?)"
_RATE = r"\b(?:tok(?:en)?|sample|image|img|req(?:uest)?|sequence|quer(?:y|ie))s?(?:/|[ _]per[ _])s(?:ec(?:ond)?)?\b"
_USUAL_RATES = (
    re.compile(rf"""{_RATE}["']? ?[:=] ?{_NUMBER}""", re.IGNORECASE),
    re.compile(rf"{_NUMBER} ?{_RATE}", re.IGNORECASE),
)


def _taking_nan(pattern: re.Pattern[str]) -> re.Pattern[str]:
    """Return the same pattern, with a group that also takes a NaN or an infinity."""
    text = pattern.pattern
    for bracket in _GROUP.finditer(text):
        # The group opens at the one bracket without which there is no group.
        with contextlib.suppress(re.error):
            if not re.compile(f"{text[: bracket.start()]}(?:{text[bracket.end() :]}").groups:
                return re.compile(text[: bracket.end()] + _NOT_FINITE + text[bracket.end() :])
    return pattern


def _numbers(pattern: re.Pattern[str] | None, line: str) -> Iterator[float]:
    """Yield every number that the pattern finds, since ranks that print at once may share a line."""
    for match in pattern.finditer(line) if pattern else ():
        text = (match[1] or "").strip().rstrip(",;").strip("'\"")
        with contextlib.suppress(ValueError):
            yield float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)


def _positive(numbers: Iterator[float]) -> list[float]:
    return [number for number in numbers if math.isfinite(number) and number > 0]


class Printed:
    """The figures that one launch has printed so far."""

    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        self._has_speed = bool(patterns.step_time or patterns.throughput)
        self._loss = _taking_nan(patterns.loss) if patterns.loss else None
        self._seconds: list[float] = []
        self._came_s: list[float] = []  # when each of those was read
        self._losses: list[float] = []
        self.last_line = ""

    def _step_times(self, line: str) -> list[float]:
        patterns = self._patterns
        if patterns.step_time:
            return [time * patterns.step_time_unit_s for time in _positive(_numbers(patterns.step_time, line))]
        for pattern in [patterns.throughput] if patterns.throughput else _USUAL_RATES:
            if rates := _positive(_numbers(pattern, line)):
                return [1 / rate for rate in rates]
        return []

    def read(self, text: str, after_s: float) -> None:
        """Read whole lines, which came this long after the job was started."""
        for line in strip_ansi(text).split("\n"):
            self.last_line = line.strip()[:LONGEST_QUOTE] or self.last_line
            times = self._step_times(line)
            self._seconds += times
            self._came_s += [after_s] * len(times)
            self._losses += _numbers(self._loss, line)

    def _steps(self) -> Steps | None:
        if not self._seconds:
            return None
        source = Source.OUTPUT if self._patterns.step_time else Source.THROUGHPUT
        # As with the hooks, the first step belongs to the start. But a few rates are each the sum of a phase.
        is_summary = source is Source.THROUGHPUT and len(self._seconds) < FEW_RATES
        return Steps(
            source,
            len(self._seconds),
            first_s=round(self._came_s[0], 4),
            seconds=step_log.curve(self._seconds if is_summary else self._seconds[1:]),
            last_s=round(self._came_s[-1], 4),
            between_lines=step_log.curve([after - before for before, after in itertools.pairwise(self._came_s)]),
        )

    def over(self, seen: Training) -> Training:
        """Put the printed figures in the place of the hooks'. A pattern does so even if it never matched."""
        if self._has_speed or not seen.steps:
            seen = seen._replace(steps=self._steps())
        if self._loss:
            seen = seen._replace(losses=step_log.losses(Source.OUTPUT, [self._losses]), hook_losses=seen.losses)
        return seen
