"""What the stored runs of one release on one device show. They are judged afresh, by today's table of defects."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from releases import proofs
from stackproof import store
from stackproof.judge.verdicts import judge
from stackproof.store import SkipCause
from stackproof.store.run import stored_runs
from stackproof_suites.api.registry import all_checks

# A hazard is meant to end badly, but not because its own code does not fit the release.
OWN_MISTAKE = re.compile(r"\b(?:Attribute|Import|ModuleNotFound|Name|Type)Error\b")


def is_settled(result):
    """It is ok, or skipped with a reason, or fails for a known defect."""
    if result.skipped:
        return result.skip_cause in (SkipCause.MISSING, SkipCause.UNSUPPORTED)
    if result.hazard:
        return not any(OWN_MISTAKE.search(trial.message or "") for trial in result.trials)
    return not result.failed or result.defect is not None


def describe(result):
    if not result:
        return "not run"
    if result.skipped:
        return result.skip.reason if result.skip else "its stack did not start"
    return f"{result.worst}: {result.example.message or result.blame.text}".partition("\n")[0][:200]


@dataclass
class Results:
    version: str
    device: str
    folder: Path
    chosen: list[str] = field(default_factory=lambda: list(all_checks()))

    def checks(self):
        """The latest result of each check."""
        latest = {}
        for folder in stored_runs(self.folder / "results"):
            judgement = judge(store.load(folder))
            alone = len(judgement.stacks) == 1
            for name, result in judgement.stacks[-1].checks.items():
                if name in judgement.run.manifest.checks and not (alone and result.traits.hands_over):
                    latest[name] = result
        return latest

    def open_checks(self):
        """Those that have not run, or whose failure is not explained, each with its result."""
        latest = self.checks()
        return {name: latest.get(name) for name in self.chosen if name not in latest or not is_settled(latest[name])}

    def _proofs(self):
        path = self.folder / "proofs.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def record_proof(self, defect, showed):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "proofs.json").write_text(json.dumps(self._proofs() | {proofs.key(defect): showed}, indent=1))

    def open_proofs(self):
        """The defects whose proof has not run here, or says something else than their row."""
        showed = self._proofs()
        wanted = [each for each in proofs.wanted(self.version, self.device) if set(each.checks) & set(self.chosen)]
        return [defect for defect in wanted if showed.get(proofs.key(defect)) != defect.affects(self.version)]

    def problems(self):
        lines = [f"{name}: {describe(result)}" for name, result in self.open_checks().items()]
        for defect in self.open_proofs():
            expected = "fail" if defect.affects(self.version) else "pass"
            lines.append(f"the proof of {defect.id} has not been seen to {expected}; see {self.folder}/{defect.id}.log")
        return lines

    def row(self):
        results = self.checks().values()
        ok = sum(not (each.skipped or each.hazard or each.failed) for each in results)
        hazards = sum(each.hazard and not each.skipped for each in results)
        skipped = sum(each.skipped and is_settled(each) for each in results)
        known = [each.defect.id for each in results if each.defect]
        cells = [ok, hazards, skipped, len(known), len(self.problems()), ", ".join(dict.fromkeys(known))]
        return [self.version, "CPU" if self.device == "cpu" else "pretend GPUs", *map(str, cells)]
