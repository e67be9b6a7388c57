"""The run folder: run.json says what was asked for, and records.jsonl gains a line for each thing that happened."""

import json
import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from stackproof.errors import UsageError
from stackproof.redact import Redactor

FORMAT = 1
Json = dict[str, Any]
Outcome = Literal["ok", "error", "crash", "hang", "wrong"]


class Model(BaseModel):
    model_config = ConfigDict(extra="allow", populate_by_name=True)


class StackEntry(Model):
    name: str
    spec: str
    env: dict[str, str] = {}
    control: bool = False
    versions: dict[str, str] = {}  # as asked for, under the names that they are observed by
    against: str | None = None  # its baseline, where that is not the first stack


class Acceptance(BaseModel):
    """A known finding. Each key that is given must match."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    reason: str = Field(min_length=1)
    check: str | None = None
    stack: str | None = None
    cause: str | None = None
    verdict: Literal["broken", "wrong", "hangs", "regresses"] | None = None
    expires: date | None = None  # the last day on which it holds


class Manifest(Model):
    format: int = FORMAT
    id: str = ""
    started: str = ""
    source: Literal["matrix", "import", "watch"] = "matrix"
    device: Literal["cpu", "cuda"]
    rehearsal: bool = False
    shared_gpu: bool = False
    ranks: int
    profile: str = ""
    threshold: float = 0.05
    strict: bool = False
    host: Json = {}
    stacks: list[StackEntry]  # the baseline first
    checks: dict[str, str]  # each with the failure that it stands for
    should_work: list[str] = []  # hazards in which an error is worse than finishing
    timed: list[str] = []  # init checks whose time is compared
    left_out: dict[str, str] = {}
    options: list[str] = []  # what a command needs, beside a stack and a check, to repeat a finding
    command: list[str] = []  # the job that was watched
    doctor: list[Json] = []
    unselected: int = 0  # checks that --only left out
    accepted: list[Acceptance] = []
    compared: list[str] = []  # the runs that this one was joined from
    caveats: list[str] = []


class Prepared(Model):
    """What a stack was made of, which is enough to make it again."""

    runtime: str
    target: str
    python: str | None = None
    packages: list[str] = []
    torch_packages: list[str] = []  # before the NCCL swap
    base: str | None = None
    base_digest: str | None = None
    image_id: str | None = None


class StackFacts(Model):
    """Later records of one stack add to the earlier ones."""

    kind: Literal["stack"] = "stack"
    stack: str
    prepared: Prepared | None = None
    observed: Json = {}
    network: str | None = None
    broken: str | None = None
    nccl_choices: Json = {}
    deadlines_s: dict[str, float] = {}


class Trial(Model):
    kind: Literal["trial"] = "trial"
    stack: str
    check: str
    outcome: Outcome
    ranks: int
    round: int = 0
    look: int = 0  # how many times rounds had been added before this one
    confirming: bool = False
    launcher: str = "fork"
    phase: str | None = None
    message: str | None = None
    failed_after_s: float | None = None
    phases_s: dict[str, float] = {}
    lookup_stall: bool = False
    overlapped: bool = False
    notes: list[str] = []
    wrong: list[Json] = []
    samples: list[Json] = []  # raw times, one entry per rank, size and mode
    rows: list[Json] = []  # figures as nccl-tests printed them
    evidence: Json = {}

    @property
    def timed(self) -> bool:
        """Its phases took as long as the stack needs, and no longer."""
        return self.outcome == "ok" and not self.lookup_stall and not self.overlapped


class Change(Model):
    """The one setting that an experiment alters."""

    env: dict[str, str] = {}
    shm_size: str | None = None

    @property
    def key(self) -> str:
        return next(iter(self.env), "shm_size")

    @property
    def label(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.env.items()) or f"--shm-size={self.shm_size}"


class Attempt(Model):
    """One trial of an experiment. It has no part in a verdict."""

    kind: Literal["attempt"] = "attempt"
    stack: str
    check: str
    change: Change
    cures: Literal["failure", "speed"]
    side: Literal["changed", "unchanged", "baseline"]
    outcome: Outcome
    time_us: float | None = None
    cost: bool = False  # an all-reduce that shows what the setting costs, and not the check itself
    bytes: int | None = None
    busbw_gb_s: float | None = None


class Pair(Model):
    """One trial of a failed check on two GPUs alone."""

    kind: Literal["pair"] = "pair"
    stack: str
    check: str
    members: tuple[int, int]
    outcome: Outcome


class Skip(Model):
    kind: Literal["skip"] = "skip"
    stack: str
    check: str
    reason: str


class Note(Model):
    kind: Literal["note"] = "note"
    text: str


class Fault(Model):
    """The harness failed, for one stack or for all."""

    kind: Literal["fault"] = "fault"
    stack: str | None = None
    reason: str


class End(Model):
    kind: Literal["end"] = "end"
    seconds: float


Record = StackFacts | Trial | Attempt | Pair | Skip | Note | Fault | End
_RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])


def parse_record(document: Json) -> Record:
    return _RECORD.validate_python(document)


@dataclass
class Run:
    folder: Path
    manifest: Manifest
    fresh: bool = False  # being written by this process
    facts: dict[str, StackFacts] = field(default_factory=dict)
    trials: dict[tuple[str, str], list[Trial]] = field(default_factory=dict)  # by stack and check
    attempts: dict[tuple[str, str], list[Attempt]] = field(default_factory=dict)
    pairs: dict[tuple[str, str], list[Pair]] = field(default_factory=dict)
    skips: dict[tuple[str, str], str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    end: End | None = None
    derived: dict[object, Any] = field(default_factory=dict)  # what is worked out from the facts, until they change

    def __post_init__(self) -> None:
        self.facts = {entry.name: StackFacts(stack=entry.name) for entry in self.manifest.stacks}
        self.entries = {entry.name: entry for entry in self.manifest.stacks}

    def baseline_of(self, stack: str) -> str:
        return self.entries[stack].against or self.manifest.stacks[0].name

    def records(self) -> Iterator[Record]:
        yield from self.facts.values()
        for kept in (self.trials, self.attempts, self.pairs):
            yield from (record for records in kept.values() for record in records)
        yield from (Skip(stack=stack, check=check, reason=reason) for (stack, check), reason in self.skips.items())
        yield from (*(Note(text=text) for text in self.notes), *self.faults, *([self.end] if self.end else []))

    def add(self, record: Record) -> None:
        if isinstance(record, StackFacts):
            self.derived.clear()
            given = {name: getattr(record, name) for name in record.model_fields_set}
            self.facts[record.stack] = self.facts[record.stack].model_copy(update=given)
        elif isinstance(record, Trial):
            self.trials.setdefault((record.stack, record.check), []).append(record)
        elif isinstance(record, Attempt):
            self.attempts.setdefault((record.stack, record.check), []).append(record)
        elif isinstance(record, Pair):
            self.pairs.setdefault((record.stack, record.check), []).append(record)
        elif isinstance(record, Skip):
            self.skips.setdefault((record.stack, record.check), record.reason)
        elif isinstance(record, Note):
            self.notes += [] if record.text in self.notes else [record.text]
        elif isinstance(record, Fault):
            self.faults.append(record)
        else:
            self.end = record

    def of(self, stack: str, check: str) -> list[Trial]:
        return self.trials.get((stack, check), [])


def new_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


class Recorder:
    """Writes a new run. Nothing is ever rewritten, and every string passes the redactor."""

    def __init__(self, results: Path, manifest: Manifest, redactor: Redactor) -> None:
        manifest.id, manifest.started = new_id(), datetime.now(UTC).isoformat()
        self._redactor = redactor
        stored = redactor.data(manifest.model_dump(mode="json"))
        # Names are keys, and were masked when they were made.
        for entry, original in zip(stored["stacks"], manifest.stacks, strict=True):
            entry.update(name=original.name, against=original.against)
        self.run = Run(results.absolute() / manifest.id, Manifest.model_validate(stored), fresh=True)
        (self.run.folder / "logs").mkdir(parents=True)
        (self.run.folder / "run.json").write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")

    def add(self, record: Record) -> None:
        given = record.model_dump(exclude_unset=True)
        keys = {key: given[key] for key in ("stack", "check") if key in given}
        stored = {"kind": record.kind} | self._redactor.data(given) | keys
        with open(self.run.folder / "records.jsonl", "a", encoding="utf-8") as stream:
            stream.write(json.dumps(stored, separators=(",", ":")) + "\n")
        self.run.add(parse_record(stored))

    def log_path(self, stack: str, topic: str) -> Path:
        stem = f"{list(self.run.facts).index(stack)}-{re.sub(r'[^A-Za-z0-9.]+', '-', stack)[-60:].strip('-')}"
        return self.run.folder / "logs" / f"{stem}.{topic}.log"

    def log(self, stack: str, topic: str, text: str) -> None:
        with open(self.log_path(stack, topic), "a", encoding="utf-8", errors="replace") as stream:
            stream.write(self._redactor.text(text) + "\n")


def load(folder: Path) -> Run:
    place = folder / "run.json"
    try:
        document = json.loads(place.read_text(encoding="utf-8"))
        if document["format"] > FORMAT:
            raise UsageError(
                f"{folder} was stored by a newer stackproof (format {document['format']}). Upgrade to read it."
            )
        run = Run(folder.absolute(), Manifest.model_validate(document))
        place = folder / "records.jsonl"
        # A run that was killed may end in half a line, which has no newline yet.
        for line in place.read_text(encoding="utf-8").split("\n")[:-1] if place.exists() else []:
            run.add(parse_record(json.loads(line)))
    except (OSError, ValueError, KeyError, TypeError) as error:
        detail = error.errors()[0]["msg"] if isinstance(error, ValidationError) else repr(error)
        raise UsageError(f"{place} is damaged ({detail}). Restore it from a copy, or run again.") from None
    return run


def _started(folder: Path) -> str:
    try:
        return str(json.loads((folder / "run.json").read_text(encoding="utf-8"))["started"])
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def find(results: Path, wanted: str | None) -> Path:
    """The folder of a run, given its id or its path; the latest run by default."""
    stored = sorted((path.parent for path in results.glob("*/run.json")), key=_started)
    places = [results / wanted, Path(wanted)] if wanted else stored[-1:]
    if found := next((place for place in places if os.path.isfile(place / "run.json")), None):
        return found
    have = f"The latest are {', '.join(run.name for run in stored[-3:])}." if stored else "Make one with `matrix`."
    raise UsageError(f"There is no run {repr(wanted) + ' ' if wanted else ''}in {results}. {have}")
