"""Writes a run. No record is ever rewritten, and secrets are masked on the way."""

import contextlib
import json
import os
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path

import filelock

from stackproof import store
from stackproof.errors import Halted, UsageError
from stackproof.store import Json, Manifest, Note, Record, Resume, Run, masking
from stackproof.system import interrupts
from stackproof.system.files import write_text
from stackproof.system.redact import Redactor


def new_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def _claim(folder: Path) -> filelock.BaseFileLock:
    """Lock a run against other writers."""
    lock = filelock.FileLock(folder / "run.lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(
            f"Run {folder.name} is still going in another process. Wait for it, or end it first."
        ) from None
    except OSError:  # a file system without locks
        pass
    return lock


def _ends_in_half_a_line(path: Path) -> bool:
    if not path.exists() or not path.stat().st_size:
        return False
    with open(path, "rb") as stream:
        stream.seek(-1, os.SEEK_END)
        return stream.read() != b"\n"


def _mark_the_format(path: Path) -> None:
    """An older release must say that it cannot read what is added now, and not that the run is damaged."""
    document = json.loads(path.read_text(encoding="utf-8"))
    if document["format"] < store.FORMAT:
        marked = {"begun_in_format": document["format"], **document, "format": store.FORMAT}
        write_text(path, json.dumps(marked, indent=1) + "\n")


class RunWriter:
    """Appends to one run folder, which it holds until it is closed or dropped."""

    def __init__(self, run: Run, redactor: Redactor, lock: filelock.BaseFileLock | None = None) -> None:
        self.run = run
        self._redactor = redactor
        self._lock = lock
        self._outlasts = False
        self.lost: str | None = None  # why its latest records are in memory alone
        run.fresh = True

    def outlast_the_disk(self) -> None:
        """From here on a full disk stops nothing: what cannot be stored is kept in memory, for the report."""
        self._outlasts = True

    def close(self) -> None:
        """Let another writer resume the run."""
        if self._lock:
            self._lock.release()

    @classmethod
    def new(cls, results: Path, manifest: Manifest, redactor: Redactor) -> "RunWriter":
        manifest.format = store.FORMAT
        manifest.id = new_id()
        manifest.started = datetime.now(UTC).isoformat()
        stored = masking.masked(Manifest, manifest.model_dump(mode="json"), redactor)
        folder = results.absolute() / manifest.id
        (folder / "logs").mkdir(parents=True)
        lock = _claim(folder)
        (folder / "records.jsonl").touch()
        write_text(folder / "run.json", json.dumps(stored, indent=1) + "\n")
        return cls(Run(folder, Manifest.model_validate(stored)), redactor, lock)

    @classmethod
    def resuming(cls, folder: Path, redactor: Redactor) -> "RunWriter":
        lock = _claim(folder)
        writer = cls(store.load(folder), redactor, lock)
        (folder / "logs").mkdir(exist_ok=True)
        if _ends_in_half_a_line(folder / "records.jsonl"):
            writer._append(folder / "records.jsonl", "\n")
        _mark_the_format(folder / "run.json")
        writer.add(Resume(format=store.FORMAT))
        return writer

    def _append(self, path: Path, text: str) -> None:
        try:
            with open(path, "a", encoding="utf-8", errors="replace") as stream:
                stream.write(text)
        except OSError as error:
            raise Halted(f"{path} cannot be written: {error.strerror}") from None

    def _store(self, document: Json) -> None:
        path = self.run.folder / "records.jsonl"
        size = path.stat().st_size if path.exists() else 0
        try:
            self._append(path, json.dumps(document, separators=(",", ":")) + "\n")
        except Halted as error:
            with contextlib.suppress(OSError):
                os.truncate(path, size)  # or a later, shorter record would follow half of this one
            if not self._outlasts:
                raise
            self.lost = str(error)

    def add(self, record: Record) -> None:
        document = {"kind": record.kind} | record.model_dump(exclude_unset=True)
        stored = masking.masked(type(record), document, self._redactor)
        with interrupts.deferred():
            if not self.lost:  # a stored end after a gap would make the run look whole
                self._store(stored)
            self.run.add(store.parse_record(stored))

    def masked(self, text: str) -> str:
        return self._redactor.text(text)

    def log_path(self, stack: str, topic: str) -> Path:
        number = list(self.run.facts).index(stack)
        safe_name = re.sub(r"[^A-Za-z0-9.]+", "-", stack)[-60:].strip("-")
        return self.run.folder / "logs" / f"{number}-{safe_name}.{topic}.log"

    def log(self, stack: str, topic: str, text: str) -> None:
        try:
            self._append(self.log_path(stack, topic), self._redactor.text(text) + "\n")
        except Halted as error:
            if not self._outlasts:
                raise
            note = f"{error}. Lines are missing from that log."
            if note not in self.run.notes:
                self.add(Note(text=note))
