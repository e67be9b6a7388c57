"""Starting a stack's one container, with what the engine allows of what NCCL wants."""

import contextlib
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, NotFound
from docker.models.containers import Container as DockerContainer
from docker.types import DeviceRequest, Mount, Ulimit
from packaging.version import Version

from stackproof.accelerators import nvidia
from stackproof.accelerators.nvidia import Gpu
from stackproof.config import Container
from stackproof.errors import BadWorkload, Halted, HarnessFault
from stackproof.runtimes.any_container import ENTRYPOINT_LIMIT_S, INFINIBAND, SCRIPT, does_not_start, write_script
from stackproof.runtimes.docker import queries
from stackproof.runtimes.docker.images import ENGINE_ERRORS, environment, explain
from stackproof.runtimes.docker.overlays import Overlays
from stackproof.runtimes.interface import Entrypoint, Started, StartRequest
from stackproof.stacks.spec import Stack
from stackproof.system import debug, interrupts, units
from stackproof.transport.shared_folder import SharedFolder, supervise_arguments
from stackproof_suites.system.procs import KILL_LIMIT_S

LABEL = "stackproof"
HOSTNAME = "stackproof"
EXCHANGE = "/stackproof"
SCRATCH = "/stackproof-scratch"
LIMITS = {"memlock": -1, "stack": 64 << 20}  # as NGC recommends
CAPABILITIES = ("SYS_NICE", "SYS_PTRACE")  # for NCCL's NUMA calls, and for py-spy
# Given any limit, Podman forgets those that the host has set for processes and open files, and asks for more.
_OTHER_LIMITS = ("rlimit type 6", "rlimit type 7", "rlimit_nproc", "rlimit_nofile")
# How an engine words its refusal of each optional setting.
REFUSALS = {
    "memlock": ("rlimit type 8", "rlimit_memlock", *_OTHER_LIMITS),
    "stack": ("rlimit type 3", "rlimit_stack", *_OTHER_LIMITS),
    "SYS_NICE": ("sys_nice", "unable to apply caps"),
    "SYS_PTRACE": ("sys_ptrace", "unable to apply caps"),
    "init": ("docker-init", "catatonit"),
}

WANTS_CDI = ("could not select device driver", "invoking the nvidia container runtime hook directly")
FIRST_PODMAN_WITH_REQUESTS = Version("5.4")


