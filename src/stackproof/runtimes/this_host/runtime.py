"""Gives each stack to Docker or to a virtual environment, and passes every call on to that runtime."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from stackproof.config import Config
from stackproof.errors import UsageError
from stackproof.runtimes.docker.runtime import DockerRuntime, NoEngine
from stackproof.runtimes.interface import Log, Need, Runtime, Started, StartRequest
from stackproof.runtimes.own_image.runtime import OwnImageRuntime
from stackproof.runtimes.venv.runtime import VenvRuntime
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared

BASE_ADVICE = "`stackproof base` makes a base without a registry."


class ThisHost(Runtime):
    """The runtime that builds images where Docker can, and virtual environments otherwise."""

    name = "auto"
    insists_on_docker = False
    avoids_docker = False

    def __init__(self, config: Config, throwaway: bool = False) -> None:
        super().__init__(config, throwaway)
        self._venv = VenvRuntime(config, throwaway)
        self._by_kind: dict[str, Runtime] = {"python": self._venv, "own": OwnImageRuntime(config)}

    def _connect(self) -> DockerRuntime | NoEngine:
        try:
            return DockerRuntime(self.config, self.throwaway)
        except NoEngine as reason:
            if self.insists_on_docker:
                raise UsageError(
                    f"--runtime is docker, but {reason}. Check `docker info`, or pass --runtime venv."
                ) from None
            return reason

    def _for_built(
        self, docker: DockerRuntime | NoEngine, stacks: Sequence[Stack], locked: Mapping[str, Prepared]
    ) -> tuple[Runtime, str]:
        """Return the runtime for torch= stacks, and a sentence that says why."""
        if isinstance(docker, NoEngine):
            return self._venv, f"Virtual environments, because {docker}."
        # Without this, a host that has no network would wait for the registry before each run.
        made = (self._venv.has(stack, locked.get(stack.name)) for stack in stacks if stack.kind == "built")
        if not self.insists_on_docker and not docker.has_base() and all(made):
            return self._venv, "Virtual environments, because these are made already, and the base image is not here."
        no_base = docker.why_no_base()
        if not no_base:
            why = "as --runtime asks" if self.insists_on_docker else "because the engine answers"
            return docker, f"Docker, {why}. The base image is {docker.base}."
        if self.insists_on_docker:
            raise UsageError(f"The base image {no_base} {BASE_ADVICE}")
        return self._venv, f"Virtual environments, because the base image {no_base} {BASE_ADVICE}"

    def _keeps_to_venv(self, locked: Mapping[str, Prepared]) -> bool:
        """Tell whether Docker is left unused: by request, or because the run was built in virtual environments."""
        built_in = {lock.runtime for lock in locked.values() if lock.packages}
        return self.avoids_docker or (built_in == {self._venv.name} and not self.insists_on_docker)

    def place(self, stacks: Sequence[Stack], locked: Mapping[str, Prepared]) -> str:
        files = [stack.name for stack in stacks if stack.is_file]
        if files:
            raise UsageError(f"{files[0]} is a file for pyxis or Apptainer. Add --runtime slurm.")
        kinds = {stack.kind for stack in stacks}
        only_venv = self._keeps_to_venv(locked)
        wants_docker = not only_venv and bool(kinds & {"image", "built"})
        docker = self._connect() if wants_docker else NoEngine("--runtime is venv")
        sentences = []
        if "image" in kinds:
            if isinstance(docker, NoEngine):
                name = next(stack.name for stack in stacks if stack.kind == "image")
                raise UsageError(
                    f"{name} is an image and needs Docker, but {docker}. Use Docker, or leave that stack out."
                )
            self._by_kind["image"] = docker
            sentences.append(docker.place(stacks, locked))
        if "built" in kinds and only_venv:
            self._by_kind["built"] = self._venv
            sentences.insert(0, self._venv.place(stacks, locked))
        elif "built" in kinds:
            self._by_kind["built"], why = self._for_built(docker, stacks, locked)
            sentences.insert(0, why)
        if "python" in kinds:
            sentences.append("Interpreters run in place.")
        if "own" in kinds:
            sentences.append(self._by_kind["own"].place(stacks, locked))
        return " ".join(sentences)

    def name_for(self, stack: Stack) -> str:
        return self._by_kind[stack.kind].name_for(stack)

    def in_container(self, stack: Stack) -> bool:
        return self._by_kind[stack.kind].in_container(stack)

    def needs(self, stack: Stack, lock: Prepared | None = None) -> list[Need]:
        return self._by_kind[stack.kind].needs(stack, lock)

    def prepare(self, stack: Stack, log: Log, lock: Prepared | None = None) -> Prepared:
        return self._by_kind[stack.kind].prepare(stack, log, lock)

    def start(self, request: StartRequest, cleanup: ExitStack) -> Started:
        return self._by_kind[request.stack.kind].start(request, cleanup)

    def trouble(self, stack: Stack) -> str | None:
        return self._by_kind[stack.kind].trouble(stack)

    def discard(self) -> None:
        for runtime in set(self._by_kind.values()):
            runtime.discard()


class OnlyDocker(ThisHost):
    name = "docker"
    insists_on_docker = True


class OnlyVenv(ThisHost):
    name = "venv"
    avoids_docker = True
