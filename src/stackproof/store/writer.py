"""Writes a run. Nothing is ever rewritten, and every string passes the redactor."""

import json
import os
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path

from stackproof import store
from stackproof.errors import Halted, UsageError
from stackproof.store import Manifest, Record, Resume, Run
from stackproof.system import interrupts, locks
from stackproof.system.redact import Redactor


def new_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def _claim(folder: Path) -> None:
    """Held until this process ends."""
    try:
        free = locks.try_lock(os.open(folder / "records.jsonl", os.O_WRONLY | os.O_CREAT, 0o666))
    except OSError:  # a file system without locks
        return
    if not free:
        raise UsageError(f"Run {folder.name} is still going in another process. Wait for it, or end it first.")


class RunWriter:
    def __init__(self, run: Run, redactor: Redactor) -> None:
        self.run = run
        self._redactor = redactor
        run.fresh = True

    @classmethod
    def new(cls, results: Path, manifest: Manifest, redactor: Redactor) -> "RunWriter":
        manifest.format, manifest.id, manifest.started = store.FORMAT, new_id(), datetime.now(UTC).isoformat()
        stored = redactor.data(manifest.model_dump(mode="json"))
        # Names are keys, and were masked when they were made.
        for entry, original in zip(stored["stacks"], manifest.stacks, strict=True):
            entry.update(name=original.name, against=original.against)
        folder = results.absolute() / manifest.id
        (folder / "logs").mkdir(parents=True)
        _claim(folder)
        (folder / "run.part").write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
        (folder / "run.part").rename(folder / "run.json")
        return cls(Run(folder, Manifest.model_validate(stored)), redactor)

    @classmethod
    def resuming(cls, folder: Path, redactor: Redactor) -> "RunWriter":
        _claim(folder)
        writer = cls(store.load(folder), redactor)
        (folder / "logs").mkdir(exist_ok=True)
        with open(folder / "records.jsonl", "rb") as stream:
            stream.seek(max(os.fstat(stream.fileno()).st_size - 1, 0))
            half_written = stream.read() not in (b"", b"\n")
        writer._append(folder / "records.jsonl", "\n" * half_written)
        writer.add(Resume(format=store.FORMAT))
        return writer

    def _append(self, path: Path, text: str) -> None:
        try:
            with open(path, "a", encoding="utf-8", errors="replace") as stream:
                stream.write(text)
        except OSError as error:
            raise Halted(f"{path} cannot be written: {error.strerror}") from None

    def add(self, record: Record) -> None:
        given = record.model_dump(exclude_unset=True)
        keys = {key: given[key] for key in ("stack", "check") if key in given}
        stored = {"kind": record.kind} | self._redactor.data(given) | keys
        path = self.run.folder / "records.jsonl"
        with interrupts.deferred():
            size = path.stat().st_size if path.exists() else 0
            try:
                self._append(path, json.dumps(stored, separators=(",", ":")) + "\n")
            except Halted:
                os.truncate(path, size)  # or a later, shorter record would follow half of this one
                raise
            self.run.add(store.parse_record(stored))

    def log_path(self, stack: str, topic: str) -> Path:
        stem = f"{list(self.run.facts).index(stack)}-{re.sub(r'[^A-Za-z0-9.]+', '-', stack)[-60:].strip('-')}"
        return self.run.folder / "logs" / f"{stem}.{topic}.log"

    def log(self, stack: str, topic: str, text: str) -> None:
        self._append(self.log_path(stack, topic), self._redactor.text(text) + "\n")
