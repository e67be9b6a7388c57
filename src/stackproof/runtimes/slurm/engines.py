"""The two container engines of clusters: how each converts an image, and how each runs one."""

import contextlib
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stackproof.accelerators import nvidia
from stackproof.errors import UsageError
from stackproof.runtimes.slurm.allocation import QUERY_LIMIT_S
from stackproof.stacks.config import Config
from stackproof.system import children


@dataclass
class Wrapped:
    arguments: list[str]  # between srun's own options and the command
    env: dict[str, str]


class Engine(Protocol):
    name: str
    suffix: str

    def convert(self, ref: str, local: bool, target: Path) -> list[str]:
        """The command that makes a file of an image, which is in a registry or in the `local` Docker engine."""

    def wrap(self, image: str, mounts: Sequence[str], env: dict[str, str], gpus: bool) -> Wrapped: ...


class Pyxis:
    name = "pyxis"
    suffix = ".sqsh"

    def __init__(self, config: Config) -> None:
        self._config = config

    def convert(self, ref: str, local: bool, target: Path) -> list[str]:
        registry, slash, rest = ref.partition("/")
        named = slash and ("." in registry or ":" in registry or registry == "localhost")
        if local:
            source = f"dockerd://{ref}"
        elif named:
            source = f"docker://{registry}#{rest}"
        else:
            source = f"docker://{ref}"
        return ["enroot", "import", "--output", str(target), source]

    def wrap(self, image: str, mounts: Sequence[str], env: dict[str, str], gpus: bool) -> Wrapped:
        env = nvidia.container_environment(gpus) | env
        entrypoint = (
            "--no-container-entrypoint" if self._config.container.entrypoint == [] else "--container-entrypoint"
        )
        options = [f"--container-image={image}", f"--container-mounts={','.join(mounts)}", "--container-workdir=/"]
        # By default the entrypoint is skipped, the home is mounted, and the image's variables beat ours.
        options += [entrypoint, "--no-container-mount-home", "--container-writable", f"--container-env={','.join(env)}"]
        return Wrapped([*options, *self._config.slurm.container_options], env)


class Apptainer:
    name = "apptainer"
    suffix = ".sif"

    def __init__(self, config: Config, program: str) -> None:
        self._config = config
        self._program = program

    def convert(self, ref: str, local: bool, target: Path) -> list[str]:
        tagged = ref if ":" in ref.rpartition("/")[2] else f"{ref}:latest"
        return [
            self._program,
            "build",
            "--force",
            str(target),
            f"docker-daemon:{tagged}" if local else f"docker://{ref}",
        ]

    def wrap(self, image: str, mounts: Sequence[str], env: dict[str, str], gpus: bool) -> Wrapped:
        # `run` keeps the entrypoint, and `exec` skips it. Without the home, no user's packages or .nccl.conf leak in.
        verb = "exec" if self._config.container.entrypoint == [] else "run"
        options = ["--no-eval", "--no-mount=home,cwd", "--pwd=/"]
        if gpus:
            options.append("--nv")
        options += [f"--bind={mount}" for mount in mounts]
        prefix = "SINGULARITYENV_" if Path(self._program).name == "singularity" else "APPTAINERENV_"
        arguments = [self._program, verb, *options, *self._config.slurm.container_options, image]
        return Wrapped(arguments, {prefix + name: value for name, value in env.items()})


def _has_pyxis() -> bool:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return "--container-image" in children.run(["srun", "--help"], QUERY_LIMIT_S).stdout
    return False


def available(config: Config) -> list[Engine]:
    """What was asked for, or else what the site has, the preferred one first."""
    wanted = config.slurm.container
    program = shutil.which("apptainer") or shutil.which("singularity")
    if wanted != "auto":
        both: list[Engine] = [Pyxis(config), Apptainer(config, program or "apptainer")]
        return [engine for engine in both if engine.name == wanted]
    found: list[Engine] = [Pyxis(config)] if _has_pyxis() else []
    return found + ([Apptainer(config, program)] if program else [])


def require(wanted: str) -> None:
    if wanted not in ("auto", "venv", *(engine.name for engine in available(Config()))):
        raise UsageError(f"--container is {wanted}, which this site does not have. Load its module, or pass auto.")
