"""Turns nccl-tests logs into the records of a run: one stack per log, one trial per run in it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stackproof.diagnose import nccl_log
from stackproof.diagnose.logs import causes_in
from stackproof.errors import UsageError
from stackproof.nccl_tests import infer, json_file, text
from stackproof.nccl_tests.table import Table
from stackproof.store import Manifest, Note, Record, StackEntry, StackFacts, Traits, Trial, traits
from stackproof.system.text import read_text
from stackproof_suites.api.registry import all_checks
from stackproof_suites.protocol import Evidence, LogCause, Observed, Outcome, Phase, Timing

LARGEST_LOG = 256 << 20


class _Ending(NamedTuple):
    outcome: Outcome
    phase: Phase | None = None
    message: str | None = None


def _is_json(content: str) -> bool:
    return content.lstrip().startswith("{")


def _tables(path: Path, content: str) -> list[Table]:
    if _is_json(content):
        try:
            return json_file.parse(content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{path} is not the JSON of nccl-tests ({type(error).__name__}). Pass the file that -J wrote."
            ) from None
    tables = text.parse(content)
    if not tables or (tables[0].finished and not any(table.rows for table in tables)):
        raise UsageError(
            f"{path} has no nccl-tests table. Pass the output of a program such as all_reduce_perf, as it was printed."
        )
    return tables


def _wrong(table: Table, ranks: int) -> str | None:
    """Say where the values were wrong, if they were, and mark that row."""
    for row in table.rows:
        for figures in filter(None, (row, row["in_place"])):
            # Where the layout gives the largest error, the footer is nccl-tests' own judgement of it.
            if not table.finished and (figures.get("error") or 0) > text.TOLERANCES.get(row["dtype"], 0) * (ranks - 1):
                figures["wrong"] = 1
            if figures["wrong"]:
                return f"nccl-tests found wrong values at {row['bytes']} bytes"
    return f"{table.out_of_bounds} of nccl-tests' checks found values out of bounds" if table.out_of_bounds else None


def _outcome_of(failure: str) -> Outcome:
    """The outcome that one of nccl-tests' failure lines stands for."""
    if "timeout" in failure:
        return Outcome.HANG
    return Outcome.CRASH if "Segmentation" in failure else Outcome.ERROR


def _ending(table: Table, ranks: int) -> _Ending:
    phase = Phase.WORK if table.rows else Phase.RENDEZVOUS
    wrong = _wrong(table, ranks)
    if wrong:
        return _Ending(Outcome.WRONG, Phase.WORK, wrong)
    if table.failure:
        return _Ending(_outcome_of(table.failure), phase, table.failure)
    if not table.finished:
        last = f"after the row for {table.rows[-1]['bytes']} bytes" if table.rows else "before its first row"
        return _Ending(Outcome.HANG, phase, f"the log stops {last}: the run hung, or the log was cut")
    return _Ending(Outcome.OK)


def _names(paths: Sequence[Path]) -> list[str]:
    """A stack name for each log: its file name, or its path if that is not unique, numbered if it is given twice."""
    file_names = Counter(path.name for path in paths)
    seen: Counter[str] = Counter()
    names = []
    for path in paths:
        name = path.name if file_names[path.name] == 1 else str(path)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return names


def _shares_a_gpu(table: Table) -> bool:
    # The old layouts print too little of the PCI address to tell GPUs apart.
    places = [(host, bus) for host, bus, _ in table.devices.values() if ":" in bus]
    return len(set(places)) < len(places)


def _trial(stack: str, number: int, table: Table, collective: str, ranks: int, causes: list[LogCause]) -> Trial:
    ending = _ending(table, ranks)
    document = {
        "stack": stack,
        "check": f"bench/{collective}",
        "ranks": ranks,
        "launcher": "nccl-tests",
        "round": number,
        "rows": [row | {"mode": table.mode} for row in table.rows],
        "notes": list(dict.fromkeys(table.notes)),
        "outcome": ending.outcome,
    }
    if ending.outcome is not Outcome.OK:
        document.update(phase=ending.phase, message=ending.message, evidence=Evidence(log_causes=causes))
    return Trial.model_validate(document)


def _facts(stack: str, table: Table, content: str) -> StackFacts:
    devices = table.devices.values()
    observed = Observed(
        nccl_loaded=table.nccl, gpu_names=[gpu for _, _, gpu in devices], hosts=len({host for host, _, _ in devices})
    )
    has_nccl_log = "NCCL INFO" in content and not _is_json(content)
    return StackFacts(stack=stack, observed=observed, nccl_choices=nccl_log.choices(content) if has_nccl_log else None)


def read(paths: Sequence[Path], collective: str | None, ranks: int | None) -> tuple[Manifest, list[Record]]:
    """Read logs as a run. `collective` and `ranks` fill in what a log does not say."""
    records: list[Record] = []
    names = _names(paths)
    shared = False
    for path, name in zip(paths, names, strict=True):
        content = read_text(path, LARGEST_LOG, "Take NCCL's own lines out first: grep -v 'NCCL INFO'.")
        tables = _tables(path, content)
        causes = [cause.as_log_cause() for cause in causes_in([content])]
        for number, table in enumerate(tables):
            its_collective, its_ranks = infer.resolve(table, str(path), collective, ranks)
            trial = _trial(name, number, table, its_collective, its_ranks, causes)
            records.append(trial)
            records += [Note(text=f"{name}: {note}.") for note in trial.notes]
            shared |= _shares_a_gpu(table)
        records.append(_facts(name, tables[0], content))
    trials = [record for record in records if isinstance(record, Trial)]
    known = all_checks()
    manifest = Manifest(
        source="import",
        device="cuda",
        shared_gpu=shared,
        ranks=max(trial.ranks for trial in trials),
        stacks=[StackEntry(name=name, spec="nccl-tests log") for name in names],
        checks={trial.check: known[trial.check].stands_for if trial.check in known else "" for trial in trials},
        traits={trial.check: Traits(timing=Timing.BY_SIZE) for trial in trials},
    )
    return traits.declare(manifest, [known[name] for name in manifest.checks if name in known]), records
