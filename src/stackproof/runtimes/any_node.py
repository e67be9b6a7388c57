"""What holds for machines that this host cannot see, whichever way they are reached."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stackproof.accelerators import nvidia
from stackproof.accelerators.nvidia import Gpu
from stackproof.config import Config
from stackproof.errors import UsageError
from stackproof.runtimes.docker.runtime import DockerRuntime, NoEngine
from stackproof.stacks.spec import Stack
from stackproof.transport.channel import Opener

USUAL_GPUS_PER_NODE = 8
# A shell runs the first line of its input, and reads no further. So no variable is in a command or a manifest.
RUN_FIRST_LINE = 'IFS= read -r line && eval "$line"'
ENTERED = "stackproof-entered"  # printed in a container whose entrypoint has run our command


class Reached(NamedTuple):
    """One machine of a job that is already running, and how to know the job there."""

    name: str
    open_channel: Opener
    pid: int | None = None
    slurm_job: str | None = None


class Reach(NamedTuple):
    """The machines of a running job. A lost machine may be why the job hangs, so the others are still read."""

    reached: list[Reached]
    lost: list[str]  # a sentence on each


def expected_gpus(asked: int | None, device: str) -> list[Gpu]:
    """Return nameless GPUs to plan with before the nodes are seen, as many as were asked for."""
    count = 0
    if asked is not None and device != "cpu":
        count = asked
    elif device == "cuda":
        count = USUAL_GPUS_PER_NODE
    return [Gpu(index, uuid="", name="", driver="0", memory_mib=0, used_mib=0) for index in range(count)]


def list_gpus(run: Callable[[list[str]], str]) -> tuple[list[Gpu], str]:
    """Return a node's GPUs, and the reason to give if there are none.

    `run` runs a command on the node and returns both of its streams, or raises SmiError.
    """

    def smi(*arguments: str) -> str:
        output = run([nvidia.SMI, *arguments])
        nvidia.refuse_lost(output)
        return output

    try:
        return nvidia.list_gpus(smi), f"{nvidia.SMI} lists none"
    except nvidia.SmiError as error:
        return [], str(error)


def _on_one_line(word: str) -> str:
    return shlex.quote(word).replace("\n", "'\"$newline\"'")


def first_line(env: Mapping[str, str], script: str, arguments: Sequence[str]) -> bytes:
    """Return the line for RUN_FIRST_LINE that runs a shell script with these variables and arguments."""
    steps = ["newline=$(printf '\\n.')", "newline=${newline%.}"]
    steps.append("set -- " + " ".join(map(_on_one_line, arguments)))
    steps += [f"export {_on_one_line(f'{name}={value}')}" for name, value in env.items()]
    steps.append(f"eval {_on_one_line(script)}")
    return ("; ".join(steps) + "\n").encode(errors="surrogateescape")


def is_built(stack: Stack) -> bool:
    """Tell whether the stack's image is made on this host, and so must be sent or pushed."""
    return stack.kind == "built" or stack.is_derived


def refuse_local_forms(stacks: Sequence[Stack]) -> None:
    for stack in stacks:
        if stack.kind == "own":
            raise UsageError("`self` is the image that this runs in. Name it for the nodes, as in image:REF.")
        if stack.is_file:
            raise UsageError(f"{stack.name} is a file for pyxis or Apptainer, which only --runtime slurm runs.")


def builder(stacks: Sequence[Stack], config: Config, throwaway: bool) -> DockerRuntime | None:
    """Return this host's Docker, which builds images for the nodes, or None if it is absent and not needed."""
    try:
        return DockerRuntime(config, throwaway)
    except NoEngine as reason:
        built = [stack.name for stack in stacks if is_built(stack)]
        if built:
            raise UsageError(
                f"{built[0]} is built as an image on this host, but {reason}. Start Docker, or name an image."
            ) from None
        return None
