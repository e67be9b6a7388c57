"""Turns nccl-tests logs into the records of a run: one stack per log, one trial per run in it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stackproof.nccl_tests import files, infer, text
from stackproof.nccl_tests.files import LoggedRun
from stackproof.nccl_tests.table import Table
from stackproof.store import Manifest, Note, Record, StackEntry, StackFacts, Traits, Trial, traits
from stackproof.system.unpack import STDIN
from stackproof_suites.api.registry import all_checks
from stackproof_suites.protocol import Evidence, Observed, Outcome, Phase, Timing

UNNAMED = "nccl_tests"  # in place of the collective, for a run that failed before anything showed which it was
MOST_NOTES = 10  # of one run


class _Ending(NamedTuple):
    outcome: Outcome
    phase: Phase | None = None
    message: str | None = None


class _Subject(NamedTuple):
    """What a run measured."""

    collective: str
    ranks: int  # 0 if it failed before anything showed how many
    nodes: int


def _mark_wrong_values(table: Table, ranks: int) -> str | None:
    """Say where the values were wrong, if they were, and mark that row."""
    for row in table.rows:
        tolerance = text.TOLERANCES.get(row["dtype"], 0) * (ranks - 1)
        for figures in filter(None, (row, row["in_place"])):
            # Where the layout gives the largest error, the footer is nccl-tests' own judgement of it.
            if not table.finished and (figures.get("error") or 0) > tolerance:
                figures["wrong"] = 1
            if figures["wrong"]:
                return f"nccl-tests found wrong values at {row['bytes']} bytes"
    if table.out_of_bounds:
        return f"{table.out_of_bounds} of nccl-tests' checks found values out of bounds"
    return None


def _failure_outcome(failure: str) -> Outcome:
    """Return the outcome that one of nccl-tests' failure lines stands for."""
    if "timeout" in failure:
        return Outcome.HANG
    return Outcome.CRASH if "Segmentation" in failure else Outcome.ERROR


def _ending(table: Table, ranks: int) -> _Ending:
    phase = Phase.WORK if table.rows else Phase.RENDEZVOUS
    wrong = _mark_wrong_values(table, ranks)
    if wrong:
        return _Ending(Outcome.WRONG, Phase.WORK, wrong)
    if table.failure:
        return _Ending(_failure_outcome(table.failure), phase, table.failure)
    if not (table.finished or table.may_be_whole):
        last = f"after the row for {table.rows[-1]['bytes']} bytes" if table.rows else "before its first row"
        return _Ending(Outcome.HANG, phase, f"the log stops {last}: the run hung, or the log was cut")
    return _Ending(Outcome.OK)


def _stack_names(paths: Sequence[Path]) -> list[str]:
    """Name a stack for each log: by its file name, or else its path, with a number if it is given twice."""
    file_names = Counter(path.name for path in paths)
    seen: Counter[str] = Counter()
    names = []
    for path in paths:
        name = path.name if path.name and file_names[path.name] == 1 else str(path)
        # A file's name may have bytes that are no text.
        name = "stdin" if str(path) == STDIN else name.encode(errors="surrogateescape").decode(errors="replace")
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return names


def _shares_a_gpu(table: Table) -> bool:
    # The old layouts print too little of the PCI address to tell GPUs apart.
    places = [(device.host, device.bus) for device in table.devices.values() if ":" in device.bus]
    return len(set(places)) < len(places)


def _trial(stack: str, number: int, run: LoggedRun, subject: _Subject) -> Trial:
    table = run.table
    ending = _ending(table, subject.ranks)
    document = {
        "stack": stack,
        "check": f"bench/{subject.collective}",
        "ranks": subject.ranks,
        "nodes": subject.nodes,
        "launcher": "nccl-tests",
        "round": number,
        "rows": [row | {"mode": table.mode} for row in table.rows],
        "notes": list(dict.fromkeys(table.notes))[:MOST_NOTES],
        "outcome": ending.outcome,
    }
    if ending.outcome is not Outcome.OK:
        document.update(phase=ending.phase, message=ending.message, evidence=Evidence(log_causes=run.causes))
    elif not table.finished:
        document.update(end_unseen=True)
    return Trial.model_validate(document)


