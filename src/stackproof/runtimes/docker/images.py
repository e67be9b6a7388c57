"""Finding, pulling and building images through the Docker SDK."""

import contextlib
import io
import json
import re
import shlex
import tarfile
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import docker
import requests
import uv
from docker import auth
from docker.credentials import StoreError
from docker.errors import APIError, DockerException, NotFound
from docker.models.images import Image
from docker.utils import parse_repository_tag

from stackproof.builder import indexes, requirements
from stackproof.builder.layer import Layer
from stackproof.builder.layers import IMAGES_OWN
from stackproof.builder.requirements import Requirements
from stackproof.errors import HarnessFault
from stackproof.runtimes.interface import Log
from stackproof.system import children, interrupts, paths
from stackproof.system.text import strip_ansi

REPOSITORY = "stackproof/stack"
RECIPE = ("Dockerfile", "Dockerfile.on-image", "install.sh", "swap_nccl.py", "warm.py")
BUILD_FOLDER = "/opt/stackproof-build"
ENGINE_ERRORS = (DockerException, StoreError, requests.RequestException)
_NGC_LOGIN = "If it needs a login, run `docker login nvcr.io` with the user $oauthtoken and an NGC API key."


def explain(error: Exception) -> str:
    return str(getattr(error, "explanation", None) or error)


def find(client: docker.DockerClient, ref: str) -> Image | None:
    try:
        return client.images.get(ref)
    except NotFound:
        return None


def environment(image: Image) -> dict[str, str]:
    env = {}
    for entry in image.attrs["Config"].get("Env") or []:
        name, _, value = entry.partition("=")
        env[name] = value
    return env


def digest(image: Image) -> str:
    """Return the registry's digest, by which the image can be pulled again, or else the local id."""
    return str((image.attrs.get("RepoDigests") or [image.id])[0])


def error_in(event: Mapping[str, Any]) -> str | None:
    """Return the failure that an event of a pull, a push or a build reports. Engines are dropping `error`."""
    message: str | None = (event.get("errorDetail") or {}).get("message") or event.get("error")
    return message


def progress_in(event: Mapping[str, Any]) -> str:
    return " ".join(str(event[key]) for key in ("status", "id", "progress") if key in event)


def pull_failure(ref: str, reason: str) -> Exception:
    hint = _NGC_LOGIN if ref.startswith("nvcr.io/") else "Check the name, and `docker login` if it is private."
    return children.build_failure(f"{ref} cannot be pulled: {reason.rstrip('.')}. {hint}")


def login_for(ref: str, log: Log) -> dict[str, str]:
    """Return the user's login to an image's registry. A failing credential helper must not stop a public image."""
    try:
        return dict(auth.resolve_authconfig(auth.load_config(), auth.resolve_repository_name(ref)[0]) or {})
    except (DockerException, StoreError) as error:
        log(f"{children.NOTE}Docker's credential helper failed, so {ref} is tried without a login: {error}")
        return {}


def obtain(client: docker.DockerClient, ref: str, log: Log) -> Image:
    if image := find(client, ref):
        return image
    repository, tag = parse_repository_tag(ref)
    login = login_for(repository, log)
    try:
        # The low-level call, because images.pull() drops errors that come midway.
        for event in client.api.pull(repository, tag=tag or "latest", stream=True, decode=True, auth_config=login):
            if problem := error_in(event):
                raise pull_failure(ref, problem)
            log(progress_in(event))
        return client.images.get(ref)
    except APIError as error:
        raise pull_failure(ref, explain(error)) from None


def recipe() -> list[str]:
    return [(paths.IMAGES / name).read_text(encoding="utf-8") for name in RECIPE]


def tag_for(layer: Layer, parent: Image) -> str:
    return f"{REPOSITORY}:{layer.digest(str(parent.id), *recipe())}"


def _context(layer: Layer, env: dict[str, str]) -> io.BytesIO:
    files = {name: (paths.IMAGES / name).read_bytes() for name in RECIPE}
    script = [f"PYTHON={shlex.quote(layer.python)}", f"NCCL={shlex.quote(layer.nccl or '')}"]
    files["layer.sh"] = "\n".join([*script, f"set -- {shlex.join(layer.arguments)}\n"]).encode()
    wanted = layer.requirements or Requirements()
    files |= {name: "".join(line + "\n" for line in lines).encode() for name, lines in wanted.public.items()}
    files |= {f"{requirements.ARCHIVES}/{name}": path.read_bytes() for name, path in wanted.archives.items()}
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


def _build_failure(problem: str, output: list[str]) -> Exception:
    """Return the error for a failed build. Only a failure of the install itself can be the stack's fault."""
    if not re.search(r"non-zero code|exit status|executable file not found", problem):
        return HarnessFault(f"the engine could not build it: {problem}")
    lines = [line for line in output if not re.match(r"(?i)Step \d|\s*--+>|Removing intermediate", line)]
    return children.build_failure("the build failed: " + (children.failure(lines) or problem), lines)


def forget_logins(api: docker.APIClient) -> None:
    """Keep the SDK from running every credential helper before a build, and from stopping at one that has expired.

    Pulls and pushes are not affected, since each is given its login by `login_for`.
    """
    # The SDK replaces an empty config with the user's, so this one has an entry for a registry that cannot exist.
    config: dict[str, object] = {"auths": {"stackproof.invalid": {}}}
    with tempfile.NamedTemporaryFile("w", prefix="stackproof-") as file:
        json.dump(config, file)
        file.flush()
        api.reload_config(file.name)


def build(client: docker.DockerClient, layer: Layer, parent: Image, torch_index: str | None, log: Log) -> Image:
    tag = tag_for(layer, parent)
    if image := find(client, tag):
        return image
    env = indexes.for_layer(layer, torch_index, log)
    private = layer.requirements.private if layer.requirements else {}
    arguments = {"BASE": str(parent.id), "FTP_PROXY": indexes.build_settings(env, private)}
    if layer.python == IMAGES_OWN:
        arguments["OWN_USER"] = parent.attrs["Config"].get("User") or "root"
    forget_logins(client.api)  # the parent is here already, so the build pulls nothing
    output: list[str] = []
    try:
        events = client.api.build(
            fileobj=_context(layer, env),
            custom_context=True,
            dockerfile="Dockerfile.on-image" if layer.python == IMAGES_OWN else "Dockerfile",
            tag=tag,
            buildargs=arguments,
            network_mode="host",  # so that the build reaches whatever index or proxy the host reaches
            rm=True,
            forcerm=True,
            decode=True,
        )
        for event in events:
            for line in strip_ansi(event.get("stream", "")).splitlines():
                output.append(line)
                log(line)
            if problem := error_in(event):
                raise _build_failure(problem, output)
        return client.images.get(tag)
    except BaseException:
        with interrupts.deferred():
            _discard(client, output, parent)
        raise


def packages(
    client: docker.DockerClient, image: Image, when: Literal["before", "after"] = "after"
) -> tuple[str, list[str]]:
    """Return the Python version and the packages that install.sh listed before or after its install."""
    with interrupts.deferred():
        container = client.containers.create(str(image.id), ["true"], network_mode="none")
        try:
            chunks, _ = container.get_archive(f"{BUILD_FOLDER}/{when}.txt")
            with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
                stream = archive.extractfile(archive.getmembers()[0])
                python, *listed = (stream.read().decode() if stream else "").split()
        finally:
            container.remove(force=True, v=True)
    return python, listed
