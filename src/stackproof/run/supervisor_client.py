"""One stack's supervisor, and the folder through which the host talks to it."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import stackproof_suites
from stackproof.accelerators.nvidia import Gpu
from stackproof.errors import BrokenStack, Halted, HarnessFault
from stackproof.runtimes.interface import Runtime, Started
from stackproof.stacks.spec import Stack
from stackproof.store import Json, Prepared
from stackproof.system import interrupts
from stackproof_suites.evidence import snapshot
from stackproof_suites.harness import events

POLL_S = 0.01
READY_LIMIT_S = 300.0
# A runner reports every few seconds, whatever its ranks do, and pauses only to take evidence and to kill.
SILENCE_LIMIT_S = 90.0
FULL_BYTES = 1 << 20


def _py_spy() -> str | None:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


class Job:
    def __init__(self, supervisor: "SupervisorClient", path: Path) -> None:
        self.over = False
        self._supervisor = supervisor
        self._path = path
        self._tail = events.Tail(str(path))
        self._heard_at = time.monotonic()

    def heard(self) -> None:
        self._heard_at = time.monotonic()

    def poll(self) -> list[Json]:
        """The launches that have ended since the last call."""
        alive = self._supervisor.alive()
        messages = [json.loads(line) for line in self._tail.lines()]
        for message in messages:
            self.heard()
            if message["kind"] == "over":
                self.over = True
                self._path.unlink()
                if message["code"]:
                    raise self._supervisor.lost(
                        f"the runner ended with status {message['code']}: {self._supervisor.last_words()}"
                    )
        if not messages and not self.over:
            if not alive:
                raise self._supervisor.lost(f"the supervisor died: {self._supervisor.last_words()}")
            if time.monotonic() - self._heard_at > SILENCE_LIMIT_S:
                raise self._supervisor.lost(f"the supervisor said nothing for {SILENCE_LIMIT_S:.0f} s")
        return [message for message in messages if message["kind"] == "launch"]


class SupervisorClient:
    def __init__(
        self, runtime: Runtime, stack: Stack, prepared: Prepared, gpus: Sequence[Gpu], settings: Json | None = None
    ) -> None:
        self._arguments = (runtime, stack, prepared, gpus)
        self._settings = settings or {}
        self._cleanup = ExitStack()
        self.nodes = runtime.nodes
        self.started: Started | None = None
        self.output = ""

    def start(self) -> None:
        runtime, stack, prepared, gpus = self._arguments
        with interrupts.deferred():
            # Private outside and open inside, because the image chooses the user that it runs as.
            private = Path(tempfile.mkdtemp(prefix="stackproof-", dir=runtime.exchanges))
            self._cleanup.callback(shutil.rmtree, private, ignore_errors=True)
            self.exchange, self._log = private / "exchange", private / "output.log"
            self._cleanup.callback(self._keep_output)
            self._fill_exchange("cuda" if gpus else "cpu")
            lifeline = self._cleanup.enter_context((self.exchange / "lifeline").open())
            with contextlib.suppress(OSError):  # a shared file system may have no locks, and srun needs none
                fcntl.flock(lifeline, fcntl.LOCK_EX)
            self._jobs = [0] * max(len(self.nodes), 1)
            self.started = runtime.start(stack, prepared, self.exchange, gpus, self._log)
            self._cleanup.callback(self.started.stop)

    def _fill_exchange(self, device: str) -> None:
        suites = Path(stackproof_suites.__file__).parent
        shutil.copytree(suites, self.exchange / suites.name, ignore=shutil.ignore_patterns("__pycache__"))
        if py_spy := _py_spy():
            shutil.copy(py_spy, self.exchange / "py-spy")
        (self.exchange / "lifeline").touch()
        for node in range(1, len(self.nodes)):
            os.mkdir(events.mailbox(str(self.exchange), node))
        settings = {"device": device, "trains": False, "nodes": [node.name for node in self.nodes]}
        settings |= {"private": str(self.exchange.parent)}
        events.publish(str(self.exchange / "settings.json"), settings | self._settings)
        for path in self.exchange.rglob("*"):
            path.chmod(0o755)
        # Made here so that we may delete the bytecode that another user writes into them.
        for package in self.exchange.rglob("__init__.py"):
            (package.parent / "__pycache__").mkdir()
            (package.parent / "__pycache__").chmod(0o777)
        self.exchange.chmod(0o777)

    def _read_log(self) -> str:
        return snapshot.tail(str(self._log))

    def _keep_output(self) -> None:
        self.output += self._read_log()

    def last_words(self) -> str:
        return " / ".join(line.strip() for line in self._read_log().strip().splitlines()[-3:])[-600:] or "no output"

    def alive(self) -> bool:
        return bool(self.started and self.started.alive())

    def lost(self, text: str, kind: type[Exception] = HarnessFault) -> Exception:
        """What to raise when a supervisor fails, which may be only a sign of worse."""
        if shutil.disk_usage(self.exchange).free < FULL_BYTES:
            return Halted(f"The disk under {self.exchange.parents[1]} is full")
        trouble = self._arguments[0].trouble()
        return Halted(trouble) if trouble else kind(text)

    def wait_until_ready(self) -> Json:
        """The first node's facts, with every node's under `nodes`."""
        ready = [os.path.join(events.mailbox(str(self.exchange), n), "ready.json") for n in range(len(self._jobs))]
        limit, waiting = time.monotonic() + READY_LIMIT_S * (2 if self.nodes else 1), ready
        while True:
            alive = self.alive()
            if not (waiting := [path for path in waiting if not events.exists(path)]):
                break
            if not alive:
                raise self.lost(f"it ended before torch was imported: {self.last_words()}", BrokenStack)
            if time.monotonic() > limit:
                raise self.lost(f"it did not get through `import torch` in time: {self.last_words()}", BrokenStack)
            time.sleep(POLL_S * len(ready))
        facts = list(map(events.load, ready))
        by_node = dict(zip((node.name for node in self.nodes), facts, strict=False))
        if broken := next((each["broken"] for each in facts if "broken" in each), None):
            only = [name for name, each in by_node.items() if "broken" in each]
            raise BrokenStack(
                f"on node {', '.join(only)} and not on the others, {broken}" if len(only) < len(by_node) else broken
            )
        return facts[0] | {"nodes": by_node, "can_fork": all(each.get("can_fork") for each in facts)}

    def submit(self, job: Json, nodes: Sequence[int] = (0,)) -> Job:
        """Each of the nodes gets the job, and the first of them answers."""
        stems = [Path(events.mailbox(str(self.exchange), node), f"job-{self._jobs[node]}") for node in nodes]
        team: Json = {}
        if self.nodes:
            leader = self.nodes[nodes[0]]
            team = {"names": [self.nodes[node].name for node in nodes], "token": secrets.token_hex(16)}
            team |= {"address": leader.address, "hostname": leader.hostname, "meeting": f"{stems[0]}.meet"}
        out = stems[0].with_suffix(".out")
        out.touch()
        out.chmod(0o666)
        for place, (node, stem) in enumerate(zip(nodes, stems, strict=True)):
            self._jobs[node] += 1
            events.publish(f"{stem}.json", job | {"team": team and team | {"node": place}})
        return Job(self, out)

    def stop(self) -> None:
        with interrupts.deferred():
            self.started = None
            self._cleanup.close()
