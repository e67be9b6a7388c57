"""The run folder: run.json says what was asked for, and records.jsonl gains a line for each thing that happened."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from stackproof.errors import UsageError
from stackproof.store import migrations
from stackproof_suites.protocol import Outcome as Outcome
from stackproof_suites.protocol import SkipCause as SkipCause
from stackproof_suites.protocol import Timing

FORMAT = 2
Json = dict[str, Any]


class Model(BaseModel):
    model_config = ConfigDict(extra="allow", populate_by_name=True)


class StackEntry(Model):
    name: str
    spec: str
    env: dict[str, str] = {}
    control: bool = False
    versions: dict[str, str] = {}  # as asked for, under the names that they are observed by
    ref: str | None = None  # the image or the interpreter, as it was found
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


class Traits(Model):
    """What a check declared when it ran. The judge reads these, and never a check's name."""

    must_be_ok: bool = True  # otherwise it is a hazard
    should_work: bool = False  # a hazard in which an error is worse than finishing
    timing: Timing = Timing.NONE
    essential: bool = False  # a run says nothing without it
    plain_start: bool = False  # a stack's first start is recorded under it
    own_job: bool = False  # the user's command, whose ranks need not make the same calls


class GroupWords(Model):
    title: str
    noun: str


class Manifest(Model):
    format: int = FORMAT
    stackproof_version: str | None = None  # of the release that made the run; format 1 did not record it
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
    optional: list[str] = []  # those that the profile runs only if there is time
    traits: dict[str, Traits] = {}  # by check; also of the plain start, which may fail without being selected
    groups: dict[str, GroupWords] = {}  # in the order of the report
    left_out: dict[str, str] = {}
    options: list[str] = []  # what a command needs, beside a stack and a check, to repeat a finding
    command: list[str] = []  # the job that was watched
    doctor: list[Json] = []
    unselected: int = 0  # checks that --only left out
    accepted: list[Acceptance] = []
    compared: list[str] = []  # the runs that this one was joined from
    caveats: list[str] = []
    order: Json = {}  # the options and the config, for --resume
    config: Json = {}

    @property
    def should_work(self) -> list[str]:
        return [name for name, traits in self.traits.items() if traits.should_work]

    @property
    def timed(self) -> list[str]:
        return [name for name, traits in self.traits.items() if traits.timing is Timing.START]

    @property
    def promised(self) -> list[str]:
        """The checks without which no stack passes."""
        return [name for name in self.checks if name not in self.optional]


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
    nodes: dict[str, Json] = {}  # what each node of a run on Slurm has


class Trial(Model):
    kind: Literal["trial"] = "trial"
    stack: str
    check: str
    outcome: Outcome
    ranks: int
    nodes: int = 1
    round: int = 0
    look: int = 0  # how many times rounds had been added before this one; if confirming, that confirmation's number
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
    """One trial of a failed check on two GPUs alone, or on two nodes."""

    kind: Literal["pair"] = "pair"
    stack: str
    check: str
    members: tuple[int, int]
    hosts: list[str] = []  # if the members are nodes
    outcome: Outcome
    time_us: float | None = None


class Start(Model):
    """One launch of a correct program on all ranks, whichever checks it ran."""

    kind: Literal["start"] = "start"
    stack: str
    check: str
    failed: bool  # before its first collective was done


class Skip(Model):
    kind: Literal["skip"] = "skip"
    stack: str
    check: str
    reason: str
    cause: SkipCause = SkipCause.UNSUPPORTED
    enough_budget_s: float | None = None

    @property
    def cut(self) -> bool:
        """The stack could have run it."""
        return self.cause in (SkipCause.BUDGET, SkipCause.HUNG, SkipCause.FAULT)


class Earlier(Model):
    """In a comparison of runs, one reason for the verdict that a stack's own run gave it."""

    kind: Literal["earlier"] = "earlier"
    stack: str
    run: str
    verdict: str
    text: str
    check: str | None = None
    cause: str | None = None
    comparative: bool = False
    after_hang: bool = False


class Note(Model):
    kind: Literal["note"] = "note"
    text: str


class Fault(Model):
    """The harness failed, for one stack or for all."""

    kind: Literal["fault"] = "fault"
    stack: str | None = None
    reason: str


class Plan(Model):
    kind: Literal["plan"] = "plan"
    trials: dict[str, int]  # by check, as foreseen at the start
    largest_bytes: int | None = None  # where the measured bandwidth capped the sizes


