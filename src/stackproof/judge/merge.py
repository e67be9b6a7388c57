"""Joins stored runs into one, so that `compare` is judged and reported like any other."""

from collections.abc import Iterator, Sequence

from stackproof.errors import UsageError
from stackproof.judge.verdicts import StackResult, judge
from stackproof.store import Earlier, End, Fault, Json, Manifest, Note, Record, Run, StackEntry

WEAKER = (
    "These runs did not take turns, so this is weaker evidence than one matrix: whatever else changed on the host "
    "between them counts as a change in the stack, and no launches can be added to confirm one."
)


def _circumstances(manifest: Manifest) -> dict[str, dict[str, object]]:
    host, gpus = manifest.host, manifest.host.get("gpus", [])
    options = dict(zip(manifest.options[::2], manifest.options[1::2], strict=True))
    hardware = {
        "host": host.get("name"),
        "GPUs": f"{len(gpus)} x {gpus[0]['name']}" if gpus else None,
        "driver": gpus[0]["driver"] if gpus else None,
        "nodes": ",".join(host.get("nodes", [])),
        "kernel": host.get("kernel"),
        "CPU cores": host.get("cpus"),
    }
    settings = {"source": manifest.source, "ranks": manifest.ranks, "profile": manifest.profile}
    others = {name: value for name, value in options.items() if name not in ("--ranks", "--profile", "--device")}
    return {"Hardware": hardware, "Settings": {**settings, **others}}


def _caveats(runs: Sequence[Run]) -> Iterator[str]:
    first = _circumstances(runs[0].manifest)
    for run in runs[1:]:
        for kind, ours in _circumstances(run.manifest).items():
            changes = [
                f"{name}: {first[kind].get(name) or 'none'} \u2192 {ours.get(name) or 'none'}"
                for name in first[kind] | ours
                if first[kind].get(name) != ours.get(name)
            ]
            if changes:
                yield f"{kind} differ{'s' * (kind == 'Hardware')} in {run.manifest.id}: {'; '.join(changes)}."
    yield WEAKER


def _name(run: Run, stack: str) -> str:
    return f"{stack} @ {run.manifest.id}"


def _entries(runs: Sequence[Run]) -> Iterator[StackEntry]:
    """A stack is compared with itself in the first run if it is there, and else with that run's baseline."""
    first = runs[0].manifest.stacks
    for run in runs:
        for entry in (entry for entry in run.manifest.stacks if not entry.control):
            same = [e for e in first if e.name == entry.name] or [e for e in first if e.spec == entry.spec] or first
            against = _name(runs[0], same[0].name)
            yield entry.model_copy(update={"name": _name(run, entry.name), "against": against})


def _earlier(run: Run, judged: StackResult) -> Iterator[Earlier]:
    """The comparison has other baselines and fewer checks, so it may not find these again."""
    for reason in judged.reasons:
        result = judged.checks.get(reason.check or "")
        why = result.why if result else judged.why
        cause = why.cause.id if why else None
        yield Earlier(
            stack=_name(run, judged.name),
            run=run.manifest.id,
            verdict=reason.verdict,
            text=reason.text,
            check=reason.check,
            cause=reason.earlier.cause if reason.earlier else cause,
            comparative=reason.comparative,
            after_hang=reason.after_hang,
        )


def _records(run: Run, stack: str, checks: Sequence[str]) -> Iterator[Record]:
    name: Json = {"stack": _name(run, stack)}
    yield run.facts[stack].model_copy(update=name)
    yield from (start.model_copy(update=name) for start in run.starts[stack])
    yield from (pair.model_copy(update=name) for key, pairs in run.pairs.items() if key[0] == stack for pair in pairs)
    # A first start that failed is recorded under a check that may not have been selected.
    unselected = [check for other, check in run.trials if other == stack and check not in run.manifest.checks]
    for check in dict.fromkeys([*checks, *unselected, *(["init/startup"] if run.facts[stack].broken else [])]):
        # The launches were all made before this comparison, so none of them is a later look or a confirmation.
        rounds: dict[tuple[int, int, bool], int] = {}
        for trial in run.of(stack, check):
            number = rounds.setdefault((trial.round, trial.look, trial.confirming), len(rounds))
            yield trial.model_copy(update=name | {"round": number, "look": 0, "confirming": False})
        yield from (attempt.model_copy(update=name) for attempt in run.attempts.get((stack, check), []))
        if skip := run.skips.get((stack, check)):
            yield skip.model_copy(update=name)
    yield from (fault.model_copy(update=name) for fault in run.faults if fault.stack in (None, stack))
    if not run.end:
        yield Fault(reason="its run did not end", **name)


def merged(runs: Sequence[Run]) -> tuple[Manifest, list[Record]]:
    manifests = [run.manifest for run in runs]
    if len({manifest.id for manifest in manifests}) < max(len(runs), 2):
        raise UsageError("Give two or more different runs, the baseline first.")
    if len({manifest.device for manifest in manifests}) > 1:
        raise UsageError("The hardware differs too much: one run is on CPU and one on GPUs. Compare runs of one kind.")
    common = {name: text for name, text in manifests[0].checks.items() if all(name in m.checks for m in manifests)}
    if not common:
        raise UsageError("These runs have no check in common. Run them with the same --only.")
    caveats = list(_caveats(runs))
    if lacking := sorted({name for manifest in manifests for name in manifest.checks} - set(common)):
        caveats.insert(-1, f"Settings differ: {len(lacking)} checks, such as {lacking[0]}, are not in every run.")
    sources = {manifest.source for manifest in manifests}
    update = {
        "source": "import" if "import" in sources else manifests[0].source,
        "rehearsal": any(manifest.rehearsal for manifest in manifests),
        "shared_gpu": any(manifest.shared_gpu for manifest in manifests),
        "stacks": list(_entries(runs)),
        "checks": common,
        "traits": {name: traits for manifest in manifests for name, traits in manifest.traits.items()},
        "groups": {name: words for manifest in manifests for name, words in manifest.groups.items()},
        "optional": [name for name in common if any(name in manifest.optional for manifest in manifests)],
        "unselected": max(manifest.unselected for manifest in manifests),
        "compared": [manifest.id for manifest in manifests],
        "caveats": caveats,
        "left_out": {},
    }
    records = [
        record
        for run in runs
        for entry in run.manifest.stacks
        if not entry.control
        for record in _records(run, entry.name, list(common))
    ]
    for run in runs:
        records += [each for stack in judge(run).stacks if not stack.entry.control for each in _earlier(run, stack)]
    notes = [Note(text=text) for text in dict.fromkeys(text for run in runs for text in run.notes)]
    return manifests[-1].model_copy(update=update), [*records, *notes, End(seconds=0)]
