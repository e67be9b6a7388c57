"""What one check showed on one stack."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from stackproof.diagnose import nodes, stack_diff
from stackproof.diagnose.blame import Blame, blame
from stackproof.judge import rates
from stackproof.judge.compare import Comparison
from stackproof.judge.explanation import NO_EXPLANATION, Explanation
from stackproof.store import Acceptance, Json, Run, SkipCause, Trial
from stackproof.system import units
from stackproof_suites.protocol import OUTCOMES, PHASES


def place(each: Comparison) -> str:
    sizes = " to ".join(dict.fromkeys(units.show_bytes(size) for size in (each.sizes[0], each.sizes[-1])))
    return {"whole": "", "one size": f"at {sizes}"}.get(each.range, f"in the {each.range} range ({sizes})")


def where(each: Comparison) -> str:
    """The sizes and the settings that a comparison covers, in words."""
    series = each.series
    ranks = f"{series.ranks} ranks" + f" on {series.nodes} nodes" * (series.nodes > 1)
    return ", ".join(filter(None, (place(each), ranks, series.dtype, series.mode)))


def ratio(each: Comparison) -> str:
    low, high = math.exp(each.shift.low), math.exp(each.shift.high)
    interval = f"{low:.2f} to {high:.2f}" if math.isfinite(high) else "too few launches for an interval"
    return f"{math.exp(each.shift.estimate):.2f}x the time ({interval})"


def describe(each: Comparison) -> str:
    return f"{each.series.check} takes {ratio(each)}{',' * (each.range == 'whole')} {where(each)}."


@dataclass(eq=False)
class CheckResult:
    stack: str
    check: str
    trials: list[Trial]
    skipped: str | None = None
    skip_cause: SkipCause | None = None
    lost: bool = False  # the baseline has this collective, and this stack has not
    change: str = "skipped"
    looks_worse: bool = False  # a hazard that is not shown to be
    severity: int = 0  # of the hazard outcome that is worse than on the baseline
    comparisons: list[Comparison] = field(default_factory=list)
    example: Trial | None = None  # the first trial with the worst outcome
    blame: Blame = field(default_factory=Blame)
    fallback: str | None = None  # NCCL fell back to sockets, which is a finding whatever the times
    should_work: bool = False
    acquitted: bool = False  # a bad node is at fault
    bad_nodes: dict[str, str] = field(default_factory=dict)  # as tests of pairs showed
    why: Explanation | None = None
    accepted: Acceptance | None = None

    @property
    def hazard(self) -> bool:
        return self.check.startswith("hazard/")

    @property
    def failed(self) -> int:
        return sum(trial.outcome != "ok" for trial in self.trials)

    @property
    def worst(self) -> str:
        return self.example.outcome if self.example else "ok" if self.trials else "skipped"

    @property
    def hazardous(self) -> bool:
        """It ends in a way that would hurt a real job. For a mistake, a prompt error does not."""
        return self.worst in ("hang", "wrong") or (self.should_work and bool(self.failed))

    @property
    def slower(self) -> list[Comparison]:
        return [each for each in self.comparisons if each.change == "worse"]

    @property
    def phase(self) -> str | None:
        seen = Counter(trial.phase for trial in self.trials if trial.outcome == self.worst and trial.phase)
        return seen.most_common(1)[0][0] if seen else None

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for trial in self.trials for note in trial.notes))

    @property
    def rate(self) -> str | None:
        return rates.describe(self.failed, len(self.trials)) if self.trials else None

    @property
    def failed_after_s(self) -> float | None:
        seconds = [t.failed_after_s for t in self.trials if t.outcome == self.worst and t.failed_after_s is not None]
        return round(statistics.median(seconds), 3) if seconds else None

    @property
    def phases_s(self) -> dict[str, float]:
        """Medians over the healthy trials on the most ranks."""
        most = max((trial.ranks for trial in self.trials), default=0)
        timed = [t.phases_s for t in self.trials if t.timed and t.ranks == most]
        if not timed or not self.check.startswith("init/"):
            return {}
        return {phase: round(statistics.median(each.get(phase, 0) for each in timed), 6) for phase in PHASES}

    def as_json(self) -> Json:
        return {
            "stack": self.stack,
            "check": self.check,
            "trials": len(self.trials),
            "outcomes": rates.counts(self.trials),
            "change": self.change,
            "phase": self.phase,
            "suspect_ranks": list(self.blame.ranks),
            "suspect_nodes": list(self.bad_nodes or self.blame.nodes),
            **(self.why.as_json() if self.why else NO_EXPLANATION),
            "accepted": self.accepted.model_dump(mode="json") if self.accepted else None,
            "reason": self.skipped,
            "skip_cause": self.skip_cause,
            "blame": self.blame.text or None,
            "message": self.example.message if self.example else None,
            "wrong": self.example.wrong if self.example else [],
            "failure_rate": self.rate,
            "failure_interval": [round(x, 5) for x in rates.interval(self.failed, len(self.trials))]
            if self.trials
            else None,
            "failed_after_s": self.failed_after_s,
            "phases_s": self.phases_s,
            "notes": self.notes,
        }


def _timed_change(comparisons: Sequence[Comparison]) -> str:
    gated = {each.change for each in comparisons if each.primary or each.suspect or each.open}
    if "worse" in gated:
        return "worse"
    if "better" in gated and not any(each.open for each in comparisons):
        return "better"
    return "inconclusive" if "inconclusive" in gated else "same"


def _change(run: Run, result: CheckResult) -> None:
    baseline = run.of(run.baseline_of(result.stack), result.check)
    by_rate = rates.compare(run, result.stack, result.check)
    if result.hazard:
        result.change, result.severity, result.looks_worse = by_rate.change, by_rate.severity, by_rate.looks_worse
    elif result.failed:
        # One failure is a finding. It is no change only if the baseline fails as badly.
        as_bad = any(rates.SEVERITY[trial.outcome] >= rates.SEVERITY[result.worst] for trial in baseline)
        result.change = by_rate.change if as_bad else "worse"
    elif not result.slower and (by_rate.change == "better" or not any(trial.outcome == "ok" for trial in baseline)):
        result.change = "better" if baseline else "inconclusive"
    elif not result.comparisons and (result.check.startswith("bench/") or result.check == "init/startup"):
        result.change = "inconclusive"
    else:
        result.change = _timed_change(result.comparisons)


def _skipped(run: Run, result: CheckResult) -> None:
    skip = run.skips.get((result.stack, result.check))
    if not skip:
        result.skipped = "the stack is broken" if run.facts[result.stack].broken else "not run"
        return
    result.skipped, result.skip_cause = skip.reason, skip.cause
    if skip.cause == "missing" and run.of(run.baseline_of(result.stack), result.check):
        result.lost, result.change = True, "worse"


def judge_check(run: Run, stack: str, check: str, comparisons: Sequence[Comparison]) -> CheckResult:
    result = CheckResult(stack, check, run.of(stack, check), should_work=check in run.manifest.should_work)
    if not result.trials:
        _skipped(run, result)
        return result
    result.comparisons, result.bad_nodes = list(comparisons), nodes.blamed(run, stack, check)
    worst = max(result.trials, key=lambda trial: OUTCOMES.index(trial.outcome))
    if worst.outcome != "ok":
        result.example, result.blame = worst, blame(worst)
    if stack == run.baseline_of(stack):
        result.change = "baseline"
    else:
        _change(run, result)
        benchmarks = [name for name in run.manifest.checks if name.startswith("bench/") and run.of(stack, name)]
        if [check] == benchmarks[:1]:
            result.fallback = stack_diff.socket_fallback(run, stack)
            result.change = "worse" if result.fallback else result.change
    return result
