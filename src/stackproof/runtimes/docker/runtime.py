"""Stacks that run in containers."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import docker

from stackproof.accelerators.nvidia import Gpu
from stackproof.build import layers
from stackproof.errors import BrokenStack, UsageError
from stackproof.runtimes.docker import images
from stackproof.runtimes.docker.containers import ContainerLauncher
from stackproof.runtimes.interface import Log, Need, Runtime, Started
from stackproof.stacks import catalog
from stackproof.stacks.config import Config
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared

PUBLIC_BASE = "python:3.11-slim-bookworm"
LOCAL_BASE = "stackproof/base:local"  # made by `nox -s base`
# The size of an image is not known before it is pulled; these are on the high side.
NGC_BYTES = 30e9
IMAGE_BYTES = 15e9
BASE_BYTES = 0.3e9
PULL_BYTES_PER_S = 60e6


class DockerRuntime(Runtime):
    name = "docker"

    def __init__(self, config: Config, throwaway: bool = False) -> None:
        """Raises one of images.ENGINE_ERRORS if the engine does not answer."""
        self.client = docker.from_env(timeout=120)
        self._root = Path(self.client.info().get("DockerRootDir") or "/var/lib/docker")
        self._config = config
        self._throwaway = throwaway
        self._made: list[str] = []
        self._starter = ContainerLauncher(self.client, config.container)
        self.base = config.base_image or (LOCAL_BASE if images.find(self.client, LOCAL_BASE) else PUBLIC_BASE)

    def trouble(self) -> str | None:
        try:
            self.client.ping()
        except images.ENGINE_ERRORS:
            return "The connection to the Docker engine was lost"
        return None

    def why_no_base(self) -> str | None:
        try:
            if not images.find(self.client, self.base):
                self.client.images.get_registry_data(self.base)
        except images.ENGINE_ERRORS as error:
            return str(images.pull_failure(self.base, images.explain(error)))
        return None

    def _need(self, key: str, size: float, seconds: float | None = None) -> Need:
        return Need(key, self._root, size, seconds or size / PULL_BYTES_PER_S)

    def needs(self, stack: Stack, lock: Prepared | None = None) -> list[Need]:
        settings = self._config.container
        for path in (entry.partition(":")[0] for entry in settings.mounts + settings.devices):
            if not os.path.exists(path):
                raise UsageError(f"{path}, which [container] passes in, is not on this host. Correct it or remove it.")
        if stack.kind == "image":
            size = NGC_BYTES if stack.ref.startswith("nvcr.io/") else IMAGE_BYTES
            try:
                return [] if images.find(self.client, stack.ref) else [self._need(stack.ref, size)]
            except images.ENGINE_ERRORS as error:
                raise UsageError(
                    f"{stack.ref!r} is not an image name that Docker takes: {images.explain(error)}."
                ) from None
        build = catalog.resolve(stack)
        if build.swap and build.static:
            return []
        torch = layers.torch_layer(build, lock)
        base = images.find(self.client, self.base)
        image = base and images.find(self.client, images.tag_for(torch, base))
        needs = [] if base else [self._need(self.base, BASE_BYTES)]
        if not image:
            needs.append(self._need(torch.digest(), layers.TORCH_BYTES, layers.TORCH_SECONDS))
            # A layer is on disk twice while it is committed, one layer at a time.
            needs.append(Need("commit", self._root, layers.TORCH_BYTES, 0))
        with contextlib.suppress(BrokenStack):
            swap = image and build.swap and layers.nccl_layer(build, torch, images.packages(self.client, image)[1])
            if build.swap and not (image and swap and images.find(self.client, images.tag_for(swap, image))):
                needs.append(self._need(torch.digest(build.swap), layers.NCCL_BYTES, layers.NCCL_SECONDS))
        return needs

    def _locked_base(self, lock: Prepared | None, log: Log) -> str:
        if not lock or not lock.base_digest or self._config.base_image:
            return self.base
        if not lock.base_digest.startswith("sha256:") or images.find(self.client, lock.base_digest):
            return lock.base_digest
        log(f"The run's base image is no longer here and has no registry, so {self.base} is used.")
        return self.base

    def _wanted(self, ref: str) -> str:
        if self._throwaway and not images.find(self.client, ref):
            self._made.append(ref)
        return ref

    def discard(self) -> None:
        while self._made:
            with contextlib.suppress(*images.ENGINE_ERRORS):  # its build may have failed
                self.client.images.remove(self._made.pop())

    def prepare(self, stack: Stack, log: Log, lock: Prepared | None = None) -> Prepared:
        if stack.kind == "image":
            pinned = lock and lock.base_digest
            image = images.obtain(self.client, self._wanted(pinned or stack.ref), log)
            return Prepared(runtime=self.name, target=stack.ref, image_id=image.id, base_digest=images.digest(image))
        build = catalog.resolve(stack)
        layer = layers.torch_layer(build, lock)
        base = images.obtain(self.client, self._locked_base(lock, log), log)
        tag = self._wanted(images.tag_for(layer, base))
        image = images.build(self.client, layer, base, self._config.torch_index, log)
        python, below = images.packages(self.client, image)
        packages = below
        if build.swap:
            swap = layers.nccl_layer(build, layer, below)
            tag = self._wanted(images.tag_for(swap, image))
            image = images.build(self.client, swap, image, None, log)
            _, packages = images.packages(self.client, image)
        origin = {"base": (base.tags or [self.base])[0], "base_digest": images.digest(base), "image_id": image.id}
        return Prepared(runtime=self.name, target=tag, python=python, packages=packages, torch_packages=below, **origin)

    def start(self, stack: Stack, prepared: Prepared, exchange: Path, gpus: Sequence[Gpu], log: Path) -> Started:
        # By id, so that a tag which moves during the run changes nothing.
        return self._starter.start(stack, prepared.image_id or prepared.target, exchange, gpus, log)
