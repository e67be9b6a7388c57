"""A run in memory, and reading one from its folder."""

import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from stackproof.errors import UsageError
from stackproof.store import migrations, soundness
from stackproof.store.records import (
    FORMAT,
    Attempt,
    Earlier,
    End,
    Fault,
    Forecast,
    GuardFailure,
    Manifest,
    Note,
    Pair,
    Record,
    Recovery,
    Resume,
    Rollback,
    Skip,
    StackFacts,
    Start,
    Trial,
    UnfitGpu,
    parse_line,
    parse_record,
)
from stackproof_suites.protocol import Evidence, Json, Outcome, SkipCause


@dataclass
class Run:
    folder: Path
    manifest: Manifest
    fresh: bool = False  # being written by this process
    facts: dict[str, StackFacts] = field(default_factory=dict)
    trials: dict[tuple[str, str], list[Trial]] = field(default_factory=dict)  # by stack and check
    attempts: dict[tuple[str, str], list[Attempt]] = field(default_factory=dict)
    pairs: dict[tuple[str, str], list[Pair]] = field(default_factory=dict)
    starts: dict[str, list[Start]] = field(default_factory=dict)  # by stack
    skips: dict[tuple[str, str], Skip] = field(default_factory=dict)
    rollbacks: dict[tuple[str, str], Rollback] = field(default_factory=dict)
    guard_failures: list[GuardFailure] = field(default_factory=list)
    unfit_gpus: list[UnfitGpu] = field(default_factory=list)
    earlier: list[Earlier] = field(default_factory=list)
    recoveries: dict[str, list[Recovery]] = field(default_factory=dict)  # by stack
    notes: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    forecast: Forecast | None = None
    failed_trials: int = 0
    resumed: bool = False
    end: End | None = None

    def __post_init__(self) -> None:
        self.facts = {entry.name: StackFacts(stack=entry.name) for entry in self.manifest.stacks}
        self.starts = {entry.name: [] for entry in self.manifest.stacks}
        self._outcomes: set[tuple[object, ...]] = set()
        self.entries = {entry.name: entry for entry in self.manifest.stacks}

    def baseline_of(self, stack: str) -> str:
        return self.entries[stack].against or self.manifest.stacks[0].name

    @property
    def unfinished(self) -> bool:
        """Tell whether resuming the run would add something that was promised."""
        causes = (SkipCause.BUDGET, SkipCause.FAIL_FAST)
        cut = any(skip.cause in causes and skip.check in self.manifest.promised for skip in self.skips.values())
        return cut or bool(self.faults) or not self.end

    @property
    def is_going(self) -> bool:
        """Tell whether this process is still making the run, so that whatever is said of it is provisional."""
        return self.fresh and not self.end

    def records(self) -> Iterator[Record]:
        yield from self.facts.values()
        for kept in (self.trials, self.attempts, self.pairs, self.starts, self.recoveries):
            yield from (record for records in kept.values() for record in records)
        yield from self.skips.values()
        yield from self.rollbacks.values()
        yield from self.guard_failures
        yield from self.unfit_gpus
        yield from self.earlier
        yield from (Note(text=text) for text in self.notes)
        yield from self.faults
        if self.end:
            yield self.end

    def add(self, record: Record) -> None:
        match record:
            case StackFacts():
                given = {name: getattr(record, name) for name in record.model_fields_set}
                self.facts[record.stack] = self.facts[record.stack].model_copy(update=given)
            case Trial():
                self._add_trial(record)
            case Attempt():
                self.attempts.setdefault((record.stack, record.check), []).append(record)
            case Pair():
                self.pairs.setdefault((record.stack, record.check), []).append(record)
            case Rollback():
                self.rollbacks[record.stack, record.check] = record
            case Start():
                self.starts[record.stack].append(record)
            case GuardFailure():
                self.guard_failures.append(record)
            case Skip():
                self.skips.setdefault((record.stack, record.check), record)
            case Earlier():
                self.earlier.append(record)
            case Recovery():
                self.recoveries.setdefault(record.stack, []).append(record)
                self._outcomes.discard(
                    (record.stack, record.check, Outcome.HANG)
                )  # keep the evidence of the next stall too
            case _:
                self._add_about_the_run(record)

    def _add_trial(self, trial: Trial) -> None:
        # Only the first trial of each outcome is ever shown, and a night's evidence would fill the memory.
        # Each pair of GPUs has its own, since some pair's failures may be the host's and not the stack's.
        kind = (trial.stack, trial.check, trial.outcome, *trial.pair)
        if kind in self._outcomes and trial.evidence.ranks:
            trial = trial.model_copy(update={"evidence": Evidence()})
        self._outcomes.add(kind)
        self.failed_trials += trial.outcome is not Outcome.OK
        self.trials.setdefault((trial.stack, trial.check), []).append(trial)

    def _add_about_the_run(self, record: UnfitGpu | Note | Fault | Forecast | Resume | End) -> None:
        match record:
            case UnfitGpu():
                self.unfit_gpus.append(record)
            case Note() if record.text not in self.notes:
                self.notes.append(record.text)
            case Fault():
                self.faults.append(record)
            case Forecast():
                self.forecast = record
            case Resume():
                self.resumed = True
                self.end = None
                self.faults = []
                self.skips = {key: skip for key, skip in self.skips.items() if not skip.cut}
            case End():
                self.end = record

    def failed_starts(self, stack: str) -> tuple[int, int]:
        """Count a stack's launches of a correct program on all ranks: those that failed, and all of them."""
        starts = self.starts[stack]
        return sum(start.failed for start in starts), len(starts)

    def of(self, stack: str, check: str) -> list[Trial]:
        return self.trials.get((stack, check), [])


