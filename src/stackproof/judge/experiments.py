"""What the experiments on a finding showed. A run asks the same questions to know when to stop."""

import math
import statistics
from dataclasses import dataclass, field

from stackproof.judge import rates, stats
from stackproof.store import Attempt, Change, Json, Run
from stackproof.system import units

# A dozen settings may be tried on one finding. Any failure rules a setting out, so that test can be the looser.
FAILURE_ALPHA = 0.005
SPEED_ALPHA = 0.001


def _failed(attempts: list[Attempt]) -> int:
    return sum(attempt.outcome != "ok" for attempt in attempts)


def _log_times(attempts: list[Attempt]) -> list[float]:
    return [math.log(attempt.time_us) for attempt in attempts if attempt.time_us]


@dataclass
class Experiment:
    change: Change
    cures: str
    threshold: float
    changed: list[Attempt] = field(default_factory=list)
    unchanged: list[Attempt] = field(default_factory=list)
    costs: list[Attempt] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(_failed(self.changed))

    @property
    def gain(self) -> stats.Shift | None:
        """How much longer the unchanged stack takes."""
        sides = (_log_times(self.changed), _log_times(self.unchanged))
        return stats.shift(*sides) if all(sides) else None

    @property
    def promising(self) -> bool:
        if self.failed or not self.changed:
            return False
        if self.cures == "speed":
            return bool(self.gain and self.gain.estimate > math.log1p(self.threshold))
        return bool(_failed(self.unchanged))

    @property
    def verified(self) -> bool:
        if not self.promising:
            return False
        if self.cures == "speed":
            return bool(self.gain and self.gain.p_larger <= SPEED_ALPHA)
        return rates.p_more(_failed(self.unchanged), len(self.unchanged), 0, len(self.changed)) <= FAILURE_ALPHA

    @property
    def result(self) -> str:
        if self.verified or self.promising:
            return "verified" if self.verified else "unproven"
        return "no cure" if self.failed or self.gain else "did not recur"

    @property
    def bandwidth(self) -> Json | None:
        """All-reduce with the setting, against the stack without it or, if that cannot run, against the baseline."""
        medians = {
            side: statistics.median(times)
            for side in ("changed", "unchanged", "baseline")
            if (times := [each.busbw_gb_s for each in self.costs if each.side == side and each.busbw_gb_s])
        }
        if "changed" not in medians:
            return None
        against = next((side for side in ("unchanged", "baseline") if side in medians), None)
        return {
            "bytes": next(each.bytes for each in self.costs if each.bytes),
            "busbw_gb_s": float(f"{medians['changed']:.4g}"),
            "against": against,
            "ratio": round(medians["changed"] / medians[against], 3) if against else None,
            "launches": sum(each.side == "changed" for each in self.costs),
        }

    @property
    def text(self) -> str:
        if self.gain and not self.failed:
            text = f"{math.exp(-self.gain.estimate):.2f}x the time, over {len(self.changed)} launches each"
        else:
            text = f"failed {_failed(self.changed)} of {len(self.changed)}"
            text += f", against {_failed(self.unchanged)} of {len(self.unchanged)} unchanged" * bool(self.unchanged)
        if cost := self.bandwidth:
            text += f"; {cost['busbw_gb_s']:g} GB/s at {units.show_bytes(cost['bytes'])}"
            whose = "the baseline's" if cost["against"] == "baseline" else "the unchanged stack's"
            text += (
                f", {cost['ratio']:.2f}x {whose} over {cost['launches']} launches"
                if cost["ratio"]
                else ", with no stack to compare it with"
            )
        return text

    def as_json(self) -> Json:
        sides = {"changed": self.changed, "unchanged": self.unchanged}
        return {
            **self.change.model_dump(),
            "setting": self.change.label,
            "verified": self.verified,
            "result": self.result,
            "text": self.text,
            **{name: {"trials": len(side), "failed": _failed(side)} for name, side in sides.items()},
            "time_ratio": round(math.exp(-self.gain.estimate), 4) if self.gain else None,
            "bandwidth": self.bandwidth,
        }


def of(run: Run, stack: str, check: str) -> list[Experiment]:
    found: dict[str, Experiment] = {}
    for attempt in run.attempts.get((stack, check), []):
        each = found.setdefault(attempt.change.label, Experiment(attempt.change, attempt.cures, run.manifest.threshold))
        (each.costs if attempt.cost else each.changed if attempt.side == "changed" else each.unchanged).append(attempt)
    return list(found.values())
