"""The engine, the limits, the network and the disk."""

import contextlib
import os
import resource
import shutil
import socket
import threading
from collections.abc import Sequence
from pathlib import Path

from stackproof.accelerators import nvidia
from stackproof.accelerators.nvidia import Gpu
from stackproof.builder import layers
from stackproof.config import Config
from stackproof.doctor.line import no_gpu
from stackproof.errors import UsageError
from stackproof.runtimes import choose
from stackproof.runtimes.docker import queries
from stackproof.runtimes.docker.queries import Engine
from stackproof.runtimes.interface import Need
from stackproof.stacks.spec import Stack
from stackproof.store import DoctorResult
from stackproof.system import own_image, paths, units

LOOKUP_LIMIT_S = 2.0
SHM_BYTES = 1 << 30  # what NCCL's guide asks for
INFINIBAND = Path("/sys/class/infiniband")


def engine(client: Engine, stacks: Sequence[Stack]) -> DoctorResult:
    if info := queries.info(client):
        name = "Podman" if "BuildahVersion" in info else "Docker"
        return DoctorResult("engine", "ok", f"{name} {info.get('ServerVersion')} answers.")
    fix = "Start Docker, and see that `docker info` works for this user."
    if any(stack.kind == "image" for stack in stacks):
        return DoctorResult("engine", "failure", "Docker does not answer, and image stacks need it.", fix)
    if all(stack.kind in ("python", "own") for stack in stacks):
        return DoctorResult("engine", "ok", "Docker does not answer, and these stacks do not need it.")
    return DoctorResult(
        "engine", "warning", "Docker does not answer, so stacks are built as virtual environments.", fix
    )


def toolkit(client: Engine, gpus: Sequence[Gpu], in_containers: bool) -> DoctorResult:
    if not gpus:
        return no_gpu("gpu-toolkit")
    if not in_containers:
        return DoctorResult("gpu-toolkit", "ok", "These stacks run in no container, so they do not need it.")
    if not client:
        return DoctorResult("gpu-toolkit", "could not check", "Docker does not answer.", "Only containers need it.")
    sign = nvidia.sign_of_container_toolkit(queries.info(client).get("Runtimes") or {})
    if sign:
        return DoctorResult("gpu-toolkit", "ok", f"The NVIDIA Container Toolkit is there: {sign}.")
    fix = "Install the NVIDIA Container Toolkit and restart Docker, or pass --runtime venv."
    return DoctorResult("gpu-toolkit", "failure", "Nothing here can pass a GPU into a container.", fix)


def shared_memory(config: Config) -> DoctorResult:
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError as error:
        return DoctorResult("shm", "failure", f"/dev/shm cannot be read: {error.strerror}.", "Mount a tmpfs there.")
    inside = free if config.container.ipc == "host" else units.parse_bytes(config.container.shm_size)
    if own_image.find():
        text = f"/dev/shm has {units.show_bytes(free)} free."
        if free < SHM_BYTES:
            return DoctorResult("shm", "warning", f"{text} NCCL and data loaders may run out.", own_image.SHM_ADVICE)
        return DoctorResult("shm", "ok", text)
    text = f"/dev/shm has {units.show_bytes(free)} free here, and {units.show_bytes(inside)} in containers."
    if min(free, inside) < SHM_BYTES:
        return DoctorResult(
            "shm", "warning", text, "Give it 1 GiB or more: shm_size in the config, or --shm-size in Docker."
        )
    return DoctorResult("shm", "ok", text)


def memlock() -> DoctorResult:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return DoctorResult("memlock", "ok", "Locked memory is unlimited.")
    text = f"Locked memory is limited to {units.show_bytes(limit)}"
    if any(INFINIBAND.glob("*")):
        fix = "Set memlock to unlimited in /etc/security/limits.conf, and LimitMEMLOCK=infinity for services."
        if own_image.find():
            fix = "Start the container with --ulimit memlock=-1."
        return DoctorResult("memlock", "warning", text + ", and RDMA needs more.", fix)
    return DoctorResult("memlock", "ok", text + ", which matters only with RDMA adapters, and there are none.")


def _matches(variable: str, value: str, present: list[str]) -> bool:
    """Tell whether the value of NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME selects an interface that is present."""
    if variable.startswith("GLOO"):
        return all(name in present for name in value.split(","))
    # For NCCL the names are prefixes, unless they follow "=". A leading "^" excludes them.
    names = tuple(value.lstrip("^=").split(","))
    if "=" in value[:2]:
        named = [interface for interface in present if interface in names]
    else:
        named = [interface for interface in present if interface.startswith(names)]
    if value.startswith("^"):
        return len(named) < len(present)
    return bool(named)


def interfaces(stacks: Sequence[Stack]) -> DoctorResult:
    present = [name for _, name in socket.if_nameindex()]
    for stack in stacks:
        env = stack.env if stack.kind == "image" else dict(os.environ) | stack.env
        for variable in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
            if env.get(variable) and not _matches(variable, env[variable], present):
                text = f"{variable}={env[variable]} matches no interface of this host."
                return DoctorResult("interfaces", "failure", text, f"Choose from: {', '.join(present)}.", stack.name)
    return DoctorResult("interfaces", "ok", f"This host has {', '.join(present)}, and no stack names another.")


def name_lookups() -> DoctorResult:
    name = socket.gethostname()
    answers: list[str | None] = []

    def look_up() -> None:
        try:
            answers.append(str(socket.getaddrinfo(name, None)[0][4][0]))
        except (OSError, UnicodeError):
            answers.append(None)
        with contextlib.suppress(OSError):  # torch's store asks this about each client
            socket.gethostbyaddr("127.0.0.1")

    # A lookup cannot be cancelled, so it is left behind if it is slow.
    thread = threading.Thread(target=look_up, daemon=True)
    thread.start()
    thread.join(LOOKUP_LIMIT_S)
    fix = f"Add {name} and localhost to /etc/hosts."
    if thread.is_alive():
        return DoctorResult(
            "name-lookups", "warning", f"A lookup takes over {LOOKUP_LIMIT_S:g} s, and each start waits.", fix
        )
    if not answers[0]:
        return DoctorResult(
            "name-lookups", "warning", f"{name} does not resolve, so torchrun hangs outside containers.", fix
        )
    return DoctorResult("name-lookups", "ok", f"{name} resolves at once, to {answers[0]}.")


def disk(client: Engine, needs: Sequence[Need] | None) -> DoctorResult:
    try:
        choose.check_disk(needs or [])
    except UsageError as error:
        return DoctorResult(
            "disk", "failure", str(error), "Free some space; `stackproof clean` lists what is stackproof's."
        )
    places = {"environments": paths.cache()}
    if about := queries.info(client):
        places["images"] = queries.image_folder(about)
    free = {what: shutil.disk_usage(paths.nearest_existing(folder)).free for what, folder in places.items()}
    text = " and ".join(f"{units.show_gb(size)} for {what}" for what, size in free.items()) + " is free."
    if needs is None and min(free.values()) < 2 * layers.TORCH_BYTES:
        return DoctorResult(
            "disk", "warning", text, "A torch release takes 6 GB, and twice that while Docker builds it."
        )
    return DoctorResult("disk", "ok", text)
