"""Runs the user's own job in each stack in turn, under the watcher."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from stackproof.accelerators.nvidia import Gpu
from stackproof.diagnose.logs import Reader
from stackproof.errors import BrokenStack, Halted, HarnessFault
from stackproof.run.matrix import prepare_and_log
from stackproof.run.supervisor_client import SupervisorClient
from stackproof.runtimes.choose import RuntimeSelection
from stackproof.stacks.spec import Stack
from stackproof.store import End, Fault, Json, Note, Prepared, StackFacts, Trial
from stackproof.store.writer import RunWriter
from stackproof.system.progress import Progress

CHECK = "watch/command"
POLL_S = 0.05
LONGEST_LINE = 1 << 16


@dataclass
class Order:
    command: list[str]
    stall_s: float
    for_s: float | None
    kill: bool
    gpus: list[Gpu]
    # For stacks that are processes of this host; None unsets a variable.
    host_env: dict[str, str | None] = field(default_factory=dict)


def _inside(mounts: list[str]) -> str | None:
    """Where a container has the present folder, if it has it."""
    for source, target, *_ in (mount.split(":") for mount in mounts):
        if Path.cwd().is_relative_to(source):
            return str(target / Path.cwd().relative_to(source))
    return None


class Lines:
    """The job's output, in whole lines so that no secret is cut in two before it is masked."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        os.mkfifo(path)
        path.chmod(0o666)
        self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        cleanup.callback(os.close, self._pipe)
        self._pending = b""

    def read(self, last: bool = False) -> Iterator[str]:
        until = time.monotonic() + 1
        while time.monotonic() < until:
            try:
                self._pending += os.read(self._pipe, 1 << 20)
            except BlockingIOError:
                break
            whole = len(self._pending) > LONGEST_LINE
            cut = max(self._pending.rfind(b"\n"), self._pending.rfind(b"\r")) + 1 or whole * len(self._pending)
            text, self._pending = self._pending[:cut], self._pending[cut:]
            yield from [re.sub(r"\r\n?", "\n", text.decode(errors="replace")).removesuffix("\n")] * bool(text)
        if last and self._pending:
            yield self._pending.decode(errors="replace")
            self._pending = b""


class Watch:
    def __init__(
        self,
        order: Order,
        choice: RuntimeSelection,
        writer: RunWriter,
        progress: Progress,
        on_stall: Callable[[], None],
    ) -> None:
        self._order = order
        self._choice = choice
        self._writer = writer
        self._progress = progress
        self._on_stall = on_stall

    def _job(self, stack: Stack, contained: bool) -> Json:
        order = self._order
        env = {} if contained else dict(order.host_env)
        if not stack.spec:  # the current environment, exactly as it is
            env |= {name: os.environ.get(name) for name in ("PATH", "VIRTUAL_ENV", "PYTHONHOME")}
        cwd = _inside(self._choice.container.mounts) if contained else os.getcwd()
        job = {"command": order.command, "stall_s": order.stall_s, "for_s": order.for_s, "kill": order.kill}
        return job | {"env": env | stack.env, "cwd": cwd}

    def _record(self, name: str, message: Json) -> None:
        if "note" in message:
            self._writer.add(Note(text=f"{name}: {message['note']}"))
            return
        trial, log = message["trial"], self._writer.log_path(name, "job")
        if trial["outcome"] != "ok" and log.exists():
            # The evidence keeps only the end of the output, and the cause is often at its start.
            reader = Reader()
            with log.open("rb") as stream:
                reader.read(stream, log.name)
            trial["evidence"]["log_causes"] = [cause.as_json() for cause in reader.causes()]
        self._writer.add(StackFacts(stack=name, observed=message["observed"]))
        self._writer.add(Trial(stack=name, check=CHECK, launcher="command", **trial))
        if trial["outcome"] == "hang" and not self._order.kill:
            self._on_stall()

    def _follow(self, stack: Stack, prepared: Prepared) -> None:
        with ExitStack() as cleanup:
            supervisor = SupervisorClient(
                self._choice.runtimes[stack.name], stack, prepared, self._order.gpus, {"watch": True}
            )
            cleanup.callback(supervisor.stop)
            supervisor.start()
            self._writer.add(StackFacts(stack=stack.name, network="host"))
            supervisor.wait_until_ready()
            lines = Lines(supervisor.exchange / "output", cleanup)
            job = supervisor.submit(self._job(stack, prepared.runtime == "docker"))
            while not job.over:
                time.sleep(POLL_S)
                messages = job.poll()
                for text in lines.read(last=bool(messages) or job.over):
                    self._writer.log(stack.name, "job", text)
                    self._progress.relay(text)
                    job.heard()
                for message in messages:
                    self._record(stack.name, message)

    def _run(self, stack: Stack) -> None:
        try:
            prepared = Prepared(runtime="in place", target=stack.ref)
            if stack.spec:
                with self._progress.live():
                    prepared = prepare_and_log(stack, self._choice, self._writer, self._progress)
            self._progress.say(f"Watching the job in {stack.name}.", "bold")
            self._follow(stack, prepared)
        except BrokenStack as error:
            self._writer.add(StackFacts(stack=stack.name, broken=str(error)))
        except HarnessFault as fault:
            self._writer.add(Fault(stack=stack.name, reason=str(fault)))

    def run(self, stacks: list[Stack]) -> None:
        began = time.monotonic()
        try:
            for stack in stacks:
                self._run(stack)
        except KeyboardInterrupt:
            self._writer.add(Fault(reason="the run was interrupted"))
        except Halted as error:
            self._writer.add(Fault(reason=str(error)))
        self._writer.add(End(seconds=round(time.monotonic() - began, 1)))
