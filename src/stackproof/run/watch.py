"""Runs the user's own job in each stack in turn, under the watcher."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stackproof.accelerators.nvidia import Gpu
from stackproof.errors import BrokenStack, HarnessFault
from stackproof.run.ending import recording_the_end
from stackproof.run.preparation import Preparer
from stackproof.run.user_job import UserJob, Variables
from stackproof.runtimes.interface import IN_PLACE
from stackproof.stacks.spec import Stack
from stackproof.store import Fault, Note, Prepared, Recovery, StackFacts
from stackproof.store.writer import RunWriter
from stackproof.system.progress import Progress
from stackproof_suites.protocol import ENDING_LINE, Outcome, WatchJob, WatchNote, WatchReport

CHECK = "watch/command"


@dataclass(frozen=True)
class WatchedJob:
    """The user's command, and how to watch it."""

    command: list[str]
    stall_s: float
    for_s: float | None
    kill: bool
    gpus: Sequence[Gpu]
    host_env: Variables  # for stacks that are processes of this host


class Relay:
    """Shows the job's output until the watcher ends the job. A launcher answers that with a long traceback."""

    def __init__(self, progress: Progress, log: Path) -> None:
        self._progress = progress
        self._log = log
        self._ending = False

    def show(self, text: str) -> None:
        if self._ending:
            return
        lines = text.split("\n")
        if ENDING_LINE in lines:
            self._ending = True
            lines[lines.index(ENDING_LINE) :] = [f"{ENDING_LINE} The rest of its output is in {self._log}"]
        self._progress.relay("\n".join(lines))


class Watch:
    def __init__(
        self, job: WatchedJob, preparer: Preparer, writer: RunWriter, progress: Progress, on_stall: Callable[[], None]
    ) -> None:
        self._job = job
        self._preparer = preparer
        self._runtime = preparer.runtime
        self._writer = writer
        self._progress = progress
        self._on_stall = on_stall

    def _record(self, name: str, job: UserJob, answer: WatchReport | WatchNote) -> None:
        if isinstance(answer, WatchNote):
            self._writer.add(Note(text=f"{name}: {answer.note}"))
            if answer.recovered_after_s is not None:
                self._writer.add(Recovery(stack=name, check=CHECK, after_s=answer.recovered_after_s))
            return
        trial = job.trial(CHECK, answer)
        self._writer.add(StackFacts(stack=name, observed=answer.observed))
        self._writer.add(trial)
        if trial.outcome is Outcome.HANG and not self._job.kill:
            self._on_stall()

    def _follow(self, stack: Stack, prepared: Prepared) -> None:
        wanted = self._job
        job = UserJob(self._runtime, stack, prepared, wanted.gpus, self._writer, "job")
        env = job.variables(wanted.host_env)
        message = WatchJob(wanted.command, env, job.folder(os.getcwd()), wanted.stall_s, wanted.for_s, wanted.kill)
        relay = Relay(self._progress, job.log)
        job.run(message, lambda text, _: relay.show(text), functools.partial(self._record, stack.name, job))

    def _run(self, stack: Stack) -> None:
        try:
            prepared = Prepared(runtime=IN_PLACE, target=stack.ref)
            if stack.spec:
                with self._progress.live():
                    prepared = self._preparer.prepare_and_record(stack, self._writer)
            self._progress.say(f"Watching the job in {stack.name}.", "bold")
            self._follow(stack, prepared)
        except BrokenStack as error:
            self._writer.add(StackFacts(stack=stack.name, broken=str(error)))
        except HarnessFault as fault:
            self._writer.add(Fault(stack=stack.name, reason=str(fault)))

    def run(self, stacks: Sequence[Stack]) -> None:
        self._writer.outlast_the_disk()  # the user's job must not end for want of room for our records
        with recording_the_end(self._writer):
            for stack in stacks:
                self._run(stack)