class Resume(Model):
    """The run goes on from here, so what had stopped it no longer counts."""

    kind: Literal["resume"] = "resume"
    format: int | None = None  # of the records that follow


class End(Model):
    kind: Literal["end"] = "end"
    seconds: float


Record = StackFacts | Trial | Attempt | Pair | Start | Skip | Earlier | Note | Fault | Plan | Resume | End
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
    starts: dict[str, list[Start]] = field(default_factory=dict)  # by stack
    skips: dict[tuple[str, str], Skip] = field(default_factory=dict)
    earlier: list[Earlier] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    plan: Plan | None = None
    resumed: bool = False
    end: End | None = None
    derived: dict[object, Any] = field(default_factory=dict)  # what is worked out from the facts, until they change

    def __post_init__(self) -> None:
        self.facts = {entry.name: StackFacts(stack=entry.name) for entry in self.manifest.stacks}
        self.starts = {entry.name: [] for entry in self.manifest.stacks}
        self._outcomes: set[tuple[str, str, str]] = set()
        self.entries = {entry.name: entry for entry in self.manifest.stacks}

    def baseline_of(self, stack: str) -> str:
        return self.entries[stack].against or self.manifest.stacks[0].name

    @property
    def unfinished(self) -> bool:
        """Whether resuming it would add something that was promised."""
        cut = any(skip.cause == "budget" and skip.check in self.manifest.promised for skip in self.skips.values())
        return cut or bool(self.faults) or not self.end

    def records(self) -> Iterator[Record]:
        yield from self.facts.values()
        for kept in (self.trials, self.attempts, self.pairs, self.starts):
            yield from (record for records in kept.values() for record in records)
        yield from self.skips.values()
        yield from self.earlier
        yield from (Note(text=text) for text in self.notes)
        yield from self.faults
        yield from filter(None, [self.end])

    def add(self, record: Record) -> None:
        if isinstance(record, StackFacts):
            self.derived.clear()
            given = {name: getattr(record, name) for name in record.model_fields_set}
            self.facts[record.stack] = self.facts[record.stack].model_copy(update=given)
        elif isinstance(record, Trial):
            # Only the first trial of each outcome is ever shown, and a night's evidence would fill the memory.
            if (kind := (record.stack, record.check, record.outcome)) in self._outcomes:
                record.evidence = {}
            self._outcomes.add(kind)
            self.trials.setdefault((record.stack, record.check), []).append(record)
        elif isinstance(record, Attempt):
            self.attempts.setdefault((record.stack, record.check), []).append(record)
        elif isinstance(record, Pair):
            self.pairs.setdefault((record.stack, record.check), []).append(record)
        elif isinstance(record, Start):
            self.starts[record.stack].append(record)
        elif isinstance(record, Skip):
            self.skips.setdefault((record.stack, record.check), record)
        elif isinstance(record, Earlier):
            self.earlier.append(record)
        elif isinstance(record, Note):
            self.notes += [] if record.text in self.notes else [record.text]
        elif isinstance(record, Fault):
            self.faults.append(record)
        elif isinstance(record, Plan):
            self.plan = record
        elif isinstance(record, Resume):
            self.resumed, self.end, self.faults = True, None, []
            self.skips = {key: skip for key, skip in self.skips.items() if not skip.cut}
        else:
            self.end = record

    def of(self, stack: str, check: str) -> list[Trial]:
        return self.trials.get((stack, check), [])


def _documents(path: Path) -> Iterator[Json]:
    """A run that was killed may end in half a line. If it was resumed, that line comes just before the resume."""
    damage: ValueError | None = None
    with path.open("rb") as stream:
        for line in stream:
            try:
                document = json.loads(line)
            except ValueError as error:
                damage = error
                continue
            if damage and document["kind"] != "resume":
                raise damage
            damage = None
            yield document


def load(folder: Path) -> Run:
    place = folder / "run.json"
    try:
        document = json.loads(place.read_text(encoding="utf-8"))
        if document["format"] > FORMAT:
            raise UsageError(
                f"{folder} was stored by a newer stackproof (format {document['format']}). Upgrade to read it."
            )
        run = Run(folder.absolute(), Manifest.model_validate(migrations.manifest(document)))
        place = folder / "records.jsonl"
        for record in migrations.records(document, _documents(place) if place.exists() else ()):
            run.add(parse_record(record))
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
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
