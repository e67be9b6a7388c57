"""The words for a comparison of times."""

import math

from stackproof.judge.compare import Comparison
from stackproof.judge.enums import Change, SizeRange
from stackproof.report import phrases
from stackproof.report.summary import Tone


def sizes(comparison: Comparison) -> str:
    """Name the sizes that a comparison covers. The text is empty if its check has no sizes."""
    if comparison.range is SizeRange.WHOLE:
        return ""
    span = phrases.size_span(comparison.sizes[0], comparison.sizes[-1])
    return f"at {span}" if comparison.range is SizeRange.ONE_SIZE else f"in the {comparison.range} range ({span})"


def where(comparison: Comparison) -> str:
    """Name the sizes and the settings that a comparison covers."""
    series = comparison.series
    if series.measure:
        return series.measure.value
    if comparison.is_of_a_kernel:
        return series.kernel_title
    parts = (sizes(comparison), phrases.ranks(series.ranks, series.nodes), series.dtype, series.mode)
    return ", ".join(filter(None, parts))


def factor(comparison: Comparison) -> str:
    """Say how much more the candidate takes, as in "1.40x the time"."""
    measure = comparison.series.measure
    what = "memory" if measure and measure.is_memory else "time"
    return f"{math.exp(comparison.shift.estimate):.2f}x the {what}"


def ratio(comparison: Comparison) -> str:
    """Give the factor with its interval."""
    shift = comparison.shift
    if not math.isfinite(shift.high):
        return f"{factor(comparison)} (too few launches for an interval)"
    return f"{factor(comparison)} ({math.exp(shift.low):.2f} to {math.exp(shift.high):.2f})"


def tone(comparison: Comparison) -> Tone:
    if comparison.change is Change.WORSE:
        return "bad"
    return "doubt" if comparison.open else "plain"
