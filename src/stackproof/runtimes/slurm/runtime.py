"""Prepares each stack on the shared file system, and starts one supervisor for it on each node."""

import contextlib
import os
import platform
import shlex
import signal
import subprocess
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from stackproof.config import Config
from stackproof.errors import BrokenStack, Halted, HarnessFault, UsageError
from stackproof.runtimes.any_container import INFINIBAND, SCRIPT, Entrypoints, write_script
from stackproof.runtimes.docker.runtime import DockerRuntime, NoEngine
from stackproof.runtimes.interface import (
    Hardware,
    HardwareRequest,
    Log,
    Need,
    Node,
    Runtime,
    Started,
    StartRequest,
)
from stackproof.runtimes.slurm import allocation, engines, node_probe
from stackproof.runtimes.slurm.allocation import Allocation
from stackproof.runtimes.slurm.engines import Engine, Launch
from stackproof.runtimes.slurm.image_files import ImageFiles
from stackproof.runtimes.venv.runtime import VenvRuntime, host_environment
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared
from stackproof.system import children, debug, interrupts, paths
from stackproof.system.progress import Progress
from stackproof.transport.shared_folder import SharedFolder, supervise_arguments
from stackproof_suites.system.procs import KILL_LIMIT_S


def _on_node_script(nodes: Sequence[Node]) -> str:
    """srun gives every node the same command. This script runs it with the node's own index added."""
    cases = [f'{shlex.quote(node.name)}) exec "$@" --node-index={index};;' for index, node in enumerate(nodes)]
    unknown = '*) echo "$SLURMD_NODENAME is not a node of this run"; exit 1;;'
    return "\n".join(['case "$SLURMD_NODENAME" in', *cases, unknown, "esac", ""])


