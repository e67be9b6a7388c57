"""The part of `build` that makes images for other hosts: --standalone, --tag, --push and --save."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import docker

from stackproof.errors import UsageError
from stackproof.options.commands import BuildOptions
from stackproof.run.build import BuiltStack
from stackproof.runtimes import choose
from stackproof.runtimes.docker import delivery, images
from stackproof.runtimes.docker.runtime import engine_faults
from stackproof.runtimes.interface import Need
from stackproof.stacks.spec import Stack
from stackproof.standalone import image as standalone
from stackproof.system import units
from stackproof.system.progress import Progress

ENGINE_LIMIT_S = 3600  # an engine is silent while it packs a large layer


def is_asked_for(options: BuildOptions) -> bool:
    return bool(options.standalone or options.tag or options.push or options.save)


def check_options(options: BuildOptions) -> None:
    if options.runtime not in ("auto", "docker"):
        raise UsageError(f"--standalone, --tag, --push and --save make images. Leave out --runtime {options.runtime}.")
    if options.push and not options.tag:
        raise UsageError("--push needs to know where. Add --tag REGISTRY/NAME:VERSION.")
    if options.save and options.save.is_dir():
        raise UsageError(f"--save needs a file, and {options.save} is a folder. Write {options.save / 'images.tar'}.")
    if options.save and not os.access(options.save.parent, os.W_OK | os.X_OK):
        raise UsageError(f"--save cannot write in {options.save.parent}. Make that folder, or choose another.")


def tags_for(options: BuildOptions, stacks: Sequence[Stack]) -> dict[str, str]:
    """Return the tag of each stack by its name, and refuse a stack that has no image."""
    for stack in stacks:
        if stack.kind not in ("built", "image"):
            raise UsageError(f"{stack.name} runs in place, and has no image to deliver. Name it as torch= or image:.")
    return delivery.tags_for(options.tag, [stack.name for stack in stacks]) if options.tag else {}


class Shipper:
    def __init__(self, options: BuildOptions, stacks: Sequence[Stack], progress: Progress) -> None:
        self._options = options
        self._tags = tags_for(options, stacks)
        self._progress = progress
        with engine_faults():
            self._client = docker.from_env(timeout=ENGINE_LIMIT_S)

    def _add_the_tool(self, contents: standalone.Contents) -> str:
        self._progress.doing(f"adding stackproof to {contents.stack.name}")
        began = time.monotonic()
        tag = standalone.make(self._client, contents)
        self._progress.say(f"    with stackproof: {tag} ({units.show_seconds(time.monotonic() - began)})")
        for name in standalone.secret_variables(contents.stack):
            self._progress.say(f"    {name} looks secret, and is not in the image. Run it with -e {name}.", "yellow")
        return tag

    def ship(self, stack: Stack, built: BuiltStack) -> str | None:
        """Deliver a stack's image, and return the image's name. A broken stack has none."""
        if built.broken or not built.build or not built.observed:
            return None
        with engine_faults():
            image = built.build.target
            tagged = images.find(self._client, image)
            if not tagged or tagged.id != built.build.image_id:  # --locked took it by its digest
                image = str(built.build.image_id)
            if self._options.standalone:
                packages = built.build.packages or built.found_packages
                image = self._add_the_tool(standalone.Contents(stack, built.build, built.observed, packages))
            tag = self._tags.get(stack.name)
            if tag and self._options.push:
                delivery.push(self._client, image, tag, self._progress.doing)
                self._progress.say(f"    pushed as {tag}")
            elif tag:
                delivery.name(self._client, image, tag)
                self._progress.say(f"    tagged {tag}")
        return tag or image

    def save(self, tags: Sequence[str], path: Path) -> None:
        self._progress.doing(f"writing {path}")
        with engine_faults():
            largest = max(self._client.images.get(tag).attrs["Size"] for tag in tags)
            choose.check_disk([Need(str(path), path.parent, largest, 0)])
            delivery.save(self._client, tags, path)
        self._progress.say(f"Saved to {path} ({units.show_gb(path.stat().st_size)}). Load it with `docker load -i`.")
