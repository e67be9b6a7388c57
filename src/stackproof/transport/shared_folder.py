"""A transport through a folder that both the host and the stack can see, called the exchange folder."""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from stackproof.store import Json
from stackproof.system import locks
from stackproof.transport import payload
from stackproof_suites.harness import relay
from stackproof_suites.protocol import Setup, to_json
from stackproof_suites.system import events, files

FULL_BYTES = 1 << 20
# How a stack learns that the host has died: a lock on a file is freed, or its standard input ends.
Lifeline = Literal["lock", "input"]


class _ReplyFile:
    def __init__(self, path: Path) -> None:
        path.touch()
        path.chmod(0o666)
        self._path = path
        self._tail = events.Tail(str(path))

    def read(self) -> list[Json]:
        return [json.loads(line) for line in self._tail.lines()]

    def close(self) -> None:
        self._path.unlink()


class SharedFolder:
    def __init__(
        self, setup: Setup, cleanup: ExitStack, parent: Path | None = None, lifeline: Lifeline = "lock"
    ) -> None:
        """Make the folder under `parent`, or else under TMPDIR. `cleanup` removes it."""
        # Private outside and open inside, because the image chooses the user that it runs as.
        self._private = Path(tempfile.mkdtemp(prefix="stackproof-", dir=parent))
        self.path = self._private / "exchange"
        self.log_path = self._private / "output.log"
        self._last_log = ""
        self._jobs_sent: Counter[int] = Counter()
        cleanup.callback(self._remove)
        self._fill(setup._replace(private=str(self._private), lifeline=lifeline))
        locked = cleanup.enter_context((self.path / "lifeline").open())
        with contextlib.suppress(OSError):  # a network file system may have no locks
            fcntl.flock(locked, fcntl.LOCK_EX)
        self._output: int | None = None
        if setup.watch:
            self._output = relay.open_output(str(self.path))
            cleanup.callback(os.close, self._output)

    def _fill(self, setup: Setup) -> None:
        payload.copy_to(self.path)
        (self.path / "lifeline").touch()
        for node in range(1, len(setup.nodes)):
            self._mailbox(node).mkdir()
        events.publish(str(self.path / "settings.json"), to_json(setup))
        for path in self.path.rglob("*"):
            path.chmod(0o755)
        # Made here so that we may delete the bytecode that another user writes into them.
        for package in self.path.rglob("__init__.py"):
            (package.parent / "__pycache__").mkdir()
            (package.parent / "__pycache__").chmod(0o777)
        self.path.chmod(0o777)

    def _remove(self) -> None:
        self._last_log = self.log()
        files.remove_tree(str(self._private))

    def _mailbox(self, node: int) -> Path:
        return Path(events.mailbox(str(self.path), node))

    def _next_job(self, node: int) -> Path:
        return self._mailbox(node) / f"job-{self._jobs_sent[node]}"

    def greeting(self, node: int) -> Json | None:
        path = str(self._mailbox(node) / "ready.json")
        return events.load(path) if events.exists(path) else None

    def send(self, jobs: Mapping[int, Json]) -> _ReplyFile:
        leader, *_ = jobs
        replies = _ReplyFile(self._next_job(leader).with_suffix(".out"))
        for node, job in jobs.items():
            events.publish(f"{self._next_job(node)}.json", job)
            self._jobs_sent[node] += 1
        return replies

    def read_output(self) -> bytes:
        return b"" if self._output is None else relay.read_output(self._output)

    def log(self) -> str:
        return self._last_log or files.tail(str(self.log_path))

    def trouble(self) -> str | None:
        if shutil.disk_usage(self.path).free < FULL_BYTES:
            return f"The disk under {self._private.parent} is full"
        return None


def supervise_arguments(exchange: Path | str) -> list[str]:
    """Return the arguments for a stack's Python, given the exchange folder as the stack sees it."""
    return [f"{exchange}/{payload.ENTRY}", "supervise", str(exchange)]


def is_abandoned(exchange: Path) -> bool:
    """Tell whether the run that made this folder is over. Another user's folder counts as in use."""
    try:
        with open(exchange / "lifeline", "r+") as lifeline:
            return locks.try_lock(lifeline.fileno())
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def abandoned_under(parent: Path) -> Iterator[Path]:
    """Yield this user's folders whose runs are over."""
    for path in parent.glob("stackproof-*"):
        ours = os.path.isfile(path / "exchange/lifeline") and path.lstat().st_uid == os.getuid()
        if ours and is_abandoned(path / "exchange"):
            yield path
