"""Finding, pulling and building images through the Docker SDK."""

import contextlib
import io
import re
import shlex
import tarfile
import time
from pathlib import Path

import docker
import requests
import uv
from docker.errors import DockerException, NotFound
from docker.models.images import Image
from docker.utils import parse_repository_tag

from stackproof.builder import indexes
from stackproof.builder.layers import Layer
from stackproof.errors import BrokenStack
from stackproof.runtimes.interface import Log
from stackproof.system import children, interrupts, paths
from stackproof.system.text import strip_ansi

REPOSITORY = "stackproof/stack"
RECIPE = ("Dockerfile", "install.sh", "warm.py")
ENGINE_ERRORS = (DockerException, requests.RequestException)
_NGC_LOGIN = "If it needs a login, run `docker login nvcr.io` with the user $oauthtoken and an NGC API key."


def explain(error: Exception) -> str:
    return str(getattr(error, "explanation", None) or error)


def find(client: docker.DockerClient, ref: str) -> Image | None:
    try:
        return client.images.get(ref)
    except NotFound:
        return None


def environment(image: Image) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in image.attrs["Config"].get("Env") or [])


def digest(image: Image) -> str:
    """The registry's digest, by which it can be pulled again, or else the local id."""
    return str((image.attrs.get("RepoDigests") or [image.id])[0])


def pull_failure(ref: str, reason: str) -> BrokenStack:
    hint = _NGC_LOGIN if ref.startswith("nvcr.io/") else "Check the name, and `docker login` if it is private."
    return BrokenStack(f"{ref} cannot be pulled: {reason.rstrip('.')}. {hint}")


def obtain(client: docker.DockerClient, ref: str, log: Log) -> Image:
    try:
        if image := find(client, ref):
            return image
        repository, tag = parse_repository_tag(ref)
        # The low-level call, because images.pull() drops errors that come midway.
        for event in client.api.pull(repository, tag=tag or "latest", stream=True, decode=True):
            if "error" in event:
                raise pull_failure(ref, event["error"])
            log(" ".join(str(event[key]) for key in ("status", "id", "progress") if key in event))
        return client.images.get(ref)
    except ENGINE_ERRORS as error:
        raise pull_failure(ref, explain(error)) from None


def recipe() -> list[str]:
    return [(paths.IMAGES / name).read_text(encoding="utf-8") for name in RECIPE]


def tag_for(layer: Layer, parent: Image) -> str:
    return f"{REPOSITORY}:{layer.digest(str(parent.id), *recipe())}"


def _context(layer: Layer, env: dict[str, str]) -> io.BytesIO:
    files = {name: (paths.IMAGES / name).read_bytes() for name in RECIPE}
    files["layer.sh"] = f"PYTHON={shlex.quote(layer.python)}\nset -- {shlex.join(layer.arguments)}\n".encode()
    files["ca.pem"] = indexes.certificates(env).encode()
    files["uv"] = Path(uv.find_uv_bin()).read_bytes()
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    context.seek(0)
    return context


def _discard(client: docker.DockerClient, output: list[str], parent: Image) -> None:
    """Remove what an unfinished build made: its running step and its untagged layers."""
    text = "\n".join(output)
    steps = re.findall(r"---> Running in (\w+)", text)
    if steps:
        for _ in range(60):
            try:
                client.api.remove_container(steps[-1], force=True)
            except NotFound:
                break
            except ENGINE_ERRORS:
                time.sleep(1)  # the engine is removing it too
    made = re.findall(r"---> ([0-9a-f]{12})$", text, re.MULTILINE)
    if made and made[-1] not in str(parent.id):
        with contextlib.suppress(*ENGINE_ERRORS):
            client.api.remove_image(made[-1])


def build(client: docker.DockerClient, layer: Layer, parent: Image, torch_index: str | None, log: Log) -> Image:
    tag = tag_for(layer, parent)
    if image := find(client, tag):
        return image
    env = indexes.for_layer(layer, torch_index)
    output: list[str] = []
    try:
        events = client.api.build(
            fileobj=_context(layer, env),
            custom_context=True,
            tag=tag,
            buildargs={"BASE": str(parent.id), "FTP_PROXY": indexes.build_settings(env)},
            network_mode="host",  # so that the build reaches whatever index or proxy the host reaches
            rm=True,
            forcerm=True,
            decode=True,
        )
        for event in events:
            for line in strip_ansi(event.get("stream", "")).splitlines():
                output.append(line)
                log(line)
            if "error" in event:
                said = [line for line in output if not re.match(r"Step \d|\s*--->|Removing intermediate", line)]
                raise children.build_failure("the build failed: " + (children.failure(said) or event["error"]))
        return client.images.get(tag)
    except BaseException as error:
        with interrupts.deferred():
            _discard(client, output, parent)
        if isinstance(error, ENGINE_ERRORS):
            raise children.build_failure(f"the build failed: {explain(error)}") from None
        raise


def packages(client: docker.DockerClient, image: Image) -> tuple[str, list[str]]:
    """The Python version and the packages that install.sh listed in a built image."""
    with interrupts.deferred():
        container = client.containers.create(str(image.id), ["true"], network_mode="none")
        try:
            chunks, _ = container.get_archive("/opt/stack/stackproof-packages.txt")
            with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
                stream = archive.extractfile(archive.getmembers()[0])
                python, *listed = (stream.read().decode() if stream else "").split()
        finally:
            container.remove(force=True)
    return python, listed
