"""What the experiments on a finding showed. A run asks the same questions to know when to stop."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stackproof.judge import rates, stats
from stackproof.judge.enums import ExperimentResult
from stackproof.store import Attempt, Run, SettingChange
from stackproof_suites.protocol import Outcome

# A dozen settings may be tried on one finding. Any failure rules a setting out, so that test can be the looser.
FAILURE_ALPHA = 0.005
SPEED_ALPHA = 0.001


def failures(attempts: Sequence[Attempt]) -> int:
    return sum(attempt.outcome != Outcome.OK for attempt in attempts)


def _log_times(attempts: Sequence[Attempt]) -> list[float]:
    return [math.log(attempt.time_us) for attempt in attempts if attempt.time_us]


@dataclass(frozen=True)
class Cost:
    """All-reduce with a setting, against the stack without it or, if that cannot run, against the baseline."""

    bytes: int
    busbw_gb_s: float
    launches: int
    against: Literal["unchanged", "baseline"] | None = None
    ratio: float | None = None


@dataclass(frozen=True)
class Experiment:
    """The trials of one check with and without one setting."""

    change: SettingChange
    cures: Literal["failure", "speed"]
    threshold: float
    changed: Sequence[Attempt] = ()
    unchanged: Sequence[Attempt] = ()
    costs: Sequence[Attempt] = ()

    @property
    def failed(self) -> bool:
        return bool(failures(self.changed))

    @property
    def gain(self) -> stats.Shift | None:
        """Return how much longer the unchanged stack takes."""
        sides = (_log_times(self.changed), _log_times(self.unchanged))
        return stats.shift(*sides) if all(sides) else None

    @property
    def time_ratio(self) -> float | None:
        """Return the time with the setting, over the time without."""
        gain = self.gain
        return math.exp(-gain.estimate) if gain else None

    @property
    def promising(self) -> bool:
        """Tell whether the setting seems to help, significantly or not."""
        if self.failed or not self.changed:
            return False
        if self.cures == "speed":
            gain = self.gain
            return bool(gain and gain.estimate > math.log1p(self.threshold))
        return bool(failures(self.unchanged))

    @property
    def verified(self) -> bool:
        """Tell whether the setting helps significantly."""
        if not self.promising:
            return False
        if self.cures == "speed":
            gain = self.gain
            return bool(gain and gain.p_larger <= SPEED_ALPHA)
        return rates.p_more(failures(self.unchanged), len(self.unchanged), 0, len(self.changed)) <= FAILURE_ALPHA

    @property
    def result(self) -> ExperimentResult:
        if self.verified:
            return ExperimentResult.VERIFIED
        if self.promising:
            return ExperimentResult.UNPROVEN
        if self.failed or self.gain:
            return ExperimentResult.NO_CURE
        return ExperimentResult.DID_NOT_RECUR

    def _bandwidth(self, side: str) -> float | None:
        figures = [attempt.busbw_gb_s for attempt in self.costs if attempt.side == side and attempt.busbw_gb_s]
        return statistics.median(figures) if figures else None

    @property
    def cost(self) -> Cost | None:
        ours = self._bandwidth("changed")
        if not ours:
            return None
        size = next(attempt.bytes for attempt in self.costs if attempt.bytes)
        launches = sum(attempt.side == "changed" for attempt in self.costs)
        rounded = float(f"{ours:.4g}")
        for side in ("unchanged", "baseline"):
            if theirs := self._bandwidth(side):
                return Cost(size, rounded, launches, side, round(ours / theirs, 3))
        return Cost(size, rounded, launches)


def _experiment(attempts: Sequence[Attempt], threshold: float) -> Experiment:
    trials = [attempt for attempt in attempts if not attempt.cost]
    return Experiment(
        attempts[0].change,
        attempts[0].cures,
        threshold,
        changed=[attempt for attempt in trials if attempt.side == "changed"],
        unchanged=[attempt for attempt in trials if attempt.side != "changed"],
        costs=[attempt for attempt in attempts if attempt.cost],
    )


def of(run: Run, stack: str, check: str) -> list[Experiment]:
    """Return one experiment for each setting that was tried on this check, in the order of trying."""
    by_setting: dict[str, list[Attempt]] = defaultdict(list)
    for attempt in run.attempts.get((stack, check), []):
        by_setting[attempt.change.label].append(attempt)
    return [_experiment(attempts, run.manifest.threshold) for attempts in by_setting.values()]
