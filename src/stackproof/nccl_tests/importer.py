"""Turns nccl-tests logs into the records of a run: one stack per log, one trial per run in it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from stackproof.diagnose import nccl_log
from stackproof.diagnose.logs import causes_in
from stackproof.errors import UsageError
from stackproof.nccl_tests import infer, json_file, text
from stackproof.nccl_tests.table import Table
from stackproof.store import Json, Manifest, Note, Record, StackEntry, StackFacts, Traits, Trial, traits
from stackproof.system.textfile import read_text
from stackproof_suites.api.registry import all_checks
from stackproof_suites.protocol import Timing

LARGEST_LOG = 256 << 20


def _tables(path: Path, content: str) -> list[Table]:
    if content.lstrip().startswith("{"):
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
    for row in table.rows:
        for figures in filter(None, (row, row["in_place"])):
            # Where the layout gives the largest error, the footer is nccl-tests' own judgement of it.
            if not table.finished and (figures.get("error") or 0) > text.TOLERANCES.get(row["dtype"], 0) * (ranks - 1):
                figures["wrong"] = 1
            if figures["wrong"]:
                return f"nccl-tests found wrong values at {row['bytes']} bytes"
    return f"{table.out_of_bounds} of nccl-tests' checks found values out of bounds" if table.out_of_bounds else None


def _outcome(table: Table, ranks: int) -> Json:
    phase = "work" if table.rows else "rendezvous"
    if wrong := _wrong(table, ranks):
        return {"outcome": "wrong", "phase": "work", "message": wrong}
    if table.failure:
        outcome = "hang" if "timeout" in table.failure else "crash" if "Segmentation" in table.failure else "error"
        return {"outcome": outcome, "phase": phase, "message": table.failure}
    if not table.finished:
        last = f"after the row for {table.rows[-1]['bytes']} bytes" if table.rows else "before its first row"
        return {"outcome": "hang", "phase": phase, "message": f"the log stops {last}: the run hung, or the log was cut"}
    return {"outcome": "ok"}


def _names(paths: Sequence[Path]) -> list[str]:
    names = [path.name if sum(other.name == path.name for other in paths) == 1 else str(path) for path in paths]
    seen: Counter[str] = Counter()
    return [name if (seen.update([name]) or seen[name]) == 1 else f"{name} #{seen[name]}" for name in names]


def _shares_a_gpu(table: Table) -> bool:
    # The old layouts print too little of the PCI address to tell GPUs apart.
    places = [(host, bus) for host, bus, _ in table.devices.values() if ":" in bus]
    return len(set(places)) < len(places)


def read(paths: Sequence[Path], collective: str | None, ranks: int | None) -> tuple[Manifest, list[Record]]:
    records: list[Record] = []
    names = _names(paths)
    shared = False
    for path, name in zip(paths, names, strict=True):
        content = read_text(path, LARGEST_LOG, "Take NCCL's own lines out first: grep -v 'NCCL INFO'.")
        tables = _tables(path, content)
        causes = [cause.as_json() for cause in causes_in([content])]
        for number, table in enumerate(tables):
            found, count = infer.resolve(table, str(path), collective, ranks)
            outcome = _outcome(table, count)
            rows = [row | {"mode": table.mode} for row in table.rows]
            notes = list(dict.fromkeys(table.notes))
            trial = {"launcher": "nccl-tests", "round": number, "rows": rows, "notes": notes, **outcome}
            if outcome["outcome"] != "ok":
                trial["evidence"] = {"log_causes": causes}
            records.append(Trial(stack=name, check=f"bench/{found}", ranks=count, **trial))
            records += [Note(text=f"{name}: {note}.") for note in notes]
            shared |= _shares_a_gpu(table)
        devices = tables[0].devices.values()
        observed = {"nccl_loaded": tables[0].nccl, "gpu_names": [gpu for _, _, gpu in devices]}
        choices = nccl_log.choices(content) if "NCCL INFO" in content and not content.lstrip().startswith("{") else {}
        records.append(
            StackFacts(stack=name, observed=observed | {"hosts": len({d[0] for d in devices})}, nccl_choices=choices)
        )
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
