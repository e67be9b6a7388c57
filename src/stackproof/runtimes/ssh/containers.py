"""The command that starts a stack's container on a host. Its settings are those of a container on this host."""

import secrets
import shlex
from collections.abc import Collection, Sequence

from stackproof.accelerators import nvidia
from stackproof.accelerators.nvidia import Gpu
from stackproof.config import Container
from stackproof.errors import BrokenStack, HarnessFault
from stackproof.runtimes.any_container import INFINIBAND, does_not_start
from stackproof.runtimes.any_node import ENTERED, RUN_FIRST_LINE
from stackproof.runtimes.docker.containers import CAPABILITIES, LIMITS, REFUSALS, WANTS_CDI
from stackproof.runtimes.ssh.host import Failed
from stackproof.runtimes.ssh.survey import HostFacts
from stackproof.stacks.spec import Stack
from stackproof.system import owner, units

OWNER_LABEL = "stackproof.owner"
ENGINE_FAILED = 125  # the exit code of `docker run` and of `podman run`
# Docker takes any missing or forbidden file for the command, even one of the host's, and so gives 126 or 127.
_NOT_STARTED = ("125", "126", "127")
BY_REQUEST = "gpus"  # once the engine has refused this, GPUs are given by CDI
ENTRYPOINT = "entrypoint"  # among the refusals, if it does not run its arguments
IDLE_LIMIT_S = 60
_REFUSALS = REFUSALS | {BY_REQUEST: WANTS_CDI}


def _gpu_options(facts: HostFacts, settings: Container, gpus: Sequence[Gpu], refused: Collection[str]) -> list[str]:
    if not gpus:
        return [f"--env={name}={value}" for name, value in nvidia.container_environment(False).items()]
    # Podman takes a plain GPU request and ignores it.
    if settings.gpus == "cdi" or (settings.gpus == "auto" and (facts.engine == "podman" or BY_REQUEST in refused)):
        return [f"--device={nvidia.cdi_name(gpu)}" for gpu in gpus]
    return ['--gpus="device={}"'.format(",".join(gpu.uuid or str(gpu.index) for gpu in gpus))]


def run_command(
    facts: HostFacts, settings: Container, stack: Stack, image: str, gpus: Sequence[Gpu], refused: Collection[str] = ()
) -> list[str]:
    """It removes itself when its first process ends, and that ends with its input."""
    options = ["--rm", "--interactive", "--pull=never", "--network=host", "--no-healthcheck", "--log-driver=none"]
    options.append(f"--label={OWNER_LABEL}={owner.name()}")
    ipc = "private" if stack.shm_size else settings.ipc
    options.append(f"--ipc={ipc}")
    if ipc != "host":
        options.append(f"--shm-size={units.parse_bytes(stack.shm_size or settings.shm_size)}")
    optional = {name: f"--ulimit={name}={value}:{value}" for name, value in LIMITS.items()}
    optional |= {name: f"--cap-add={name}" for name in CAPABILITIES} | {"init": "--init"}
    options += [option for name, option in optional.items() if name not in refused]
    devices = [*settings.devices, INFINIBAND] if facts.has_infiniband else settings.devices
    options += [f"--device={device}" for device in dict.fromkeys(devices)]
    options += [f"--volume={mount}" for mount in settings.mounts]
    options += _gpu_options(facts, settings, gpus, refused)
    command = ["sh", "-c", RUN_FIRST_LINE]
    if settings.entrypoint is not None or ENTRYPOINT in refused:
        command = [*(settings.entrypoint or []), *command]
        program = command.pop(0)
        options.append(f"--entrypoint={program}")
    return [str(facts.engine), "run", *options, image, *command]


def _try_idle(facts: HostFacts, command: list[str]) -> tuple[str, str]:
    """The exit code and the output of a container that only says that it was entered. A server is not left running."""
    name = f"stackproof-{secrets.token_hex(6)}"
    run = shlex.join(["timeout", "-s", "KILL", str(IDLE_LIMIT_S), *command[:2], f"--name={name}", *command[2:]])
    script = f"echo echo {ENTERED} | {run} 2>&1; code=$?; {facts.engine} rm --force {name} > /dev/null 2>&1"
    try:
        *lines, code = facts.host.run(f"{script}; printf '\\n%s' $code").splitlines()
    except Failed as error:
        raise HarnessFault(f"{facts.engine} failed on {facts.host.name}: {error}") from None
    return code, " ".join(" ".join(lines).split())


def find_refusals(facts: HostFacts, settings: Container, stack: Stack, image: str, gpus: Sequence[Gpu]) -> list[str]:
    """Start the container idle, with fewer settings each time that one is in the way. Gives those."""
    refused: list[str] = []
    while True:
        code, said = _try_idle(facts, run_command(facts, settings, stack, image, gpus, refused))
        # An entrypoint that only prints its arguments does not print this, which came by the input.
        if ENTERED in said.split():
            return refused
        more = [name for name, words in _REFUSALS.items() if any(word in said.lower() for word in words)]
        if code != str(ENGINE_FAILED) and settings.entrypoint is None:
            more.append(ENTRYPOINT)
        more = [name for name in more if name not in refused]
        if not more:
            what = f"the container does not start on {facts.host.name}"
            if code in _NOT_STARTED:
                raise does_not_start(what, said[-600:], bool(gpus))
            raise BrokenStack(f"{what}: {said[-600:]}")
        refused.append(more[0])


def notes(stack: Stack, refused: Collection[str]) -> list[str]:
    dropped = sorted(set(refused) - {BY_REQUEST, ENTRYPOINT})
    said = [f"An engine refused the container's {name} setting, so it was dropped." for name in dropped]
    if ENTRYPOINT in refused:
        said.append(
            f"The entrypoint of {stack.name} did not run the command that it was given. "
            "It was left out, and with it whatever it sets up."
        )
    return said
