"""The stack of a standalone image runs as plain processes beside stackproof, started through the image's entrypoint."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from stackproof.accelerators import nvidia
from stackproof.config import Config
from stackproof.errors import BrokenStack, UsageError
from stackproof.runtimes.any_container import ENTERED, SCRIPT, Entrypoints, write_script
from stackproof.runtimes.interface import Log, Runtime, Started, StartRequest
from stackproof.runtimes.own_image import entering
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared
from stackproof.system import children, debug, own_image
from stackproof.transport.shared_folder import SharedFolder, supervise_arguments
from stackproof_suites.protocol import Network
from stackproof_suites.system import network
from stackproof_suites.system.procs import KILL_LIMIT_S


def _knows_its_name() -> bool:
    """Tell whether the container's name resolves. Without a network, only root can add it to /etc/hosts."""
    try:
        return bool(socket.getaddrinfo(socket.gethostname(), None))
    except OSError:
        return False


def _enter() -> None:
    entering.become_the_images_user()
    with contextlib.suppress(OSError):  # Apptainer may hide it
        os.chdir(own_image.read().workdir or "/")


def _stop(process: subprocess.Popen[bytes], exchange: Path) -> None:
    """Stop the supervisor's reaper first, since an entrypoint that does not `exec` would not pass the signal on."""
    if process.poll() is None:
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            os.kill(int((exchange / ENTERED).read_text()), signal.SIGTERM)
            process.wait(KILL_LIMIT_S)
    children.stop(process)


class OwnImageRuntime(Runtime):
    name = "standalone"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._entrypoints = Entrypoints(config.container)

    def place(self, stacks: Sequence[Stack], locked: Mapping[str, Prepared]) -> str:
        if network.interfaces() == ["lo"] and not _knows_its_name():
            raise UsageError(
                "This container's name does not resolve, and torch needs that. Start it with --hostname localhost."
            )
        return "This image's own stack runs in place."

    def prepare(self, stack: Stack, log: Log, lock: Prepared | None = None) -> Prepared:
        built = Prepared.model_validate_json((own_image.FOLDER / own_image.BUILD).read_bytes())
        return built.model_copy(update={"runtime": self.name})

    def start(self, request: StartRequest, cleanup: contextlib.ExitStack) -> Started:
        folder = SharedFolder(request.setup, cleanup)
        folder.path.parent.chmod(0o711)  # the image's user must get through
        has_run = write_script(folder.path)
        entrypoint = self._entrypoints.override(self.name)
        if entrypoint is None:
            entrypoint = own_image.read().entrypoint
        script = ["sh", str(folder.path / SCRIPT), *supervise_arguments(folder.path), str(folder.path)]
        command = [*entrypoint, *script]
        env = entering.environment() | nvidia.process_environment(request.gpus) | request.stack.env
        debug.command(command)
        with open(folder.log_path, "ab") as out:
            try:
                process = children.start(command, env, out, setup=_enter)
            except OSError as error:
                raise BrokenStack(f"{command[0]} cannot be run: {error.strerror}") from None
        cleanup.callback(_stop, process, folder.path)
        reach = Network.LOOPBACK_ONLY if network.interfaces() == ["lo"] else Network.HOST
        started = Started(folder, lambda: process.poll() is None, reach)
        if entrypoint:
            started.entrypoint = self._entrypoints.to_check(self.name, has_run)
        return started
