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
from stackproof.runtimes import container_settings
from stackproof.runtimes.any_container import INFINIBAND, SCRIPT, Entrypoints, does_not_start, write_script
from stackproof.runtimes.docker import queries
from stackproof.runtimes.docker.images import ENGINE_ERRORS, environment, explain
from stackproof.runtimes.docker.overlays import Overlays
from stackproof.runtimes.interface import Started, StartRequest
from stackproof.stacks.spec import Stack
from stackproof.system import debug, interrupts
from stackproof.transport.shared_folder import SharedFolder, supervise_arguments
from stackproof_suites.protocol import Network
from stackproof_suites.system.procs import KILL_LIMIT_S

LABEL = "stackproof"
HOSTNAME = "stackproof"
EXCHANGE = "/stackproof"
SCRATCH = "/stackproof-scratch"
FIRST_PODMAN_WITH_REQUESTS = Version("5.4")


def network_for(config: Container, env: dict[str, str]) -> str:
    if config.network != "auto":
        return config.network
    interfaces = {env.get(name) or "lo" for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")}
    return "none" if interfaces <= {"lo", "=lo"} else "host"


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
    """Return the mounts in the SDK's dictionary form.

    In a string, the SDK reads a mode such as rw,z as part of the path, which Podman refuses.
    """
    by_source: dict[str, dict[str, str]] = {}
    for mount in mounts:
        source, _, rest = mount.partition(":")
        target, _, mode = rest.partition(":")
        place = {"bind": target or source, "mode": mode or "rw"}
        while source in by_source:  # one folder in two places
            source += "/."
        by_source[source] = place
    return by_source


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
    """A starter of containers, which remembers what the engine has refused and does not ask for that again."""

    def __init__(self, client: docker.DockerClient, config: Container) -> None:
        self._client = client
        self._config = config
        self._refused: list[str] = []
        self._entrypoints = Entrypoints(config)
        self.podman = queries.podman_release(client)

    def _gpu_requests(self, gpus: Sequence[Gpu], by_cdi: bool) -> list[DeviceRequest]:
        if not gpus:
            return []
        if self.podman and self.podman < FIRST_PODMAN_WITH_REQUESTS:
            raise Halted(
                f"Podman {self.podman} gives no GPU through its socket. Upgrade to {FIRST_PODMAN_WITH_REQUESTS}, pass "
                "--runtime venv, or start an image from `build --standalone` with `podman run`"
            )
        return [gpu_request(gpus, by_cdi)]

    def options(self, stack: Stack, exchange: Path, gpus: Sequence[Gpu], network: str) -> dict[str, Any]:
        """Return the SDK's arguments for a stack's container, except for the entrypoint."""
        # A RoCE device fails without its network interface, and MPI tries every device that it sees.
        rdma_devices = [INFINIBAND] if os.path.isdir(INFINIBAND) and network != "none" else []
        settings = container_settings.choose(self._config, stack, bool(self.podman), self._refused, rdma_devices)
        options: dict[str, Any] = {
            "command": ["sh", f"{EXCHANGE}/{SCRIPT}", *supervise_arguments(EXCHANGE), SCRATCH],
            "name": f"stackproof-{uuid.uuid4().hex[:12]}",
            "labels": {LABEL: str(exchange)},
            "auto_remove": True,  # also when this process is killed
            "init": settings.init,
            "environment": nvidia.container_environment(bool(gpus)) | stack.env,
            "volumes": volumes([f"{exchange}:{EXCHANGE}:rw,z", *self._config.mounts]),
            "tmpfs": {SCRATCH: "exec,mode=1777"},  # compiled kernels are loaded from there
            "ipc_mode": settings.ipc,
            "shm_size": settings.shm_bytes,
            "network_mode": network,
            "ulimits": [Ulimit(name=name, soft=value, hard=value) for name, value in settings.limits.items()],
            "cap_add": settings.capabilities,
            "devices": settings.devices,
            "device_requests": self._gpu_requests(gpus, settings.gpus_by_cdi),
            "healthcheck": {"test": ["NONE"]},
        }
        if network == "none":
            # torchrun looks its own host name up, and loops for ever if that fails.
            options.update(hostname=HOSTNAME, extra_hosts={HOSTNAME: "127.0.0.1"})
        return options

    def _network(self, request: StartRequest, image: str) -> str:
        env = environment(self._client.images.get(image)) | request.stack.env
        if request.setup.watch and self._config.network == "auto":
            return "host"  # the user's own job may need more than loopback
        return network_for(self._config, env)

    def _create(
        self, request: StartRequest, image: str, network: str, exchange: Path, cleanup: contextlib.ExitStack
    ) -> DockerContainer:
        options = self.options(request.stack, exchange, request.gpus, network)
        entrypoint = self._entrypoints.override(image)
        if entrypoint is not None:
            options["entrypoint"] = entrypoint or [""]
        debug.log.debug("starting container %s from %s on network %s", options["name"], image, network)
        if request.protect:
            return self._create_protected(image, options, exchange, cleanup)
        return self._client.containers.create(image, **options)

    def _create_protected(
        self, image: str, options: dict[str, Any], exchange: Path, cleanup: contextlib.ExitStack
    ) -> DockerContainer:
        """Create the container with overlays in place of the user's mounts."""
        overlays = Overlays(self._client, self._config.mounts, exchange, options["labels"], cleanup)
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
        """Start the container, giving up each setting that is refused. Return it with its output and its network."""
        while True:
            container = None
            try:
                network = self._network(request, image)
                container = self._create(request, image, network, exchange, cleanup)
                output = container.attach(stream=True, logs=True)
                container.start()
                return container, output, network
            except ENGINE_ERRORS as error:
                if container:
                    _remove(container)
                if not isinstance(error, APIError):
                    raise HarnessFault(f"the Docker engine does not answer: {error}") from None
                setting = container_settings.next_refused(
                    explain(error), self._config, bool(self.podman), self._refused
                )
                if not setting:
                    raise does_not_start("the container does not start", explain(error), bool(request.gpus)) from None
                self._refused.append(setting)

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
        dropped = container_settings.dropped(self._refused)
        notes = [f"The engine refused the container's {name} setting, so it was dropped." for name in dropped]
        started = Started(folder, copier.is_alive, Network.LOOPBACK_ONLY if network == "none" else Network.HOST, notes)
        if any(container.attrs["Config"].get("Entrypoint") or ()):
            started.entrypoint = self._entrypoints.to_check(image, has_run)
        return started
