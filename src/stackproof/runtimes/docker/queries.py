"""What the doctor asks the Docker engine. An engine that does not answer gives empty answers."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import docker
from packaging.version import Version

from stackproof.errors import UsageError, suggest
from stackproof.runtimes.docker import images
from stackproof_suites.system import procs

LIMIT_S = 5
CONTAINERD_FOLDER = Path("/var/lib/containerd")
Engine = docker.DockerClient | None


def connect() -> Engine:
    with contextlib.suppress(*images.ENGINE_ERRORS):
        client = docker.from_env(timeout=LIMIT_S)
        client.ping()
        return client
    return None


def info(engine: Engine) -> dict[str, Any]:
    with contextlib.suppress(*images.ENGINE_ERRORS):
        return dict(engine.info()) if engine else {}
    return {}


def image_folder(about: Mapping[str, Any]) -> Path:
    """Return the folder in which an engine keeps its images. Docker's containerd store ignores data-root."""
    driver_type = dict(about.get("DriverStatus") or []).get("driver-type", "")
    if driver_type.startswith("io.containerd.snapshotter") and CONTAINERD_FOLDER.exists():
        return CONTAINERD_FOLDER
    return Path(str(about.get("DockerRootDir") or "/var/lib/docker"))


def podman_release(client: docker.DockerClient) -> Version | None:
    """Return Podman's version, or None if the engine is Docker."""
    about = client.version()
    components = [component["Name"] for component in about.get("Components") or []]
    if "Podman Engine" not in components:
        return None
    return Version(about["Version"].partition("-")[0])


def image_environment(engine: Engine, ref: str) -> dict[str, str]:
    """Return the variables of an image, or none if it has not been pulled."""
    with contextlib.suppress(*images.ENGINE_ERRORS):
        image = engine and images.find(engine, ref)
        if image:
            return images.environment(image)
    return {}


def first_process(name_or_id: str) -> int:
    """Return the PID on this host of the process that a running container was started with."""
    engine = connect()
    if not engine:
        raise UsageError("Docker does not answer this user. Use sudo, or give the PID of a rank, from `ps`.")
    running = {str(container.name): container for container in engine.containers.list(ignore_removed=True)}
    by_id = [container for container in running.values() if str(container.id).startswith(name_or_id)]
    chosen = running.get(name_or_id)
    if not chosen and len(by_id) == 1:
        chosen = by_id[0]
    if not chosen:
        hint = suggest(name_or_id, running, "`docker ps` lists those that are.")
        raise UsageError(f"No container {name_or_id!r} is running. {hint}")
    pid = int(chosen.attrs["State"]["Pid"])
    if str(chosen.id) not in procs.read(pid, "cgroup"):
        raise UsageError(f"The processes of {name_or_id} are not visible here. Run stackproof on Docker's own host.")
    return pid
