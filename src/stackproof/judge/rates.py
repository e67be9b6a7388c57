"""Outcomes as k of n: their intervals, and whether a candidate fails a hazard worse than the baseline."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.store import Run, Trial
from stackproof_suites.outcome import OUTCOMES

ALPHA = 0.01
LOOKS = 4  # the planned trials, and three top-ups
SEVERITY = {"ok": 0, "error": 1, "crash": 1, "hang": 2, "wrong": 3}


def counts(trials: Sequence[Trial]) -> dict[str, int]:
    seen: Counter[str] = Counter(trial.outcome for trial in trials)
    return {outcome: seen[outcome] for outcome in OUTCOMES}


def tally(trials: Sequence[Trial]) -> str:
    failed = [f"{count} {outcome}" for outcome, count in reversed(counts(trials).items()) if count and outcome != "ok"]
    if not trials:
        return "not run"
    return f"{', '.join(failed) or f'{len(trials)} ok'} of {len(trials)}"


def interval(k: int, n: int) -> tuple[float, float]:
    """Clopper-Pearson at 95%; one-sided when nothing failed."""
    if k == 0:
        return 0.0, 1 - math.pow(0.05, 1 / n)
    from scipy.special import betaincinv  # slow to import, and a clean run never needs it

    return float(betaincinv(k, n - k + 1, 0.025)), 1.0 if k == n else float(betaincinv(k + 1, n - k, 0.975))


def describe(k: int, n: int) -> str:
    low, high = interval(k, n)
    if k == 0:
        return (
            f"0 of {n}: under {math.ceil(high * 100)}%"
            if high > 0.01
            else f"0 of {n}: under {math.ceil(high * 1000) / 10}%"
        )
    return f"{k} of {n} ({math.floor(low * 100)}% to {math.ceil(high * 100)}%)"


def p_more(k: int, n: int, other_k: int, other_n: int) -> float:
    """Fisher's exact test, one-sided: k of n is a higher rate than the other."""
    total = k + other_k
    ways = sum(math.comb(n, x) * math.comb(other_n, total - x) for x in range(k, min(n, total) + 1))
    return ways / math.comb(n + other_n, total)


@dataclass(frozen=True)
class RateChange:
    change: str
    severity: int = 0  # of the worst outcome that is more frequent
    looks_worse: bool = False  # but is not shown to be


def compare(run: Run, stack: str, check: str) -> RateChange:
    manifest = run.manifest
    ours, theirs = run.of(stack, check), run.of(run.baseline_of(stack), check)
    if not ours or not theirs:
        return RateChange("inconclusive")
    # For a mistake, a prompt error is as good as getting away with it.
    levels = (3, 2) if check.startswith("hazard/") and check not in manifest.should_work else (3, 2, 1)
    hazards = max(sum(name.startswith("hazard/") for name in manifest.checks), 1)
    alpha = ALPHA / hazards / (len(manifest.stacks) - 1 or 1) / LOOKS / len(levels)
    looks_worse = better = False
    for level in levels:
        mine, base = ((sum(SEVERITY[t.outcome] >= level for t in side), len(side)) for side in (ours, theirs))
        p = p_more(*mine, *base)
        if p <= alpha:
            return RateChange("worse", level)
        excess = mine[0] / mine[1] - base[0] / base[1]
        looks_worse |= p <= 0.1 or (excess >= 0.25 and min(mine[1], base[1]) < 10)
        better |= p_more(*base, *mine) <= alpha
    return RateChange("inconclusive", looks_worse=True) if looks_worse else RateChange("better" if better else "same")