def network_for(settings: Container, env: dict[str, str]) -> str:
    if settings.network != "auto":
        return settings.network
    named = {env.get(name) or "lo" for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")}
    return "none" if named <= {"lo", "=lo"} else "host"


def gpu_request(gpus: Sequence[Gpu], cdi: bool) -> DeviceRequest:
    if cdi:
        return DeviceRequest(driver="cdi", device_ids=[nvidia.cdi_name(gpu) for gpu in gpus])
    return DeviceRequest(device_ids=[gpu.uuid for gpu in gpus], capabilities=[["gpu"]])


def _remove(container: DockerContainer) -> None:
    limit = time.monotonic() + 30
    while True:
        try:
            container.remove(force=True, v=True)
        except NotFound:
            return
        except ENGINE_ERRORS as error:
            if not isinstance(error, APIError):  # the engine is out of reach; the container ends and removes itself
                return
            if time.monotonic() > limit:
                raise HarnessFault(f"container {container.name} cannot be removed: {explain(error)}") from None
            time.sleep(0.1)  # the engine is removing it too


def _stop(container: DockerContainer, copier: threading.Thread) -> None:
    with contextlib.suppress(*ENGINE_ERRORS):
        container.kill("SIGTERM")
        copier.join(KILL_LIMIT_S + 5)
    _remove(container)


def volumes(mounts: Sequence[str]) -> dict[str, dict[str, str]]:
    """Taken apart, since the SDK reads a mode such as rw,z in a string as part of the path, which Podman refuses."""
    found: dict[str, dict[str, str]] = {}
    for mount in mounts:
        source, _, rest = mount.partition(":")
        target, _, mode = rest.partition(":")
        place = {"bind": target or source, "mode": mode or "rw"}
        while source in found:  # one folder in two places
            source += "/."
        found[source] = place
    return found


def _copy_output(output: Iterable[bytes], log: Path) -> None:
    with open(log, "ab", buffering=0) as out, contextlib.suppress(OSError, *ENGINE_ERRORS):
        for chunk in output:
            out.write(chunk)


def check_mounting(client: docker.DockerClient, image: str) -> None:
    """Raise Halted if the engine cannot see this host's temporary files. It would mount an empty folder instead."""
    with interrupts.deferred(), tempfile.TemporaryDirectory(prefix="stackproof-") as folder:
        try:
            mount = Mount(EXCHANGE, folder, type="bind")
            _remove(client.containers.create(image, ["true"], mounts=[mount], network_mode="none"))
        except APIError as error:
            if folder in explain(error):
                raise Halted(
                    f"The Docker engine cannot see {os.path.dirname(folder)}, as happens with snap's Docker, with a "
                    "remote one, and inside a container. Set TMPDIR to a folder that both see, or pass --runtime venv"
                ) from None


class ContainerLauncher:
    """Remembers what the engine has refused, so that each thing is asked for only once."""

    def __init__(self, client: docker.DockerClient, settings: Container) -> None:
        self._client = client
        self._settings = settings
        self._dropped: list[str] = []
        self._without_entrypoint: set[str] = set()  # images
        self.podman = queries.podman_release(client)
        # Podman takes a plain GPU request and ignores it.
        self._cdi = settings.gpus == "cdi" or (settings.gpus == "auto" and bool(self.podman))

    def _devices(self, gpus: Sequence[Gpu], network: str) -> dict[str, Any]:
        paths = list(self._settings.devices)
        # A RoCE device fails without its network interface, and MPI tries every device that it sees.
        if os.path.isdir(INFINIBAND) and network != "none":
            paths.append(INFINIBAND)
        if gpus and self.podman and self.podman < FIRST_PODMAN_WITH_REQUESTS:
            raise Halted(
                f"Podman {self.podman} gives no GPU through its socket. Upgrade to {FIRST_PODMAN_WITH_REQUESTS}, pass "
                "--runtime venv, or start an image from `build --standalone` with `podman run`"
            )
        requests = [gpu_request(gpus, self._cdi)] if gpus else []
        return {"devices": list(dict.fromkeys(paths)), "device_requests": requests}

    def options(self, stack: Stack, exchange: Path, gpus: Sequence[Gpu], network: str) -> dict[str, Any]:
        settings = self._settings
        options: dict[str, Any] = {
            "command": ["sh", f"{EXCHANGE}/{SCRIPT}", *supervise_arguments(EXCHANGE), SCRATCH],
            "name": f"stackproof-{uuid.uuid4().hex[:12]}",
            "labels": {LABEL: str(exchange)},
            "auto_remove": True,  # also when this process is killed
            "init": "init" not in self._dropped,
            "environment": nvidia.container_environment(bool(gpus)) | stack.env,
            "volumes": volumes([f"{exchange}:{EXCHANGE}:rw,z", *settings.mounts]),
            "tmpfs": {SCRATCH: "exec,mode=1777"},  # compiled kernels are loaded from there
            "ipc_mode": "private" if stack.shm_size else settings.ipc,
            "shm_size": units.parse_bytes(stack.shm_size or settings.shm_size),
            "network_mode": network,
            "ulimits": [Ulimit(name=n, soft=v, hard=v) for n, v in LIMITS.items() if n not in self._dropped],
            "cap_add": [name for name in CAPABILITIES if name not in self._dropped],
            **self._devices(gpus, network),
            "healthcheck": {"test": ["NONE"]},
        }
        if network == "none":
            # torchrun looks its own host name up, and loops for ever if that fails.
            options.update(hostname=HOSTNAME, extra_hosts={HOSTNAME: "127.0.0.1"})
        if settings.entrypoint is not None:
            options["entrypoint"] = settings.entrypoint or [""]
        return options

    def _give_way(self, refusal: str) -> bool:
        """Change the one setting that the engine has refused. False if the trouble is elsewhere."""
        text = refusal.lower()
        if any(words in text for words in WANTS_CDI) and self._settings.gpus == "auto" and not self._cdi:
            self._cdi = True
            return True
        refused = [
            name for name, words in REFUSALS.items() if name not in self._dropped and any(w in text for w in words)
        ]
        self._dropped += refused[:1]
        return bool(refused)

    def _create_protected(
        self, image: str, options: dict[str, Any], exchange: Path, cleanup: contextlib.ExitStack
    ) -> DockerContainer:
        """With overlays in place of the user's mounts."""
        overlays = Overlays(self._client, self._settings.mounts, exchange, options["labels"], cleanup)
        binds = [f"{exchange}:{EXCHANGE}:rw,z", *overlays.binds]
        if self.podman or not overlays.folders:
            options = options | {"volumes": volumes([*binds, *overlays.for_podman()])}
            return self._client.containers.create(image, **options)
        options = options | {"volumes": volumes(binds), "mounts": overlays.for_docker()}
        container = self._client.containers.create(image, **options)
        try:
            overlays.give_owners(container)
        except APIError as error:  # this is when the engine first mounts them
            _remove(container)
            source, target = overlays.folders[0]
            raise BadWorkload(
                "No workload was started, because the Docker engine cannot lay an overlay over its mounts.",
                f"Mount each as {source}:{target}:ro, or as {source}:{target}:rw to allow real writes. "
                f"The engine said: {explain(error)}",
            ) from None
        return container

    def _run(
        self, request: StartRequest, image: str, exchange: Path, cleanup: contextlib.ExitStack
    ) -> tuple[DockerContainer, Iterable[bytes], str]:
        """Start the container, with fewer settings each time that one is refused. Also gives its output and network."""
        while True:
            container = None
            try:
                env = environment(self._client.images.get(image)) | request.stack.env
                network = network_for(self._settings, env)
                if request.setup.watch and self._settings.network == "auto":
                    network = "host"  # the user's own job may need more than loopback
                options = self.options(request.stack, exchange, request.gpus, network)
                if image in self._without_entrypoint:
                    options["entrypoint"] = [""]
                debug.log.debug("starting container %s from %s on network %s", options["name"], image, network)
                if request.protect:
                    container = self._create_protected(image, options, exchange, cleanup)
                else:
                    container = self._client.containers.create(image, **options)
                output = container.attach(stream=True, logs=True)
                container.start()
                return container, output, network
            except ENGINE_ERRORS as error:
                if container:
                    _remove(container)
                if not isinstance(error, APIError):
                    raise HarnessFault(f"the Docker engine does not answer: {error}") from None
                if not self._give_way(explain(error)):
                    raise does_not_start("the container does not start", explain(error), bool(request.gpus)) from None

    def start(self, request: StartRequest, cleanup: contextlib.ExitStack) -> Started:
        folder = SharedFolder(request.setup, cleanup)
        has_run = write_script(folder.path)
        # By id, so that a tag which moves during the run changes nothing.
        image = request.prepared.image_id or request.prepared.target
        container, output, network = self._run(request, image, folder.path, cleanup)
        # The stream ends when the container does, which spares asking the engine again and again.
        copier = threading.Thread(target=_copy_output, args=(output, folder.log_path), daemon=True)
        copier.start()
        cleanup.callback(_stop, container, copier)
        notes = [f"The engine refused the container's {name} setting, so it was dropped." for name in self._dropped]
        started = Started(folder, copier.is_alive, "loopback only" if network == "none" else "host", notes)
        has_one = any(container.attrs["Config"].get("Entrypoint") or ())
        if has_one and self._settings.entrypoint is None and image not in self._without_entrypoint:
            started.entrypoint = Entrypoint(has_run, lambda: self._without_entrypoint.add(image), ENTRYPOINT_LIMIT_S)
        return started
