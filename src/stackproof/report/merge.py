"""Joins stored runs into one, so that `compare` is judged and reported like any other.

The joined run stores the words of each stack's own run, which is why this is not part of the judge.
"""

from collections.abc import Collection, Iterator, Sequence

from stackproof.errors import UsageError
from stackproof.judge import traits
from stackproof.judge.verdicts import Judgement, StackResult, judge
from stackproof.report import caveats, wording
from stackproof.store import Earlier, End, Fault, Manifest, Note, Record, Run, StackEntry

WEAKER = (
    "These runs did not take turns, so this is weaker evidence than one matrix: whatever else changed on the host "
    "between them counts as a change in the stack, and no launches can be added to confirm one."
)


def _hardware(manifest: Manifest) -> dict[str, object]:
    host = manifest.host
    gpus = host.gpus
    return {
        "host": host.name,
        "GPUs": f"{len(gpus)} x {gpus[0].name}" if gpus else None,
        "driver": gpus[0].driver if gpus else None,
        "nodes": ",".join(host.nodes),
        "kernel": host.kernel,
        "CPU cores": host.cpus,
    }


def _settings(manifest: Manifest) -> dict[str, object]:
    options = dict(zip(manifest.options[::2], manifest.options[1::2], strict=True))
    others = {name: value for name, value in options.items() if name not in ("--ranks", "--profile", "--device")}
    # Workloads are paired by name, and a config may have given that name to another command.
    others.pop("--workload", None)
    others |= {check: entry.command for check, entry in manifest.workloads.items()}
    return {"source": manifest.source, "ranks": manifest.ranks, "profile": manifest.profile, **others}


def _changes(before: dict[str, object], after: dict[str, object]) -> str:
    return "; ".join(
        f"{name}: {before.get(name) or 'none'} \u2192 {after.get(name) or 'none'}"
        for name in before | after
        if before.get(name) != after.get(name)
    )


def _caveats(manifests: Sequence[Manifest], common: Collection[str]) -> Iterator[str]:
    """How the later runs differ from the first, other than in their stacks."""
    first = manifests[0]
    for number, later in enumerate(manifests[1:], 2):
        if changes := _changes(_hardware(first), _hardware(later)):
            yield f"Hardware differs in run {number}: {changes}."
        if changes := _changes(_settings(first), _settings(later)):
            yield f"Settings differ in run {number}: {changes}."
        if later.stackproof_version != first.stackproof_version:
            before = first.stackproof_version or "not recorded"
            after = later.stackproof_version or "not recorded"
            yield (
                f"The version of stackproof differs in run {number}: {before} \u2192 {after}. "
                "A change in its checks would count as a change in the stack."
            )
    lacking = sorted({name for manifest in manifests for name in manifest.checks if name not in common})
    if lacking:
        yield f"Not in every run, and so left out: {wording.listed(lacking)}."
    yield WEAKER


def _name(run: Run, stack: str) -> str:
    return f"{stack} @ {run.manifest.id}"


def with_short_names(text: str, manifest: Manifest) -> str:
    """For people, a run goes by its place in the comparison. Programs read its id in the stacks' names."""
    for number, run in enumerate(manifest.compared, 1):
        text = text.replace(f" @ {run}", f" @ run {number}")
    return text


def _counterpart(entry: StackEntry, first: Run) -> StackEntry:
    """A stack is compared with itself in the first run if it is there, and else with that run's baseline."""
    if entry.name in first.entries:
        return first.entries[entry.name]
    return next((each for each in first.manifest.stacks if each.spec == entry.spec), first.manifest.stacks[0])


def _entries(runs: Sequence[Run], of_first: Judgement) -> Iterator[StackEntry]:
    first = runs[0]
    # To be no worse than a stack that was itself worse than its baseline shows nothing.
    worse = {stack.name for stack in of_first.stacks if any(r.is_finding and r.comparative for r in stack.reasons)}
    for run in runs:
        for entry in run.manifest.stacks:
            if entry.control:
                continue
            counterpart = _counterpart(entry, first).name
            if counterpart in worse and run is not first:
                counterpart = first.baseline_of(counterpart)
            yield entry.model_copy(update={"name": _name(run, entry.name), "against": _name(first, counterpart)})


def _earlier(run: Run, judged: StackResult, name: str) -> Iterator[Earlier]:
    """A stack's reasons in its own run. The comparison has other baselines and fewer checks, and may miss them."""
    for reason in judged.reasons:
        yield Earlier(
            stack=name,
            run=run.manifest.id,
            verdict=reason.verdict,
            text=wording.reason(reason),
            check=reason.check,
            cause=judged.cause_of(reason),
            comparative=reason.comparative,
            after_hang=reason.after_hang,
            settle=reason.settle,
            of_kind=reason.kind,
            slower_by=reason.slower_by,
        )