class _Documents:
    """The lines of records.jsonl, but for the half line that a killed run may leave at the end or before a resume."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.line = 0  # the one that is being read

    def __iter__(self) -> Iterator[Json]:
        damage: tuple[int, ValueError] | None = None
        with self._path.open("rb", buffering=1 << 20) if self._path.exists() else io.BytesIO() as stream:
            for number, line in enumerate(stream, 1):
                self.line = number
                try:
                    document = parse_line(line)
                except ValueError:
                    damage = number, ValueError("it is no JSON")
                    continue
                if damage and document["kind"] != "resume":
                    self.line, error = damage
                    raise error
                damage = None
                yield document


def _damage(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error) if type(error) is ValueError else repr(error)
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"


def load(folder: Path) -> Run:
    place = folder / "run.json"
    documents = _Documents(folder / "records.jsonl")
    try:
        document = json.loads(place.read_text(encoding="utf-8"))
        if document["format"] > FORMAT:
            raise UsageError(
                f"{folder} was stored by a newer stackproof (format {document['format']}). Upgrade to read it."
            )
        document["format"] = document.pop("begun_in_format", document["format"])
        run = Run(folder.absolute(), Manifest.model_validate(migrations.manifest(document)))
        soundness.check_manifest(run.manifest)
        place = folder / "records.jsonl"
        for stored in migrations.records(document, documents):
            soundness.check_numbers(stored)
            record = parse_record(stored)
            soundness.check_record(record, run.manifest)
            run.add(record)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        line = f" in line {documents.line}" if documents.line else ""
        raise UsageError(
            f"{place} is damaged ({_damage(error)}){line}. Restore it from a copy, or run again."
        ) from None
    return run


def _started(folder: Path) -> str:
    try:
        return str(json.loads((folder / "run.json").read_text(encoding="utf-8"))["started"])
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def stored_runs(results: Path) -> list[Path]:
    """Return the folder of each run, from the oldest to the latest."""
    return sorted((path.parent for path in results.glob("*/run.json")), key=_started)


def find(results: Path, wanted: str | None) -> Path:
    """Return the folder of a run, given its id or its path. By default that is the latest run."""
    stored = stored_runs(results)
    places = [results / wanted, Path(wanted)] if wanted else stored[-1:]
    if folder := next((place for place in places if os.path.isfile(place / "run.json")), None):
        return folder
    have = f"The latest are {', '.join(run.name for run in stored[-3:])}." if stored else "Make one with `matrix`."
    raise UsageError(f"There is no run {repr(wanted) + ' ' if wanted else ''}in {results}. {have}")
