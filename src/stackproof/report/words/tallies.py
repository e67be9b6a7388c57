"""Counts of outcomes, and the rates that they rule out, in words."""

import math
from collections.abc import Sequence

from stackproof.judge.rates import counts, interval
from stackproof.store import Trial
from stackproof_suites.protocol import Outcome


def tally(trials: Sequence[Trial]) -> str:
    """Count the failures, the worst first, as in `2 hang, 1 error of 30`."""
    if not trials:
        return "not run"
    seen = {outcome: count for outcome, count in reversed(counts(trials).items()) if count}
    if len(seen) > 1:
        seen.pop(Outcome.OK, None)
    listed = ", ".join(f"{count} {outcome}" for outcome, count in seen.items())
    return f"{listed} of {len(trials)}"


def upper_bound(n: int) -> str:
    """Give the failure rate that n clean trials rule out, rounded up."""
    high = interval(0, n)[1]
    return f"{math.ceil(high * 100)}%" if high > 0.01 else f"{math.ceil(high * 1000) / 10}%"


def between(k: int, n: int) -> str:
    """Give the interval of k in n, rounded outwards."""
    low, high = interval(k, n)
    return f"{math.floor(low * 100)}% to {math.ceil(high * 100)}%"


def describe(k: int, n: int) -> str:
    """Give k of n with its interval, as in `3 of 30 (2% to 27%)`."""
    return f"{k} of {n} ({between(k, n)})" if k else f"0 of {n}: under {upper_bound(n)}"
