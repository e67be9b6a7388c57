"""Prepares each stack on the shared file system, and starts one supervisor for it on each node."""

import contextlib
import fcntl
import os
import subprocess
import uuid
from collections.abc import Sequence
from pathlib import Path

from stackproof.accelerators.nvidia import Gpu
from stackproof.build import layers
from stackproof.errors import BrokenStack, UsageError
from stackproof.runtimes.docker import containers, images
from stackproof.runtimes.docker.runtime import IMAGE_BYTES, NGC_BYTES, PULL_BYTES_PER_S, DockerRuntime
from stackproof.runtimes.interface import Log, Need, Node, Runtime, Started
from stackproof.runtimes.slurm import allocation, engines
from stackproof.runtimes.slurm.allocation import Allocation
from stackproof.runtimes.slurm.engines import Engine
from stackproof.runtimes.venv import VenvRuntime, host_environment
from stackproof.stacks import catalog
from stackproof.stacks.config import Config
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared
from stackproof.system import children, paths
from stackproof_suites.system.procs import KILL_LIMIT_S


class SlurmRuntime(Runtime):
    name = "slurm"
    exchanges: Path

    def __init__(self, config: Config, held: Allocation, docker: DockerRuntime | None) -> None:
        self.allocation = held
        self.exchanges = paths.cache() / "exchanges"
        self.infiniband = False  # the nodes have /dev/infiniband
        self._config = config
        self._docker = docker
        self._engines = engines.available(config)
        self._venv = VenvRuntime(config.torch_index)
        self._outcomes: dict[str, tuple[Prepared | BrokenStack, list[str]]] = {}

    @property
    def nodes(self) -> Sequence[Node]:
        return self.allocation.nodes

    def trouble(self) -> str | None:
        return self.allocation.trouble()

    def engine(self, stack: Stack) -> Engine | None:
        """None for a stack that runs as processes of the node."""
        if stack.kind == "python" or (stack.kind == "built" and not (self._engines and self._docker)):
            if stack.kind == "built" and self._config.slurm.container not in ("auto", "venv"):
                raise UsageError(f"Building an image for {stack.name} needs Docker here. Pass --container venv.")
            return None
        usable = [each for each in self._engines if each.suffix == ".sif" or not stack.ref.endswith(".sif")]
        if not usable:
            needed = "Apptainer" if stack.ref.endswith(".sif") else "pyxis or Apptainer"
            raise UsageError(f"{stack.name} is an image and needs {needed}. Load its module, or leave that stack out.")
        return usable[0]

    def _local_image(self, stack: Stack) -> str | None:
        image = self._docker and stack.kind == "image" and images.find(self._docker.client, stack.ref)
        return str(image.id) if image else None

    def _file(self, stack: Stack, engine: Engine) -> Path:
        """Named by what it is made from, so that each image is converted once."""
        if stack.is_file:
            return Path(stack.ref)
        source = layers.Layer("", (self._local_image(stack) or stack.ref,))
        if stack.kind == "built" and self._docker:
            build = catalog.resolve(stack)
            source = layers.Layer(
                "", (layers.torch_layer(build, None).digest(), build.swap or "", self._docker.base, *images.recipe())
            )
        return paths.cache() / "images" / (source.digest() + engine.suffix)

    def needs(self, stack: Stack, lock: Prepared | None = None) -> list[Need]:
        if not (engine := self.engine(stack)):
            return self._venv.needs(stack)
        with contextlib.suppress(BrokenStack):
            if not (file := self._file(stack, engine)).exists():
                size = (
                    layers.TORCH_BYTES
                    if stack.kind == "built"
                    else NGC_BYTES
                    if "nvcr.io" in stack.ref
                    else IMAGE_BYTES
                )
                building = self._docker.needs(stack) if self._docker and stack.kind == "built" else []
                return [*building, Need(file.name, file.parent, size, size / PULL_BYTES_PER_S)]
        return []

    def _convert(self, stack: Stack, engine: Engine, log: Log) -> Prepared:
        file = self._file(stack, engine)
        prepared = Prepared(runtime="", target=stack.ref, image_id=self._local_image(stack))
        if not stack.is_file:
            file.parent.mkdir(parents=True, exist_ok=True)
            about, part = file.with_suffix(".json"), file.with_suffix(".part" + engine.suffix)
            with open(f"{file}.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not file.exists():
                    prepared = self._docker.prepare(stack, log) if self._docker and stack.kind == "built" else prepared
                    part.unlink(missing_ok=True)
                    try:
                        children.follow(
                            engine.convert(prepared.target, bool(prepared.image_id), part), log, "the conversion"
                        )
                        about.write_text(prepared.model_dump_json())
                        part.rename(file)
                    finally:
                        part.unlink(missing_ok=True)
            prepared = Prepared.model_validate_json(about.read_text())
        return prepared.model_copy(update={"runtime": engine.name, "target": str(file)})

    def prepare(self, stack: Stack, log: Log, lock: Prepared | None = None) -> Prepared:
        """It is first called before there is an allocation to waste. Later calls repeat what happened then."""
        if stack.name in self._outcomes:
            for line in self._outcomes[stack.name][1]:
                log(line)
        else:
            lines: list[str] = []

            def keep(line: str) -> None:
                lines.append(line)
                log(line)

            try:
                engine = self.engine(stack)
                made = self._convert(stack, engine, keep) if engine else self._venv.prepare(stack, keep)
                self._outcomes[stack.name] = (made, lines)
            except BrokenStack as error:
                self._outcomes[stack.name] = (error, lines)
        if isinstance(outcome := self._outcomes[stack.name][0], BrokenStack):
            raise outcome
        return outcome

    def _step(
        self, stack: Stack, target: str, exchange: Path, gpus: bool, name: str
    ) -> tuple[list[str], dict[str, str]]:
        entry = [f"{exchange}/stackproof_suites/__main__.py", "supervise", str(exchange)]
        env = allocation.environment()
        if not (engine := self.engine(stack)):
            return [*self.allocation.srun(name), target, *entry], host_environment(env, stack, target) | stack.env
        # Both engines pass the host's variables in, where these would hide the image's own Python.
        env = {k: v for k, v in env.items() if not k.startswith(("PYTHON", "VIRTUAL_ENV", "CONDA", "LD_PRELOAD"))}
        devices = dict.fromkeys([*self._config.container.devices, *[containers.INFINIBAND] * self.infiniband])
        mounts = [f"{exchange}:{exchange}", *self._config.container.mounts]
        mounts += [device if ":" in device else f"{device}:{device}" for device in devices]
        wrapped = engine.wrap(target, mounts, {"PYTHONNOUSERSITE": "1"} | stack.env, gpus)
        command = [*self.allocation.srun(name), *wrapped.arguments, "sh", f"{exchange}/find-python.sh", *entry]
        return command, env | wrapped.env

    def commands(self, stack: Stack, gpus: bool) -> list[list[str]]:
        """What `prepare` and `start` would run."""
        with contextlib.suppress(BrokenStack):
            engine, first = self.engine(stack), []
            target = self._file(stack, engine) if engine else self._venv.interpreter(stack)
            if engine and not target.exists():
                local = stack.kind == "built" or bool(self._local_image(stack))
                first = [engine.convert(stack.ref or "IMAGE", local, target.with_suffix(".part" + engine.suffix))]
            return [*first, self._step(stack, str(target), self.exchanges / "EXCHANGE", gpus, "stackproof-STEP")[0]]
        return []

    def start(self, stack: Stack, prepared: Prepared, exchange: Path, gpus: Sequence[Gpu], log: Path) -> Started:
        name = f"stackproof-{uuid.uuid4().hex[:12]}"
        (exchange / "find-python.sh").write_text(containers.FIND_PYTHON)
        with open(log, "ab") as out:
            # srun turns SIGTERM into SIGKILL, so the supervisors are told to end by the end of their input.
            process = children.start(
                *self._step(stack, prepared.target, exchange, bool(gpus), name), out, lifeline=True
            )

        def stop() -> None:
            if process.stdin:
                process.stdin.close()
            try:
                process.wait(3 if process.poll() is None and self.trouble() else KILL_LIMIT_S + 10)
            except subprocess.TimeoutExpired:
                self.allocation.cancel_step(name)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, 9)
                process.wait()

        return Started(lambda: process.poll() is None, stop, network="host")
