"""Turns stacks into image files on the shared file system, each only once."""

import shutil
from pathlib import Path

import filelock

from stackproof.builder import layers
from stackproof.builder.layer import Layer
from stackproof.errors import BrokenStack, UsageError
from stackproof.runtimes.any_container import PULL_BYTES_PER_S, likely_bytes
from stackproof.runtimes.docker.runtime import DockerRuntime
from stackproof.runtimes.interface import Log, Need
from stackproof.runtimes.slurm.engines import Engine
from stackproof.stacks import catalog
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared
from stackproof.system import children, debug, paths


class ImageFiles:
    def __init__(self, docker: DockerRuntime | None) -> None:
        self._docker = docker

    def _builder(self, stack: Stack) -> DockerRuntime | None:
        """Docker, for a stack that has to be built first."""
        return self._docker if stack.kind == "built" or stack.is_derived else None

    def _local_id(self, stack: Stack) -> str | None:
        return self._docker.built_image_id(stack) if self._docker else None

    def is_in_a_registry(self, stack: Stack) -> bool:
        return not (stack.is_file or self._builder(stack) or self._local_id(stack))

    def file(self, stack: Stack, engine: Engine) -> Path:
        """Where a stack's image file is. It is named by what it is made from."""
        if stack.is_file:
            return Path(stack.ref)
        if stack.kind == "built" and self._docker and not stack.has_additions:
            build = catalog.resolve(stack)
            sources = [layers.torch_layer(build, None).digest(), build.swap or "", *self._docker.ingredients()]
        else:
            sources = [self._local_id(stack) or (stack.spec if self._builder(stack) else stack.ref)]
        return paths.cache() / "images" / (Layer("", tuple(sources)).digest() + engine.suffix)

    def _part(self, stack: Stack, engine: Engine) -> Path:
        return self.file(stack, engine).with_suffix(".part" + engine.suffix)

    def _conversion(self, stack: Stack, engine: Engine, built: str) -> list[str]:
        local = not self.is_in_a_registry(stack)
        ref = built if self._builder(stack) else stack.ref
        if local and "@" in ref and engine.on_nodes(ref):  # enroot reads no digest of a local image, but its id
            ref = self._local_id(stack) or ref
        return engine.convert(ref, local, self._part(stack, engine))

    def _can_convert_here(self, stack: Stack, engine: Engine) -> bool:
        return self.file(stack, engine).exists() or bool(shutil.which(self._conversion(stack, engine, "")[0]))

    def on_nodes(self, stack: Stack, engine: Engine) -> str | None:
        """What the nodes can fetch in place of a file."""
        return engine.on_nodes(stack.ref) if self.is_in_a_registry(stack) else None

    def check_tools(self, stack: Stack, engine: Engine) -> None:
        if not self._can_convert_here(stack, engine) and not self.on_nodes(stack, engine):
            program = self._conversion(stack, engine, "")[0]
            raise UsageError(
                f"Converting {stack.name} needs {program}, which is not on this node. Load its module, or push the "
                "stack to a registry with `stackproof build --tag TAG --push` and name it as image:TAG."
            )

    def preview(self, stack: Stack, engine: Engine) -> list[list[str]]:
        return [] if self.file(stack, engine).exists() else [self._conversion(stack, engine, "IMAGE")]

    def needs(self, stack: Stack, engine: Engine) -> list[Need]:
        try:
            file = self.file(stack, engine)
        except BrokenStack:  # `prepare` reports it
            return []
        if file.exists():
            return []
        size = layers.TORCH_BYTES if stack.kind == "built" else likely_bytes(stack)
        docker = self._builder(stack)
        working = [Need(f"conversion in {folder}", folder, size, 0) for folder in engine.working_folders()]
        return [
            *(docker.needs(stack) if docker else []),
            Need(file.name, file.parent, size, size / PULL_BYTES_PER_S),
            *working,
        ]

    def _convert(self, stack: Stack, engine: Engine, source: Prepared, log: Log) -> None:
        """Make the image file, and beside it a record of what it was made from."""
        file, part = self.file(stack, engine), self._part(stack, engine)
        part.unlink(missing_ok=True)
        command = self._conversion(stack, engine, source.target)
        debug.command(command)
        try:
            children.follow(command, log, "the conversion")
            file.with_suffix(".json").write_text(source.model_dump_json())
            part.rename(file)
        finally:
            part.unlink(missing_ok=True)

    def prepare(self, stack: Stack, engine: Engine, log: Log) -> Prepared:
        if stack.is_file:
            return Prepared(runtime=engine.name, target=stack.ref)
        if not self._can_convert_here(stack, engine) and (ref := self.on_nodes(stack, engine)):
            return Prepared(runtime=engine.name, target=ref)
        docker = self._builder(stack)
        source = Prepared(runtime="", target=stack.ref, image_id=self._local_id(stack))
        if docker and (stack.dockerfile or not self.file(stack, engine).exists()):
            source = docker.prepare(stack, log)
        file = self.file(stack, engine)
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{file}.lock"):
            if not file.exists():
                self._convert(stack, engine, source, log)
        source = Prepared.model_validate_json(file.with_suffix(".json").read_text())
        return source.model_copy(update={"runtime": engine.name, "target": str(file)})
