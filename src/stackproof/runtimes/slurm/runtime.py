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
from stackproof.runtimes.slurm.engines import Apptainer, Engine, ImageStart
from stackproof.runtimes.slurm.image_files import ImageFiles
from stackproof.runtimes.venv.runtime import VenvRuntime, host_environment
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared
from stackproof.system import children, debug, interrupts, paths
from stackproof.system.progress import Progress
from stackproof.transport.shared_folder import SharedFolder, supervise_arguments
from stackproof_suites.system.procs import KILL_LIMIT_S

# Both engines pass the host's variables into a container, where these would hide the image's own Python.
_HOST_PYTHON_VARIABLES = ("PYTHON", "VIRTUAL_ENV", "CONDA", "LD_PRELOAD")


def _on_node_script(nodes: Sequence[Node]) -> str:
    """Return a script that runs its arguments with the node's index added, as srun gives all nodes one command."""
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
        self._nodes_machine = platform.machine()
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
        self._in_images = []
        ways = set()
        for stack in stacks:
            if engine := self._engine_for(stack):
                self._in_images.append((stack, engine))
                ways.add(engine.name)
            else:
                ways.add("interpreters on the shared file system")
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
        with contextlib.ExitStack() as cleanup:
            with progress.live():
                cleanup.enter_context(self._allocation.held(request.seconds, progress))
                facts = node_probe.probe(self._allocation, self._exchanges, request.device)
            self._has_infiniband = facts.has_infiniband
            self._nodes_machine = facts.machine
            cleanup.callback(self._remove_containers)
            yield Hardware(facts.gpus, len(self.nodes), remote=True)

    @property
    def nodes(self) -> Sequence[Node]:
        return self._allocation.nodes

    def trouble(self, stack: Stack) -> str | None:
        return self._allocation.trouble()

    def _engine_for(self, stack: Stack) -> Engine | None:
        """Return the container engine that runs a stack, or None if the stack runs as plain processes."""
        if stack.kind == "own":
            raise UsageError("A standalone image runs on one host. Give Slurm its stack from the login node instead.")
        if stack.is_derived and not self._docker:
            raise UsageError(
                f"Building {stack.name} needs Docker here. Build it elsewhere with "
                "`stackproof build --tag TAG --push`, and name it as image:TAG."
            )
        if stack.kind == "python":
            return None
        can_make_images = bool(self._docker and self._engines)
        if stack.kind == "built" and not can_make_images:
            if self.config.slurm.container in ("auto", "venv"):
                return None  # the stack becomes a virtual environment
            raise UsageError(f"Building an image for {stack.name} needs Docker here. Pass --container venv.")
        return self._engine_for_image(stack)

    def _engine_for_image(self, stack: Stack) -> Engine:
        needs_apptainer = stack.ref.endswith(Apptainer.suffix)
        for engine in self._engines:
            if isinstance(engine, Apptainer) or not needs_apptainer:
                return engine
        needed = "Apptainer" if needs_apptainer else "pyxis or Apptainer"
        raise UsageError(f"{stack.name} is an image and needs {needed}. Load its module, or leave that stack out.")

    def needs(self, stack: Stack, lock: Prepared | None = None) -> list[Need]:
        engine = self._engine_for(stack)
        return self._files.needs(stack, engine) if engine else self._venv.needs(stack)

    def prepare(self, stack: Stack, log: Log, lock: Prepared | None = None) -> Prepared:
        engine = self._engine_for(stack)
        return self._files.prepare(stack, engine, log) if engine else self._venv.prepare(stack, log)

    def _mounts(self) -> list[str]:
        devices = list(self.config.container.devices)
        if self._has_infiniband:
            devices.append(INFINIBAND)
        # Every exchange folder, since under pyxis a stack's later steps join the container of its first.
        mounts = [f"{self._exchanges}:{self._exchanges}", *self.config.container.mounts]
        return mounts + [device if ":" in device else f"{device}:{device}" for device in dict.fromkeys(devices)]

    def _step_command(
        self, stack: Stack, target: str, exchange: Path, with_gpus: bool, step: str
    ) -> tuple[list[str], dict[str, str]]:
        """Return the srun command that starts a stack's supervisors, and the command's environment."""
        srun = self._allocation.srun(step)
        env = allocation.environment()
        on_node = f"{exchange}/on-node.sh"
        engine = self._engine_for(stack)
        if not engine:
            command = [*srun, "/bin/sh", on_node, target, *supervise_arguments(exchange)]
            return command, host_environment(env, stack, target) | stack.env
        env = {variable: value for variable, value in env.items() if not variable.startswith(_HOST_PYTHON_VARIABLES)}
        entrypoint = self._entrypoints.override(stack.name)
        image_start = ImageStart(
            image=target,
            name=self._container_names.setdefault(stack.name, step),
            mounts=self._mounts(),
            env={"PYTHONNOUSERSITE": "1"} | stack.env,
            gpus=with_gpus,
            entrypoint=entrypoint is None,
        )
        wrapped = engine.wrap(image_start)
        inside = ["sh", on_node, "sh", f"{exchange}/{SCRIPT}", *supervise_arguments(exchange)]
        return [*srun, *wrapped.arguments, *(entrypoint or []), *inside], env | wrapped.env

    def preview(self, stacks: Sequence[Stack], request: HardwareRequest) -> list[list[str]]:
        conversions = []
        steps = []
        for stack in stacks:
            engine = self._engine_for(stack)
            try:
                target = self._files.file(stack, engine) if engine else self._venv.interpreter(stack)
            except BrokenStack:
                continue
            if engine:
                conversions += self._files.preview(stack, engine)
            with_gpus = bool(request.expected.gpus)
            command, _ = self._step_command(
                stack, str(target), self._exchanges / "EXCHANGE", with_gpus, "stackproof-STEP"
            )
            steps.append(command)
        if self._allocation.inside:
            return [*conversions, *steps]
        return [*conversions, self._allocation.salloc(request.seconds), *steps]

    def _target(self, request: StartRequest) -> str:
        """Return the image or interpreter that the nodes run. What was made here needs this host's kind of CPU."""
        stack = request.stack
        if self._nodes_machine == platform.machine() or stack.kind == "python" or stack.is_file:
            return request.prepared.target
        engine = self._engine_for(stack)
        ref = self._files.ref_for_nodes(stack, engine) if engine else None
        if not ref:
            raise Halted(
                f"The nodes are {self._nodes_machine}, and {stack.name} was made for this {platform.machine()} host. "
                "Run stackproof inside an allocation, on one of the nodes"
            )
        return ref

    def _stop(self, process: subprocess.Popen[bytes], step: str) -> None:
        if process.stdin:
            process.stdin.close()
        # A step does not end by itself once a node or the job is lost.
        is_stuck = process.poll() is None and self._allocation.trouble()
        try:
            process.wait(3 if is_stuck else KILL_LIMIT_S + 10)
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
        command, env = self._step_command(request.stack, self._target(request), folder.path, bool(request.gpus), step)
        debug.command(command)
        with open(folder.log_path, "ab") as out:
            process = children.start(command, env, out, lifeline=True)
        cleanup.callback(self._stop, process, step)
        started = Started(folder, alive=lambda: process.poll() is None)
        if self._engine_for(request.stack):
            started.is_inside = has_run
            # No limit, since a node may take minutes to unpack an image.
            started.entrypoint = self._entrypoints.to_check(request.stack.name, has_run, limit_s=None)
        return started
