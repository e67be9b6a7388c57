"""Joins a finding's evidence, its experiments and the rest of the matrix into one answer."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from stackproof.diagnose import failure, stack_diff
from stackproof.diagnose.catalogue import Diagnosis, catalogue
from stackproof.diagnose.logs import causes_in
from stackproof.diagnose.stack_diff import Difference, Pointer
from stackproof.judge import experiments, rates
from stackproof.judge.experiments import Experiment
from stackproof.store import Json, Pair, Run, StackEntry

if TYPE_CHECKING:
    from stackproof.judge.checks import CheckResult

CLEAN_P = 0.05  # a stack counts as free of a failure only after enough trials to have shown it


@dataclass
class Explanation:
    causes: list[Diagnosis]  # the best first
    reproduce: str | None
    pointer: Pointer | None = None
    differences: list[Difference] = field(default_factory=list)
    experiments: list[Experiment] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)

    @property
    def cause(self) -> Diagnosis:
        return self.causes[0] if self.causes else Diagnosis()

    @property
    def remedy(self) -> Experiment | None:
        hopeful = [each for each in self.experiments if each.promising]
        return next((each for each in hopeful if each.verified), hopeful[0] if hopeful else None)

    @property
    def pairs_text(self) -> str | None:
        kind = "node" if any(pair.hosts for pair in self.pairs) else "GPU"
        tried = [(tuple(map(str, pair.hosts or pair.members)), pair) for pair in self.pairs if not pair.time_us]
        tested, failing = (
            {names for names, _ in tried},
            sorted({names for names, pair in tried if pair.outcome != "ok"}),
        )
        if not failing:
            return f"None of {len(tested)} pairs of {kind}s shows it alone." if tested else None
        if len(failing) == len(tested):
            return f"All {len(tested)} pairs of {kind}s that were tested show it."
        common = set.intersection(*map(set, failing)) if len(failing) > 1 else set()
        text = f"{len(failing)} of {len(tested)} pairs of {kind}s show it: " + ", ".join(
            f"{a}+{b}" for a, b in failing[:30]
        )
        return text + (f". {kind[0].upper() + kind[1:]} {common.pop()} is in all of them." if common else ".")

    def as_json(self) -> Json:
        return {
            "cause": self.cause.id,
            "diagnosis": self.cause.as_json() | {"points_at": asdict(self.pointer) if self.pointer else None},
            "remedy": self.remedy.as_json() if self.remedy else None,
            "experiments": [each.as_json() for each in self.experiments],
            "differences": [asdict(each) for each in self.differences],
            "gpu_pairs": [{"gpus": list(p.members), "outcome": p.outcome} for p in self.pairs if not p.hosts],
            "node_pairs": [
                {"nodes": p.hosts, "outcome": p.outcome, "time_us": p.time_us} for p in self.pairs if p.hosts
            ],
            "reproduce": self.reproduce,
        }


NO_EXPLANATION: Json = {
    **dict.fromkeys(("cause", "diagnosis", "remedy", "reproduce")),
    **{key: [] for key in ("experiments", "differences", "gpu_pairs", "node_pairs")},
}


def command(run: Run, entries: Sequence[StackEntry], *words: str) -> str | None:
    manifest = run.manifest
    if manifest.source == "import":
        return None
    stacks = [entry.spec for entry in entries if entry.spec]
    if manifest.source == "watch":
        return shlex.join(["stackproof", "watch", *stacks, *manifest.options, "--", *manifest.command])
    return shlex.join(["stackproof", "matrix", *stacks, *words, *manifest.options])


def _reproduce(run: Run, result: "CheckResult") -> str | None:
    entry, baseline = run.entries[result.stack], run.entries[run.baseline_of(result.stack)]
    words = ["--only", result.check]
    if not result.example:
        return command(run, [baseline, entry], *words)
    if result.hazard and result.change == "worse":
        return command(run, [baseline, entry], *words, "--trials", str(len(result.trials)))
    # Enough trials to meet it again 19 times in 20.
    rate = sum(trial.outcome == result.worst for trial in result.trials) / (len(result.trials) + 1)
    return command(run, [entry], *words, "--trials", str(max(math.ceil(math.log(0.05) / math.log1p(-rate)), 3)))


def _by_cure(tried: list[Experiment], suspected: list[Diagnosis], wrong: bool) -> list[Diagnosis]:
    """A verified cure confirms a cause that was suspected, or else suggests one."""
    cure = next((each for each in tried if each.verified), None)
    if not cure or (suspected and suspected[0].definite):
        return []
    evidence = f"{cure.change.label} cures it: {cure.text}."
    if wrong and cure.change.key == "NCCL_PROTO":
        return [Diagnosis("wrong-result-ll128", cure.change.env["NCCL_PROTO"] == "^LL128", (evidence,))]
    fitting = [
        name
        for name, cause in catalogue().causes.items()
        if cure.change.key in (cause.cured_by_speed if cure.cures == "speed" else cause.cured_by)
    ]
    if confirmed := next((each for each in suspected if each.id in fitting), None):
        return [Diagnosis(confirmed.id, True, (*confirmed.evidence, evidence))]
    return [Diagnosis(fitting[0], False, (evidence,))] if len(fitting) == 1 else []


def _by_matrix(run: Run, result: "CheckResult", pointer: Pointer | None) -> list[Diagnosis]:
    if not pointer:
        return []
    if pointer.at == "torch" or (pointer.at == "NCCL" and run.manifest.device == "cuda"):  # on Gloo, NCCL does not run
        return [Diagnosis(f"{pointer.at.lower()}-version-bug", False, (pointer.text,))]
    stuck = pointer.at == "host" and result.blame.kind == "transport" and result.phase == "first-collective"
    if stuck and result.example and any("via P2P" in log for log in failure.logs_of(result.example)):
        return [Diagnosis("p2p-broken", False, (result.blame.text, pointer.text))]
    return []


def _failure_pointer(run: Run, result: "CheckResult") -> Pointer | None:
    seen = {name: run.of(name, result.check) for name in run.facts if run.of(name, result.check)}
    failed = {name: sum(trial.outcome == result.worst for trial in trials) for name, trials in seen.items()}
    ours = (failed[result.stack], len(result.trials))
    clean = [name for name, trials in seen.items() if all(trial.outcome == "ok" for trial in trials)]
    good = [name for name in clean if rates.p_more(*ours, 0, len(seen[name])) <= CLEAN_P]
    return stack_diff.pointer(run, result.stack, [name for name in seen if failed[name]], good)


def of_check(run: Run, result: "CheckResult", slower: Sequence[str]) -> Explanation | None:
    """`slower` names the stacks on which this check is slower than on the baseline."""
    baseline = run.baseline_of(result.stack)
    if result.lost:
        return Explanation([], _reproduce(run, result), differences=stack_diff.differences(run, baseline, result.stack))
    if not (result.example or result.slower or result.fallback):
        return None
    why = Explanation([], _reproduce(run, result), experiments=experiments.of(run, result.stack, result.check))
    why.pairs = run.pairs.get((result.stack, result.check), [])
    if result.bad_nodes:
        why.pointer = Pointer("node", " ".join(f"Node {name} {text}." for name, text in result.bad_nodes.items()))
        why.causes = failure.candidates(result.example, result.blame) if result.example else []
        return why
    if result.example:
        suspected = failure.candidates(result.example, result.blame)
        why.pointer = None if result.hazard else _failure_pointer(run, result)
    else:
        sizes = [size for each in result.slower for size in each.sizes]
        suspected = [each for each in [stack_diff.of_slowdown(run, result.stack, sizes)] if each.known]
        why.pointer = stack_diff.pointer(run, result.stack, list(slower), [baseline])
    if result.stack != baseline and (not result.hazard or result.change == "worse"):
        why.differences = stack_diff.differences(run, baseline, result.stack)
    cured = _by_cure(why.experiments, suspected, result.worst == "wrong")
    why.causes = [*cured, *suspected, *_by_matrix(run, result, why.pointer)]
    return why


def of_broken(run: Run, entry: StackEntry, start: "CheckResult | None") -> Explanation:
    if start and start.why:
        return start.why
    reproduce = command(run, [entry], "--only", "init/startup", "--trials", "1")
    return Explanation(causes_in([run.facts[entry.name].broken or ""]), reproduce)
