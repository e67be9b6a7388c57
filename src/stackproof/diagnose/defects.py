"""The known defects of torch's releases, from defects.toml."""

import functools
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, ConfigDict

from stackproof.diagnose import failure
from stackproof.store import Run, Trial
from stackproof_suites.protocol import Outcome, WrongValue

FACTOR_TOLERANCE = 1e-3


class Defect(BaseModel):
    """One row of the table. defects.toml explains the fields."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str
    symptom: str
    devices: tuple[Literal["cpu", "cuda"], ...]
    since: str
    mended_in: str | None = None
    upstream: str | None = None
    checks: tuple[str, ...]
    outcomes: tuple[Outcome, ...]
    signs: tuple[str, ...]
    times_ranks: bool = False

    def affects(self, torch: str | None) -> bool:
        """Tell whether a release may have it. An alpha of NGC's has its release's defects, and may lack its mends."""
        try:
            version = Version((torch or "").partition("+")[0])
        except InvalidVersion:
            return False
        mended = self.mended_in is not None and version >= Version(self.mended_in)
        return Version(version.base_version) >= Version(self.since) and not mended


@functools.cache
def table() -> list[Defect]:
    text = Path(__file__).with_name("defects.toml").read_text(encoding="utf-8")
    return [Defect.model_validate(row) for row in tomllib.loads(text)["defect"]]


def _has_signs(defect: Defect, text: str) -> bool:
    return all(re.search(sign, text) for sign in defect.signs)


def _is_times_ranks(value: WrongValue, ranks: int) -> bool:
    try:
        return abs(float(value.actual or "") / float(value.expected or "") / ranks - 1) < FACTOR_TOLERANCE
    except (ValueError, ZeroDivisionError):
        return False


def _shows(trial: Trial, defect: Defect) -> bool:
    if trial.check not in defect.checks or trial.outcome not in defect.outcomes:
        return False
    if trial.wrong:  # the first wrong value spoils those after it
        first = trial.wrong[0]
        return _has_signs(defect, first.what) and (not defect.times_ranks or _is_times_ranks(first, trial.ranks))
    frames = [frame for rank in trial.evidence.ranks for frame in rank.stack]
    return _has_signs(defect, "\n".join([*failure.logs_of(trial), *frames]))


def of_trial(run: Run, trial: Trial) -> Defect | None:
    """Return the defect whose signs a failed trial shows. The release of torch only rules defects out."""
    torch = run.facts[trial.stack].observed.torch
    possible = [defect for defect in table() if run.manifest.device in defect.devices and defect.affects(torch)]
    return next((defect for defect in possible if _shows(trial, defect)), None)


def of_trials(run: Run, trials: Sequence[Trial]) -> Defect | None:
    """Return the defect that explains every failed trial among these."""
    defects = {of_trial(run, trial) for trial in trials if trial.outcome is not Outcome.OK}
    return defects.pop() if len(defects) == 1 else None
