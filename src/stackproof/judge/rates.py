"""Outcomes as k of n: their intervals, and whether a candidate fails a hazard worse than the baseline."""

import enum
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.judge import stats, traits
from stackproof.judge.enums import Change, Verdict
from stackproof.store import Manifest, Run, Traits, Trial
from stackproof_suites.protocol import Outcome

# The run's 1% chance of calling a hazard worse by luck, shared between the planned trials and the confirmations.
PLANNED_ALPHA = 0.002
CONFIRMATION_ALPHA = 0.008
SUSPECT_P = 0.1
FEW_TRIALS = 10


class Severity(enum.IntEnum):
    """How bad an outcome is. An error and a crash are equally bad."""

    NONE = 0
    FAILS = 1
    HANGS = 2
    WRONG = 3


SEVERITY = {
    Outcome.OK: Severity.NONE,
    Outcome.ERROR: Severity.FAILS,
    Outcome.CRASH: Severity.FAILS,
    Outcome.HANG: Severity.HANGS,
    Outcome.WRONG: Severity.WRONG,
}
VERDICTS = {Severity.FAILS: Verdict.REGRESSES, Severity.HANGS: Verdict.HANGS, Severity.WRONG: Verdict.WRONG}


def counts(trials: Sequence[Trial]) -> dict[Outcome, int]:
    seen = Counter(trial.outcome for trial in trials)
    return {outcome: seen[outcome] for outcome in Outcome}


@functools.lru_cache(maxsize=stats.CACHED_RESULTS)
def interval(k: int, n: int) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of k failures in n trials. It is one-sided when nothing failed."""
    from scipy.stats import binomtest  # slow to import

    test = binomtest(k, n, alternative="two-sided" if k else "less")
    low, high = test.proportion_ci(stats.CONFIDENCE)
    return float(low), float(high)


@functools.lru_cache(maxsize=stats.CACHED_RESULTS)
def p_more(k: int, n: int, other_k: int, other_n: int) -> float:
    """Return the one-sided p-value of Fisher's exact test that k of n is a higher rate than the other."""
    if k == 0:
        return 1.0
    from scipy.stats import fisher_exact  # slow to import

    table = [[k, n - k], [other_k, other_n - other_k]]
    return stats.rounded_p(fisher_exact(table, alternative="greater").pvalue)


@dataclass(frozen=True)
class RateChange:
    """How a candidate's outcomes in one check compare with its baseline's."""

    change: Change
    severity: Severity = Severity.NONE  # of the worst outcome that is more frequent
    looks_worse: bool = False  # but is not shown to be


Table = tuple[int, int, int, int]  # k of n on the candidate, and on the baseline


def _at_least(trials: Sequence[Trial], level: Severity) -> int:
    return sum(SEVERITY[trial.outcome] >= level for trial in trials)


def _tables(ours: Sequence[Trial], theirs: Sequence[Trial], levels: Sequence[Severity]) -> dict[Table, Severity]:
    """How often each side was at least this bad. Levels that nothing reached, or that count alike, are one test."""
    tables: dict[Table, Severity] = {}
    for level in levels:
        our_count = _at_least(ours, level)
        their_count = _at_least(theirs, level)
        if 0 < our_count + their_count < len(ours) + len(theirs):
            tables.setdefault((our_count, len(ours), their_count, len(theirs)), level)
    return tables


def _worse_at(tables: dict[Table, Severity], alpha: float) -> Severity:
    """The worst severity that is significantly more frequent."""
    significant = [level for table, level in tables.items() if p_more(*table) <= alpha / len(tables)]
    return max(significant, default=Severity.NONE)


def _looks_worse(table: Table, level: Severity) -> bool:
    k, n, other_k, other_n = table
    if p_more(*table) <= SUSPECT_P:
        return True
    if not other_k:  # the baseline has never shown it
        return level is Severity.WRONG or k / n >= 0.25
    # A few trials can be significant of nothing, so there the plain difference counts.
    return min(n, other_n) < FEW_TRIALS and k / n - other_k / other_n >= 0.5


def _confirmation_alpha(batch: int, confirmed: int) -> float:
    """The shares of the first, second and later confirmations add up to 1, so a later one never undoes an earlier."""
    return CONFIRMATION_ALPHA / (batch * (batch + 1)) / confirmed


def trials_to_confirm(batch: int, confirmed: int) -> int:
    """The fewest fresh trials a side that can show a hazard worse, when `confirmed` candidates share a batch."""
    return stats.least_launches(_confirmation_alpha(batch, confirmed))


def _confirmed_at(run: Run, stack: str, check: str, levels: Sequence[Severity]) -> Severity:
    """The worst severity that fresh trials show to be more frequent. The first trials were picked for looking bad."""
    sides = [[trial for trial in run.of(name, check) if trial.confirming] for name in (stack, run.baseline_of(stack))]
    batches = sorted({trial.look for trial in sides[0] if trial.look})
    candidates = [name for name in run.entries if run.baseline_of(name) != name]
    for batch in batches:
        # Only what was rerun is corrected for.
        confirmed = sum(any(t.confirming and t.look == batch for t in run.of(name, check)) for name in candidates)
        ours, theirs = ([trial for trial in side if batches[0] <= trial.look <= batch] for side in sides)
        if level := _worse_at(_tables(ours, theirs, levels), _confirmation_alpha(batch, confirmed)):
            return level
    return Severity.NONE


def _levels(declared: Traits) -> tuple[Severity, ...]:
    """The severities that count. For a mistake, a prompt error is as good as getting away with it."""
    if declared.must_be_ok or declared.should_work:
        return Severity.WRONG, Severity.HANGS, Severity.FAILS
    return Severity.WRONG, Severity.HANGS


def _planned_alpha(manifest: Manifest) -> float:
    hazards = sum(not traits.of(manifest, name).must_be_ok for name in manifest.checks)
    return PLANNED_ALPHA / max(hazards, 1) / max(len(manifest.stacks) - 1, 1)


def compare(run: Run, stack: str, check: str) -> RateChange:
    """Whether a stack ends a check badly more or less often than its baseline."""
    ours = run.of(stack, check)
    theirs = run.of(run.baseline_of(stack), check)
    if not ours or not theirs:
        return RateChange(Change.INCONCLUSIVE)
    levels = _levels(traits.of(run.manifest, check))
    tables = _tables(ours, theirs, levels)
    if not tables:  # every trial of both ended alike
        return RateChange(Change.SAME)
    if traits.of(run.manifest, check).undefined:
        return RateChange(Change.INCONCLUSIVE)
    alpha = _planned_alpha(run.manifest)
    our_planned, their_planned = ([trial for trial in side if not trial.confirming] for side in (ours, theirs))
    level = _worse_at(_tables(our_planned, their_planned, levels), alpha) or _confirmed_at(run, stack, check, levels)
    if level:
        return RateChange(Change.WORSE, level)
    if any(_looks_worse(table, level) for table, level in tables.items()):
        return RateChange(Change.INCONCLUSIVE, looks_worse=True)
    return RateChange(Change.BETTER if _worse_at(_tables(theirs, ours, levels), alpha) else Change.SAME)
