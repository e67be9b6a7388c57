"""One stack's supervisor, and the folder through which the host talks to it."""

import fcntl
import json
import shutil
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import stackproof_suites
from stackproof import interrupts
from stackproof.errors import BrokenStack, HarnessFault
from stackproof.hardware import Gpu
from stackproof.runtimes.interface import Runtime, Started
from stackproof.stacks.spec import Stack
from stackproof.store import Json, Prepared
from stackproof_suites import events

POLL_S = 0.01
READY_LIMIT_S = 300.0
# A runner reports every second or so, whatever its ranks do, and pauses only to take evidence and to kill.
SILENCE_LIMIT_S = 90.0


def _py_spy() -> str | None:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


class Job:
    def __init__(self, session: "Session", path: Path) -> None:
        self.over = False
        self._session = session
        self._tail = events.Tail(str(path))
        self._heard_at = time.monotonic()

    def heard(self) -> None:
        self._heard_at = time.monotonic()

    def poll(self) -> list[Json]:
        """The launches that have ended since the last call."""
        alive = self._session.alive()
        messages = [json.loads(line) for line in self._tail.lines()]
        for message in messages:
            self.heard()
            if message["kind"] == "over":
                self.over = True
                if message["code"]:
                    raise HarnessFault(f"the runner ended with status {message['code']}: {self._session.last_words()}")
        if not messages and not self.over:
            if not alive:
                raise HarnessFault(f"the supervisor died: {self._session.last_words()}")
            if time.monotonic() - self._heard_at > SILENCE_LIMIT_S:
                raise HarnessFault(f"the supervisor said nothing for {SILENCE_LIMIT_S:.0f} s")
        return [message for message in messages if message["kind"] == "launch"]


class Session:
    def __init__(
        self, runtime: Runtime, stack: Stack, prepared: Prepared, gpus: Sequence[Gpu], settings: Json | None = None
    ) -> None:
        self._arguments = (runtime, stack, prepared, gpus)
        self._settings = settings or {}
        self._cleanup = ExitStack()
        self._jobs = 0
        self.started: Started | None = None
        self.output = ""

    def start(self) -> None:
        runtime, stack, prepared, gpus = self._arguments
        with interrupts.deferred():
            # Private outside and open inside, because the image chooses the user that it runs as.
            private = Path(tempfile.mkdtemp(prefix="stackproof-"))
            self._cleanup.callback(shutil.rmtree, private, ignore_errors=True)
            self.exchange, self._log = private / "exchange", private / "output.log"
            self._cleanup.callback(self._keep_output)
            self._fill_exchange("cuda" if gpus else "cpu")
            lifeline = self._cleanup.enter_context((self.exchange / "lifeline").open())
            fcntl.flock(lifeline, fcntl.LOCK_EX)
            self._jobs = 0
            self.started = runtime.start(stack, prepared, self.exchange, gpus, self._log)
            self._cleanup.callback(self.started.stop)

    def _fill_exchange(self, device: str) -> None:
        suites = Path(stackproof_suites.__file__).parent
        shutil.copytree(suites, self.exchange / suites.name, ignore=shutil.ignore_patterns("__pycache__"))
        if py_spy := _py_spy():
            shutil.copy(py_spy, self.exchange / "py-spy")
        (self.exchange / "lifeline").touch()
        events.publish(str(self.exchange / "settings.json"), {"device": device, "trains": False, **self._settings})
        for path in self.exchange.rglob("*"):
            path.chmod(0o755)
        # Made here so that we may delete the bytecode that another user writes into them.
        for package in self.exchange.rglob("__init__.py"):
            (package.parent / "__pycache__").mkdir()
            (package.parent / "__pycache__").chmod(0o777)
        self.exchange.chmod(0o777)

    def _read_log(self) -> str:
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def _keep_output(self) -> None:
        self.output += self._read_log()

    def last_words(self) -> str:
        return " / ".join(line.strip() for line in self._read_log().strip().splitlines()[-3:])[-600:] or "no output"

    def alive(self) -> bool:
        return bool(self.started and self.started.alive())

    def wait_until_ready(self) -> Json:
        ready = self.exchange / "ready.json"
        limit = time.monotonic() + READY_LIMIT_S
        while self.alive() and not ready.exists():
            if time.monotonic() > limit:
                raise BrokenStack(
                    f"it did not get through `import torch` in {READY_LIMIT_S:.0f} s: {self.last_words()}"
                )
            time.sleep(POLL_S)
        if not ready.exists():
            raise BrokenStack(f"it ended before torch was imported: {self.last_words()}")
        facts = events.load(str(ready))
        if "broken" in facts:
            raise BrokenStack(facts["broken"])
        return facts

    def submit(self, job: Json) -> Job:
        stem = self.exchange / f"job-{self._jobs}"
        self._jobs += 1
        events.publish(f"{stem}.json", job)
        return Job(self, stem.with_suffix(".out"))

    def stop(self) -> None:
        with interrupts.deferred():
            self.started = None
            self._cleanup.close()