def _facts(stack: str, runs: Sequence[LoggedRun]) -> StackFacts:
    """Take each fact from the first run that shows it."""
    table = next((run.table for run in runs if run.table.devices), runs[0].table)
    observed = Observed(
        nccl_loaded=next((run.table.nccl for run in runs if run.table.nccl), None),
        gpu_names=[device.name for device in table.devices.values()],
        hosts=table.nodes or 1,
    )
    choices = next((run.choices for run in runs if run.choices), None)
    return StackFacts(stack=stack, observed=observed, nccl_choices=choices)


def _gpu_models(table: Table) -> str:
    return ", ".join(sorted({device.name for device in table.devices.values()}))


def _by_system(name: str, runs: Sequence[LoggedRun]) -> dict[str, list[LoggedRun]]:
    """Group a log's runs by stack. Runs on other GPUs or with another NCCL are a stack of their own."""
    gpus_differ = len({_gpu_models(run.table) for run in runs} - {""}) > 1
    releases_differ = len({run.table.nccl for run in runs if run.table.nccl}) > 1
    stacks: dict[str, list[LoggedRun]] = defaultdict(list)
    for run in runs:
        differences = []
        if gpus_differ and _gpu_models(run.table):
            differences.append(_gpu_models(run.table))
        if releases_differ and run.table.nccl:
            differences.append(f"NCCL {run.table.nccl}")
        stack = f"{name} ({', '.join(differences)})" if differences else name
        stacks[stack].append(run)
    return stacks


def _subjects(runs: Sequence[LoggedRun], collective: str | None, ranks: int | None) -> Iterator[_Subject]:
    """Yield what each run measured. What a run leaves open is taken from the other runs, where they agree."""
    resolved = [infer.resolve(run.table, run.source, collective, ranks) for run in runs]
    collectives = {name for name, _ in resolved if name}
    usual_collective = collectives.pop() if len(collectives) == 1 else UNNAMED
    nodes_by_ranks: dict[int, set[int]] = defaultdict(set)
    for run, (_, rank_count) in zip(runs, resolved, strict=True):
        if run.table.nodes:
            nodes_by_ranks[rank_count].add(run.table.nodes)
    for run, (name, rank_count) in zip(runs, resolved, strict=True):
        node_counts = nodes_by_ranks[rank_count]
        usual_nodes = min(node_counts) if len(node_counts) == 1 else 1
        yield _Subject(name or usual_collective, rank_count, run.table.nodes or usual_nodes)


def _records(stacks: dict[str, list[LoggedRun]], collective: str | None, ranks: int | None) -> Iterator[Record]:
    subjects = _subjects([run for runs in stacks.values() for run in runs], collective, ranks)
    for name, runs in stacks.items():
        trials = [_trial(name, number, run, next(subjects)) for number, run in enumerate(runs)]
        yield from trials
        notes = list(dict.fromkeys(note for trial in trials for note in trial.notes))
        yield from (Note(text=f"{name}: {note}.") for note in notes[:MOST_NOTES])
        yield _facts(name, runs)


def read(paths: Sequence[Path], collective: str | None, ranks: int | None) -> tuple[Manifest, list[Record]]:
    """Read logs as a run. `collective` and `ranks` fill in what a log does not say."""
    stacks: dict[str, list[LoggedRun]] = {}
    caveats = []
    for path, name in zip(paths, _stack_names(paths), strict=True):
        runs, left_out = files.runs_in(str(path))
        stacks |= _by_system(name, runs)
        caveats += left_out
    records = list(_records(stacks, collective, ranks))
    trials = [record for record in records if isinstance(record, Trial)]
    known = all_checks()
    manifest = Manifest(
        source="import",
        device="cuda",
        shared_gpu=any(_shares_a_gpu(run.table) for runs in stacks.values() for run in runs),
        ranks=max(trial.ranks for trial in trials),
        stacks=[StackEntry(name=name, spec="nccl-tests log") for name in stacks],
        checks={trial.check: known[trial.check].stands_for if trial.check in known else "" for trial in trials},
        traits={trial.check: Traits(timing=Timing.BY_SIZE) for trial in trials},
        caveats=caveats,
    )
    return traits.declare(manifest, [known[name] for name in manifest.checks if name in known]), records
