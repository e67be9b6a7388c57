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
    # Its ends are quantiles of beta distributions. Every report needs them, and scipy.stats is slower to import.
    from scipy.special import betaincinv

    if k == 0:
        return 0.0, float(betaincinv(1, n, stats.CONFIDENCE))
    tail = (1 - stats.CONFIDENCE) / 2
    low = betaincinv(k, n - k + 1, tail)
    high = betaincinv(k + 1, n - k, 1 - tail) if k < n else 1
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
    looks_worse: bool = False  # the candidate seems worse, but is not shown to be


Table = tuple[int, int, int, int]  # k of n on the candidate, and on the baseline


def _at_least(trials: Sequence[Trial], level: Severity) -> int:
    return sum(SEVERITY[trial.outcome] >= level for trial in trials)


def _tables(ours: Sequence[Trial], theirs: Sequence[Trial], levels: Sequence[Severity]) -> dict[Table, Severity]:
    """Count how often each side was at least this bad. Levels that count alike are one test."""
    tables: dict[Table, Severity] = {}
    for level in levels:
        our_count = _at_least(ours, level)
        their_count = _at_least(theirs, level)
        if 0 < our_count + their_count < len(ours) + len(theirs):
            tables.setdefault((our_count, len(ours), their_count, len(theirs)), level)
    return tables


def _worse_at(tables: dict[Table, Severity], alpha: float) -> Severity:
    """Return the worst severity that is significantly more frequent."""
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


def _confirmation_alpha(number: int, stacks: int) -> float:
    """Return one confirmation's level. The levels add up to the total, so a later one never undoes an earlier."""
    return CONFIRMATION_ALPHA / (number * (number + 1)) / stacks


def trials_to_confirm(number: int, stacks: int) -> int:
    """Return the fewest fresh trials a side that can show a hazard worse, in a confirmation of `stacks` stacks."""
    return stats.least_launches(_confirmation_alpha(number, stacks))


def _fresh(run: Run, stack: str, check: str, first: int, last: int) -> list[Trial]:
    """Return a stack's trials in the confirmations from `first` to `last`. A trial's `look` is that number."""
    return [trial for trial in run.of(stack, check) if trial.confirming and first <= trial.look <= last]


def _confirmed_at(run: Run, stack: str, check: str, levels: Sequence[Severity]) -> Severity:
    """Return the worst severity that fresh trials show to be more frequent. The first were picked for looking bad."""
    numbers = sorted({trial.look for trial in run.of(stack, check) if trial.confirming and trial.look})
    candidates = [name for name in run.entries if run.baseline_of(name) != name]
    for number in numbers:
        # Only the candidates that were rerun are corrected for.
        rerun = [name for name in candidates if _fresh(run, name, check, number, number)]
        ours = _fresh(run, stack, check, numbers[0], number)
        theirs = _fresh(run, run.baseline_of(stack), check, numbers[0], number)
        if level := _worse_at(_tables(ours, theirs, levels), _confirmation_alpha(number, len(rerun))):
            return level
    return Severity.NONE


def _levels(declared: Traits) -> tuple[Severity, ...]:
    """Return the severities that count. For a mistake, a prompt error is as good as getting away with it."""
    if declared.must_be_ok or declared.should_work:
        return Severity.WRONG, Severity.HANGS, Severity.FAILS
    return Severity.WRONG, Severity.HANGS


def _planned_alpha(manifest: Manifest) -> float:
    hazards = sum(not traits.of(manifest, name).must_be_ok for name in manifest.checks)
    return PLANNED_ALPHA / max(hazards, 1) / max(len(manifest.stacks) - 1, 1)


def compare(run: Run, stack: str, check: str) -> RateChange:
    """Find whether a stack ends a check badly more or less often than its baseline."""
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
    our_planned = [trial for trial in ours if not trial.confirming]
    their_planned = [trial for trial in theirs if not trial.confirming]
    level = _worse_at(_tables(our_planned, their_planned, levels), alpha) or _confirmed_at(run, stack, check, levels)
    if level:
        return RateChange(Change.WORSE, level)
    if any(_looks_worse(table, level) for table, level in tables.items()):
        return RateChange(Change.INCONCLUSIVE, looks_worse=True)
    return RateChange(Change.BETTER if _worse_at(_tables(theirs, ours, levels), alpha) else Change.SAME)
