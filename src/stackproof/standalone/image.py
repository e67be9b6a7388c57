"""Lays the copy of stackproof on a stack's image, as one layer under /opt/stackproof."""

import contextlib
import datetime
import hashlib
import tarfile
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import docker
from docker.models.images import Image

from stackproof.errors import HarnessFault, UsageError
from stackproof.runtimes.docker import images
from stackproof.stacks.spec import Stack
from stackproof.standalone import tool
from stackproof.store import Prepared
from stackproof.system import children, interrupts, own_image, version
from stackproof.system.own_image import OwnImage
from stackproof.system.redact import masked
from stackproof_suites.protocol import Observed

ENTRYPOINT = str(own_image.FOLDER / tool.LAUNCHER)
LOCK = "packages.lock"
TOOL_LOCK = "stackproof.lock"


@dataclass(frozen=True)
class Contents:
    """A built stack, and what it turned out to hold."""

    stack: Stack
    prepared: Prepared
    observed: Observed
    packages: Sequence[str]


def secret_variables(stack: Stack) -> list[str]:
    """Return the names of the stack's variables that are kept out of the image."""
    return [name for name, shown in masked(stack.env).items() if shown != stack.env[name]]


def _lines(lines: Iterable[str]) -> str:
    return "".join(line + "\n" for line in lines)


def _descriptions(contents: Contents, below: Image) -> dict[str, str]:
    """Return the files that say what the image is, by their names."""
    stack = contents.stack
    config = below.attrs["Config"]
    described = OwnImage(
        spec=stack.spec,
        name=stack.name,
        env={name: value for name, value in stack.env.items() if name not in secret_variables(stack)},
        cuda=contents.observed.cuda,
        entrypoint=[word for word in config.get("Entrypoint") or [] if word],
        user=config.get("User") or "",
        workdir=config.get("WorkingDir") or "",
    )
    return {
        own_image.DESCRIPTION: described.model_dump_json(indent=1),
        own_image.BUILD: contents.prepared.model_dump_json(indent=1),
        LOCK: _lines(contents.packages),
        TOOL_LOCK: _lines(f"{package.name}=={package.version}" for package in tool.dependencies()),
    }


def _labels(contents: Contents) -> dict[str, str]:
    observed = contents.observed
    labels = {
        "org.opencontainers.image.title": f"stackproof on {contents.stack.name}",
        "org.opencontainers.image.version": version.installed(),
        "org.opencontainers.image.created": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "org.opencontainers.image.base.name": contents.prepared.base or contents.prepared.target,
        "org.opencontainers.image.base.digest": (contents.prepared.base_digest or "").rpartition("@")[2],
        "stackproof.stack": contents.stack.spec,
        "stackproof.python": observed.python,
        "stackproof.torch": observed.torch,
        "stackproof.cuda": observed.cuda,
        "stackproof.nccl": observed.nccl_loaded,
        "stackproof.lock": str(own_image.FOLDER / LOCK),
    }
    return {name: value for name, value in labels.items() if value}


def _for_everyone(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    mode = 0o755 if entry.mode & 0o100 else 0o644
    # Bytecode counts only while its source has the same whole second.
    return entry.replace(mode=mode, uid=0, gid=0, uname="", gname="", mtime=int(entry.mtime), deep=False)


def _pack(descriptions: dict[str, str], out: IO[bytes]) -> None:
    with tempfile.TemporaryDirectory(prefix="stackproof-") as name, tarfile.open(fileobj=out, mode="w") as archive:
        folder = Path(name)
        tool.copy_to(folder)
        for file, text in descriptions.items():
            (folder / file).write_text(text, encoding="utf-8")
        archive.add(folder, str(own_image.FOLDER), filter=_for_everyone)
    out.seek(0)


def _commit(client: docker.DockerClient, below: Image, labels: dict[str, str], files: IO[bytes], tag: str) -> Image:
    """Add the files to the image without a Dockerfile, whose context would make two more copies of them."""
    with interrupts.deferred():
        container = client.containers.create(
            str(below.id),
            entrypoint=[ENTRYPOINT],
            user="0",  # so that it can write as the owner of /out. The stack still runs as its own user
            labels=labels,
            healthcheck={"test": ["NONE"]},
            stop_signal="SIGTERM",
            use_config_proxy=False,  # a proxy's address may hold a login
        )
    try:
        container.put_archive("/", files)
        repository, _, name = tag.partition(":")
        container.commit(repository, name, changes=["CMD []"])
    finally:
        with interrupts.deferred():
            container.remove(force=True, v=True)
    return client.images.get(tag)


def _check_that_it_runs(client: docker.DockerClient, image: Image) -> None:
    with interrupts.deferred():
        container = client.containers.create(str(image.id), ["--version"], network_mode="none")
        try:
            container.start()
            if container.wait()["StatusCode"]:
                reason = children.failure(container.logs().decode(errors="replace").splitlines())
                raise HarnessFault(f"stackproof does not run in that image: {reason}")
        finally:
            container.remove(force=True, v=True)


def make(client: docker.DockerClient, contents: Contents) -> str:
    """Make the image unless it is there, and return its tag."""
    below = client.images.get(str(contents.prepared.image_id))
    if below.attrs["Config"].get("Entrypoint") == [ENTRYPOINT]:
        raise UsageError(f"{contents.stack.name} holds stackproof already. Start from the stack that it was made of.")
    descriptions = _descriptions(contents, below)
    digest = hashlib.sha256(repr([below.id, descriptions, tool.digest()]).encode()).hexdigest()
    tag = f"{images.REPOSITORY}:standalone-{digest[:16]}"
    if images.find(client, tag):
        return tag
    with tempfile.TemporaryFile() as files:
        _pack(descriptions, files)
        image = _commit(client, below, _labels(contents), files, tag)
    try:
        _check_that_it_runs(client, image)
    except BaseException:
        with contextlib.suppress(*images.ENGINE_ERRORS):
            client.images.remove(tag)
        raise
    return tag