def _of_check(run: Run, stack: str, check: str) -> Iterator[Record]:
    # The launches were all made before this comparison, so none of them is a later look or a confirmation.
    rounds: dict[tuple[int, int, bool], int] = {}
    for trial in run.of(stack, check):
        number = rounds.setdefault((trial.round, trial.look, trial.confirming), len(rounds))
        yield trial.model_copy(update={"round": number, "look": 0, "confirming": False})
    yield from run.attempts.get((stack, check), [])
    if skip := run.skips.get((stack, check)):
        yield skip


def _kept_checks(run: Run, stack: str, common: Collection[str]) -> list[str]:
    """The checks of every run, and a first start that failed, whether or not its check was selected."""
    checks = list(common)
    checks += [check for other, check in run.trials if other == stack and check not in run.manifest.checks]
    start = traits.plain_start(run.manifest)
    if start and run.facts[stack].broken:
        checks.append(start)
    return list(dict.fromkeys(checks))


def _records(run: Run, stack: str, name: str, common: Collection[str]) -> list[Record]:
    """One stack's records, under its name in the comparison."""
    records: list[Record] = [run.facts[stack], *run.starts[stack]]
    for (other, _), pairs in run.pairs.items():
        if other == stack:
            records += pairs
    for check in _kept_checks(run, stack, common):
        records += _of_check(run, stack, check)
    records += [fault for fault in run.faults if fault.stack in (None, stack)]
    if not run.end:
        records.append(Fault(reason="its run did not end"))
    return [record.model_copy(update={"stack": name}) for record in records]


def _common_checks(manifests: Sequence[Manifest]) -> dict[str, str]:
    """The checks that every run has. Runs that cannot be compared are refused."""
    if len({manifest.id for manifest in manifests}) < max(len(manifests), 2):
        raise UsageError("Give two or more different runs, the baseline first.")
    if len({manifest.device for manifest in manifests}) > 1:
        raise UsageError("The hardware differs too much: one run is on CPU and one on GPUs. Compare runs of one kind.")
    common = {name: text for name, text in manifests[0].checks.items() if all(name in m.checks for m in manifests)}
    if not common:
        raise UsageError("These runs have no check in common. Run them with the same --only.")
    return common


def _manifest(runs: Sequence[Run], common: dict[str, str], of_first: Judgement) -> Manifest:
    manifests = [run.manifest for run in runs]
    # Imported logs have the weakest claims, so one among the runs makes the whole an import.
    weakest = next((manifest for manifest in manifests if traits.source(manifest).imported), manifests[0])
    return manifests[-1].model_copy(
        update={
            "source": weakest.source,
            "rehearsal": any(manifest.rehearsal for manifest in manifests),
            "shared_gpu": any(manifest.shared_gpu for manifest in manifests),
            "stacks": list(_entries(runs, of_first)),
            "checks": common,
            "traits": {name: declared for manifest in manifests for name, declared in manifest.traits.items()},
            "groups": {name: words for manifest in manifests for name, words in manifest.groups.items()},
            "optional": [name for name in common if any(name in manifest.optional for manifest in manifests)],
            "unselected": max(manifest.unselected for manifest in manifests),
            "compared": [manifest.id for manifest in manifests],
            "caveats": list(_caveats(manifests, common)),
            "left_out": {},
        }
    )


def merged(runs: Sequence[Run]) -> tuple[Manifest, list[Record]]:
    """The manifest and the records of one run that holds the stacks of all these. The first is the baseline."""
    common = _common_checks([run.manifest for run in runs])
    judgements = [judge(run) for run in runs]
    manifest = _manifest(runs, common, judgements[0])
    records: list[Record] = []
    for run, judgement in zip(runs, judgements, strict=True):
        if any(result.check not in common for stack in judgement.stacks for result in stack.shared_faults):
            manifest.caveats += [f"In run {run.manifest.id}, {line}" for line in caveats.shared_faults(judgement)]
        for stack in judgement.stacks:
            if not stack.entry.control:
                name = _name(run, stack.name)
                records += _records(run, stack.name, name, manifest.checks)
                records += _earlier(run, stack, name)
    notes = dict.fromkeys(text for run in runs for text in run.notes)
    return manifest, [*records, *(Note(text=text) for text in notes), End(seconds=0)]
