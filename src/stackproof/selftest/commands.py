"""Runs stackproof's own commands for one step of the self-test, each in a process that ends by the step's deadline."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stackproof.accelerators.nvidia import Gpu
from stackproof.report.summary import Summary
from stackproof.stacks.spec import Stack
from stackproof.system import children, interrupts, paths
from stackproof_suites.system import network

CLEAN_UP_S = 60  # for a command that is told to end, to remove its ranks and containers
POLL_S = 0.2
OUTPUT = "output.txt"


class StepFailed(Exception):
    """A failure after which a step cannot go on."""


@dataclass(frozen=True)
class Subject:
    """What is tested."""

    stack: Stack
    spec: str  # as it was typed, so with any secret that it has
    gpus: Sequence[Gpu]
    stack_options: Sequence[str]  # such as --runtime, for every command that starts the stack
    allow_busy: bool


def _end(process: subprocess.Popen[bytes]) -> None:
    with interrupts.deferred():
        process.terminate()
        try:
            process.wait(CLEAN_UP_S)
        except subprocess.TimeoutExpired:
            children.stop(process)


class Commands:
    def __init__(self, subject: Subject, folder: Path, limit_s: float) -> None:
        self.subject = subject
        self.folder = folder
        self._limit_s = limit_s
        self._deadline = time.monotonic() + limit_s
        folder.mkdir()

    @property
    def output(self) -> str:
        """Return all that the step's commands have printed so far."""
        return (self.folder / OUTPUT).read_text(encoding="utf-8", errors="replace")

    @property
    def gpu_options(self) -> list[str]:
        return ["--device", "cuda", "--gpus", ",".join(str(gpu.index) for gpu in self.subject.gpus)]

    @contextlib.contextmanager
    def started(self, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        """Run a command while the block runs. Its JSON goes to a file that is named after the command."""
        name, *rest = arguments
        results = ["--results", str(self.folder / "results")]
        reports = ["--reports", str(self.folder / "reports")]
        folder_options = {"doctor": [], "build": results}.get(name, results + reports)
        command = [sys.executable, "-m", "stackproof", name, "--json", *folder_options, *rest]
        with open(self.folder / f"{name}.json", "wb") as document, open(self.folder / OUTPUT, "ab") as output:
            process = children.start(command, dict(os.environ), output, dies_with_us=True, document=document)
        try:
            yield process
        finally:
            _end(process)

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if time.monotonic() > self._deadline:
                raise StepFailed(f"it did not end within {self._limit_s:.0f} s")
            time.sleep(POLL_S)

    def run(self, *arguments: str) -> str:
        """Run a command to its end, and give its JSON."""
        with self.started(*arguments) as process:
            self.wait_until(lambda: process.poll() is not None)
        document = (self.folder / f"{arguments[0]}.json").read_text(encoding="utf-8")
        if not document:
            raise StepFailed(f"`{arguments[0]}` ended with status {process.returncode}: {self.last_line}")
        return document

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2]

    def matrix(self, *arguments: str, env: str = "") -> Summary:
        """Run one trial of each check. `env` is a variable for the stack."""
        subject = self.subject
        spec = f"{subject.spec},env.{env}" if env else subject.spec
        options = [*subject.stack_options, *self.gpu_options]
        if subject.allow_busy:
            options.append("--allow-busy")
        once = ["--profile", "quick", "--trials", "1", "--experiment-budget", "0"]
        return Summary.model_validate_json(self.run("matrix", spec, *options, *once, *arguments))

    @property
    def job_file(self) -> Path:
        return self.folder / "job" / "selftest_job.py"

    def job(self, mode: str) -> tuple[list[str], list[str]]:
        """Return the option that gives a container the job's file, and the job's command."""
        self.job_file.parent.mkdir()
        shutil.copy(paths.IMAGES / self.job_file.name, self.job_file)
        with contextlib.ExitStack() as held:
            (port,) = network.reserve(1, held)
        stack = self.subject.stack
        launcher = [stack.ref, "-m", "torch.distributed.run"] if stack.kind == "python" else ["torchrun"]
        ranks = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
        return ["--mount", f"{self.job_file.parent}:ro"], [*launcher, *ranks, str(self.job_file), mode]

    def watching_a_stall(self, stall_s: int) -> list[str]:
        """Return the arguments that run the job which stalls under `watch`."""
        mount, command = self.job("stall")
        options = [*self.subject.stack_options, *self.gpu_options, *mount, "--stall", str(stall_s)]
        return ["watch", self.subject.spec, *options, "--", *command]