class SlurmRuntime(Runtime):
    name = "slurm"
    has_queue = True

    def __init__(self, config: Config, throwaway: bool = False) -> None:
        super().__init__(config, throwaway)
        self._allocation = Allocation(config.slurm)
        self._exchanges = paths.cache() / "exchanges"
        self._has_infiniband = False
        self._docker: DockerRuntime | None = None
        self._engines = engines.available(config)
        self._venv = VenvRuntime(config)
        self._files = ImageFiles(None)
        self._machine = platform.machine()  # of the nodes
        self._in_images: list[tuple[Stack, Engine]] = []
        self._container_names: dict[str, str] = {}  # by stack
        self._entrypoints = Entrypoints(config.container)  # by stack

    def check_command(self, command: str) -> None:
        if command != "matrix":
            raise UsageError("Only `matrix` runs on Slurm. Run this command on a node, with --runtime docker or venv.")

    def find_hardware(self, device: str, gpus: str | None) -> Hardware:
        if gpus:
            raise UsageError("Slurm chooses the GPUs. Leave out --gpus, and say how many with --gpus-per-node.")
        return Hardware(node_probe.expected_gpus(self.config.slurm, device), self._allocation.count, remote=True)

    def place(self, stacks: Sequence[Stack], locked: Mapping[str, Prepared]) -> str:
        if self.config.slurm.container != "venv" and any(stack.kind != "python" for stack in stacks):
            with contextlib.suppress(NoEngine):
                self._docker = DockerRuntime(self.config)
        self._files = ImageFiles(self._docker)
        used = [self.engine(stack) for stack in stacks]
        self._in_images = [(stack, engine) for stack, engine in zip(stacks, used, strict=True) if engine]
        ways = {engine.name if engine else "interpreters on the shared file system" for engine in used}
        return f"Slurm, on {self._allocation.count} nodes, through {' and '.join(sorted(ways))}."

    def check_tools(self) -> None:
        allocation.require_slurm()
        engines.require(self.config.slurm.container)
        for stack, engine in self._in_images:
            self._files.check_tools(stack, engine)

    def _remove_containers(self) -> None:
        for stack, engine in self._in_images:
            name = self._container_names.get(stack.name)
            if name and (command := engine.removal(name, str(self._allocation.job))):
                with interrupts.deferred(), contextlib.suppress(HarnessFault):  # the job may be over
                    allocation.query(*self._allocation.srun("stackproof-removal"), *command)

    @contextlib.contextmanager
    def acquire(self, request: HardwareRequest, progress: Progress) -> Iterator[Hardware]:
        with contextlib.ExitStack() as held:
            with progress.live():
                held.enter_context(self._allocation.held(request.seconds, progress))
                found = node_probe.probe(self._allocation, self._exchanges, request.device)
            self._has_infiniband = found.has_infiniband
            self._machine = found.machine
            held.callback(self._remove_containers)
            yield Hardware(found.gpus, len(self.nodes), remote=True)

    @property
    def nodes(self) -> Sequence[Node]:
        return self._allocation.nodes

    def trouble(self, stack: Stack) -> str | None:
        return self._allocation.trouble()

    def engine(self, stack: Stack) -> Engine | None:
        """None for a stack that runs as processes of the node."""
        if stack.kind == "own":
            raise UsageError("A standalone image runs on one host. Give Slurm its stack from the login node instead.")
        if stack.is_derived and not self._docker:
            raise UsageError(
                f"Building {stack.name} needs Docker here. Build it elsewhere with "
                "`stackproof build --tag TAG --push`, and name it as image:TAG."
            )
        if stack.kind == "python" or (stack.kind == "built" and not (self._engines and self._docker)):
            if stack.kind == "built" and self.config.slurm.container not in ("auto", "venv"):
                raise UsageError(f"Building an image for {stack.name} needs Docker here. Pass --container venv.")
            return None
        usable = [each for each in self._engines if each.suffix == ".sif" or not stack.ref.endswith(".sif")]
        if not usable:
            needed = "Apptainer" if stack.ref.endswith(".sif") else "pyxis or Apptainer"
            raise UsageError(f"{stack.name} is an image and needs {needed}. Load its module, or leave that stack out.")
        return usable[0]

    def needs(self, stack: Stack, lock: Prepared | None = None) -> list[Need]:
        engine = self.engine(stack)
        return self._files.needs(stack, engine) if engine else self._venv.needs(stack)

    def prepare(self, stack: Stack, log: Log, lock: Prepared | None = None) -> Prepared:
        engine = self.engine(stack)
        return self._files.prepare(stack, engine, log) if engine else self._venv.prepare(stack, log)

    def _mounts(self) -> list[str]:
        devices = list(self.config.container.devices)
        if self._has_infiniband:
            devices.append(INFINIBAND)
        # Every exchange folder, since under pyxis a stack's later steps join the container of its first.
        mounts = [f"{self._exchanges}:{self._exchanges}", *self.config.container.mounts]
        return mounts + [device if ":" in device else f"{device}:{device}" for device in dict.fromkeys(devices)]

    def _step(
        self, stack: Stack, target: str, exchange: Path, gpus: bool, name: str
    ) -> tuple[list[str], dict[str, str]]:
        """The srun command that starts a stack's supervisors, and its environment."""
        srun = self._allocation.srun(name)
        env = allocation.environment()
        on_node = f"{exchange}/on-node.sh"
        engine = self.engine(stack)
        if not engine:
            command = [*srun, "/bin/sh", on_node, target, *supervise_arguments(exchange)]
            return command, host_environment(env, stack, target) | stack.env
        # Both engines pass the host's variables in, where these would hide the image's own Python.
        env = {k: v for k, v in env.items() if not k.startswith(("PYTHON", "VIRTUAL_ENV", "CONDA", "LD_PRELOAD"))}
        entrypoint = self._entrypoints.override(stack.name)
        launch = Launch(
            image=target,
            name=self._container_names.setdefault(stack.name, name),
            mounts=self._mounts(),
            env={"PYTHONNOUSERSITE": "1"} | stack.env,
            gpus=gpus,
            entrypoint=entrypoint is None,
        )
        wrapped = engine.wrap(launch)
        inside = ["sh", on_node, "sh", f"{exchange}/{SCRIPT}", *supervise_arguments(exchange)]
        return [*srun, *wrapped.arguments, *(entrypoint or []), *inside], env | wrapped.env

    def preview(self, stacks: Sequence[Stack], request: HardwareRequest) -> list[list[str]]:
        conversions = []
        steps = []
        for stack in stacks:
            engine = self.engine(stack)
            try:
                target = self._files.file(stack, engine) if engine else self._venv.interpreter(stack)
            except BrokenStack:
                continue
            if engine:
                conversions += self._files.preview(stack, engine)
            with_gpus = bool(request.expected.gpus)
            command, _ = self._step(stack, str(target), self._exchanges / "EXCHANGE", with_gpus, "stackproof-STEP")
            steps.append(command)
        if self._allocation.inside:
            return [*conversions, *steps]
        return [*conversions, self._allocation.salloc(request.seconds), *steps]

    def _target(self, request: StartRequest) -> str:
        """What the nodes run. That which was made here suits only nodes with this kind of CPU."""
        stack = request.stack
        if self._machine == platform.machine() or stack.kind == "python" or stack.is_file:
            return request.prepared.target
        engine = self.engine(stack)
        fetched = engine and self._files.on_nodes(stack, engine)
        if not fetched:
            raise Halted(
                f"The nodes are {self._machine}, and {stack.name} was made for this {platform.machine()} host. "
                "Run stackproof inside an allocation, on one of the nodes"
            )
        return fetched

    def _stop(self, process: subprocess.Popen[bytes], step: str) -> None:
        if process.stdin:
            process.stdin.close()
        try:
            process.wait(3 if process.poll() is None and self._allocation.trouble() else KILL_LIMIT_S + 10)
        except subprocess.TimeoutExpired:
            self._allocation.cancel_step(step)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def start(self, request: StartRequest, cleanup: contextlib.ExitStack) -> Started:
        # srun turns SIGTERM into SIGKILL, so the supervisors are told to end by the end of their input.
        folder = SharedFolder(request.setup, cleanup, self._exchanges, lifeline="input")
        has_run = write_script(folder.path)
        (folder.path / "on-node.sh").write_text(_on_node_script(self.nodes))
        step = f"stackproof-{uuid.uuid4().hex[:12]}"
        command, env = self._step(request.stack, self._target(request), folder.path, bool(request.gpus), step)
        debug.command(command)
        with open(folder.log_path, "ab") as out:
            process = children.start(command, env, out, lifeline=True)
        cleanup.callback(self._stop, process, step)
        started = Started(folder, alive=lambda: process.poll() is None)
        if self.engine(request.stack):
            started.is_inside = has_run
            # No limit, since a node may take minutes to unpack an image.
            started.entrypoint = self._entrypoints.to_check(request.stack.name, has_run, limit_s=None)
        return started
