"""Runs the user's own command once in one stack, under the watcher. `watch` and workloads both do it so."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from stackproof.accelerators.nvidia import Gpu
from stackproof.diagnose.logs import Reader
from stackproof.run import messages
from stackproof.run.supervisor_client import SupervisorClient
from stackproof.runtimes import mounts
from stackproof.runtimes.interface import Runtime
from stackproof.stacks.spec import Stack
from stackproof.store import Note, Prepared, StackFacts, Trial
from stackproof.store.writer import RunWriter
from stackproof_suites.protocol import Evidence, LogCause, Outcome, WatchJob, WatchNote, WatchReport

POLL_S = 0.05
LONGEST_LINE = 1 << 16
Variables = dict[str, str | None]  # None unsets one
# Given the exchange folder, it puts files there before the job begins, and takes files from there after its end.
Carrying = Callable[[Path], AbstractContextManager[None]]


class Lines:
    """The job's output, in whole lines so that no secret is cut in two before it is masked."""

    def __init__(self, read_output: Callable[[], bytes]) -> None:
        self._read_output = read_output
        self._pending = b""

    def _take_whole_lines(self) -> bytes:
        end = max(self._pending.rfind(b"\n"), self._pending.rfind(b"\r")) + 1
        if not end and len(self._pending) > LONGEST_LINE:
            end = self._pending.rfind(b" ") + 1 or len(self._pending)
        lines = self._pending[:end]
        self._pending = self._pending[end:]
        return lines

    def read(self, last: bool = False) -> Iterator[str]:
        """Yield what has come, for at most a second. With `last`, yield an unfinished line too."""
        until = time.monotonic() + 1
        while time.monotonic() < until:
            data = self._read_output()
            if not data:
                break
            self._pending += data
            lines = self._take_whole_lines()
            if lines:
                yield re.sub(r"\r\n?", "\n", lines.decode(errors="replace")).removesuffix("\n")
        if last and self._pending:
            yield self._pending.decode(errors="replace")
            self._pending = b""


class UserJob:
    """One launch of the user's command in one stack. `topic` names the log that takes its output."""

    def __init__(
        self, runtime: Runtime, stack: Stack, prepared: Prepared, gpus: Sequence[Gpu], writer: RunWriter, topic: str
    ) -> None:
        self._runtime = runtime
        self._stack = stack
        self._prepared = prepared
        self._gpus = gpus
        self._writer = writer
        self._topic = topic
        self.log = writer.log_path(stack.name, topic)
        self._log_offset = self.log.stat().st_size if self.log.exists() else 0

    def folder(self, on_host: str) -> str | None:
        """Return where the job starts, or None in a container that lacks the folder, as its image may hold the job."""
        if self._runtime.in_container(self._stack):
            return mounts.inside(self._runtime.config.container.mounts, Path(on_host))
        return on_host

    def variables(self, for_this_host: Variables) -> Variables:
        """Return the job's variables. Those `for_this_host` apply only where the job is a plain process here."""
        env = {} if self._runtime.in_container(self._stack) or self._runtime.nodes else dict(for_this_host)
        if not self._stack.spec:  # the current environment, exactly as it is
            env |= {name: os.environ.get(name) for name in ("PATH", "VIRTUAL_ENV", "PYTHONHOME")}
        return {**env, **self._stack.env}

    def run(
        self,
        job: WatchJob,
        on_output: Callable[[str, float], None],
        on_answer: Callable[[WatchReport | WatchNote], None],
        carrying: Carrying | None = None,
    ) -> None:
        """Follow the job to its end. `on_output` gets whole lines, and the seconds since the job was started."""
        name = self._stack.name
        with ExitStack() as cleanup:
            supervisor = SupervisorClient(
                self._runtime, self._stack, self._prepared, self._gpus, watch=True, protect=bool(job.workload)
            )
            cleanup.callback(supervisor.stop)
            supervisor.start()
            if supervisor.started and not self._writer.run.facts[name].network:
                self._writer.add(StackFacts(stack=name, network=supervisor.started.network))
            supervisor.wait_until_ready()
            for text in supervisor.notes:
                if text not in self._writer.run.notes:
                    self._writer.add(Note(text=text))
            if carrying:
                cleanup.enter_context(carrying(supervisor.exchange_folder))
            lines = Lines(supervisor.read_output)
            running = supervisor.submit_watch(job)
            began = time.monotonic()
            while not running.over:
                time.sleep(POLL_S)
                answers = running.poll()
                for text in lines.read(last=bool(answers) or running.over):
                    self._writer.log(name, self._topic, text)
                    on_output(text, time.monotonic() - began)
                    running.heard()
                for answer in answers:
                    is_note = "note" in answer
                    on_answer(
                        messages.validate(WatchNote, answer) if is_note else messages.validate(WatchReport, answer)
                    )

    def _log_causes(self) -> list[LogCause]:
        """Read the causes from the whole log. The evidence keeps only its end, and a cause is often at its start."""
        if not self.log.exists():
            return []
        reader = Reader()
        with self.log.open("rb") as stream:
            stream.seek(self._log_offset)
            reader.read(stream, "" if self._log_offset else self.log.name)  # line numbers count from the offset
        return [cause.as_log_cause() for cause in reader.causes()]

    def trial(self, check: str, report: WatchReport) -> Trial:
        trial = Trial(
            stack=self._stack.name,
            check=check,
            launcher="command",
            outcome=Outcome.OK,
            ranks=report.ranks,
            nodes=max(len(self._runtime.nodes), 1),
            notes=report.notes,
            evidence=Evidence(used_nccl=report.used_nccl),
        )
        if report.failure:
            trial = messages.with_failure(trial, report.failure)
            trial.evidence = trial.evidence._replace(log_causes=self._log_causes())
        return trial
