"""Outcomes as k of n: their intervals, and whether a candidate fails a hazard worse than the baseline."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.judge import stats
from stackproof.store import Run, Trial
from stackproof_suites.protocol import OUTCOMES

# The run's 1% chance of calling a hazard worse by luck, shared between the planned trials and the confirmations.
PLANNED_ALPHA = 0.002
CONFIRMATION_ALPHA = 0.008
SUSPECT_P = 0.1
FEW_TRIALS = 10
SEVERITY = {"ok": 0, "error": 1, "crash": 1, "hang": 2, "wrong": 3}
VERDICTS = {1: "regresses", 2: "hangs", 3: "wrong"}  # by severity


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


Table = tuple[int, int, int, int]  # k of n on the candidate, and on the baseline


def _tables(ours: Sequence[Trial], theirs: Sequence[Trial], levels: Sequence[int]) -> dict[Table, int]:
    """How often each side was at least this bad. Levels that nothing reached, or that count alike, are one test."""
    tables: dict[Table, int] = {}
    for level in levels:
        mine, base = (sum(SEVERITY[trial.outcome] >= level for trial in side) for side in (ours, theirs))
        if 0 < mine + base < len(ours) + len(theirs):
            tables.setdefault((mine, len(ours), base, len(theirs)), level)
    return tables


def _worse_at(tables: dict[Table, int], alpha: float) -> int:
    """The worst severity that is significantly more frequent, or 0."""
    return max((level for table, level in tables.items() if p_more(*table) <= alpha / len(tables)), default=0)


def _looks_worse(k: int, n: int, other_k: int, other_n: int) -> bool:
    if p_more(k, n, other_k, other_n) <= SUSPECT_P:
        return True
    # A few trials can be significant of nothing, so there the plain difference counts.
    least_excess = 0.5 if other_k else 0.25
    return min(n, other_n) < FEW_TRIALS and k / n - other_k / other_n >= least_excess


def _confirmation_alpha(batch: int, confirmed: int) -> float:
    """The shares of the first, second and later confirmations add up to 1, so a later one never undoes an earlier."""
    return CONFIRMATION_ALPHA / (batch * (batch + 1)) / confirmed


def trials_to_confirm(batch: int, confirmed: int) -> int:
    """The fewest fresh trials a side that can show a hazard worse, when `confirmed` candidates share a batch."""
    return stats.least_launches(_confirmation_alpha(batch, confirmed))


def _confirmed_at(run: Run, stack: str, check: str, levels: Sequence[int]) -> int:
    """Only fresh trials count, as the first were picked for looking bad. So only what was rerun is corrected for."""
    sides = [[trial for trial in run.of(name, check) if trial.confirming] for name in (stack, run.baseline_of(stack))]
    batches = sorted({trial.look for trial in sides[0] if trial.look})
    candidates = [name for name in run.entries if run.baseline_of(name) != name]
    for batch in batches:
        confirmed = sum(any(t.confirming and t.look == batch for t in run.of(name, check)) for name in candidates)
        ours, theirs = ([trial for trial in side if batches[0] <= trial.look <= batch] for side in sides)
        if level := _worse_at(_tables(ours, theirs, levels), _confirmation_alpha(batch, confirmed)):
            return level
    return 0


def compare(run: Run, stack: str, check: str) -> RateChange:
    manifest = run.manifest
    ours, theirs = run.of(stack, check), run.of(run.baseline_of(stack), check)
    if not ours or not theirs:
        return RateChange("inconclusive")
    # For a mistake, a prompt error is as good as getting away with it.
    levels = (3, 2) if check.startswith("hazard/") and check not in manifest.should_work else (3, 2, 1)
    hazards = max(sum(name.startswith("hazard/") for name in manifest.checks), 1)
    alpha = PLANNED_ALPHA / hazards / max(len(manifest.stacks) - 1, 1)
    planned, planned_base = ([trial for trial in side if not trial.confirming] for side in (ours, theirs))
    level = _worse_at(_tables(planned, planned_base, levels), alpha) or _confirmed_at(run, stack, check, levels)
    if level:
        return RateChange("worse", level)
    if any(_looks_worse(*table) for table in _tables(ours, theirs, levels)):
        return RateChange("inconclusive", looks_worse=True)
    return RateChange("better" if _worse_at(_tables(theirs, ours, levels), alpha) else "same")
