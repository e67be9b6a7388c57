"""The two container engines of clusters: how each converts an image, and how each runs one."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import platformdirs
from docker.utils import parse_repository_tag

from stackproof.accelerators import nvidia
from stackproof.config import Config
from stackproof.errors import UsageError
from stackproof.runtimes.slurm.allocation import QUERY_LIMIT_S
from stackproof.system import children


@dataclass
class Wrapped:
    arguments: list[str]  # between srun's own options and the command
    env: dict[str, str]


@dataclass(frozen=True)
class Launch:
    """One start of an image."""

    image: str
    name: str  # the same for every start of one stack in a run
    mounts: Sequence[str]
    env: dict[str, str]
    gpus: bool
    entrypoint: bool


class Engine(Protocol):
    name: str
    suffix: str

    def convert(self, ref: str, local: bool, target: Path) -> list[str]:
        """The command that makes a file of an image, which is in a registry or in the `local` Docker engine."""

    def working_folders(self) -> list[Path]:
        """Where a conversion needs as much room again."""

    def on_nodes(self, ref: str) -> str | None:
        """What makes each node fetch an image itself, if the engine can do that."""

    def wrap(self, launch: Launch) -> Wrapped: ...

    def removal(self, name: str, job: str) -> list[str]:
        """The command that removes from a node what the starts of this name have left, if they leave anything."""


def _enroot_name(ref: str) -> str:
    """An image of a registry, in the one spelling that enroot has read since 3.5."""
    ref, _, digest = ref.partition("@")
    if digest:  # which a registry takes in place of a tag
        ref = f"{parse_repository_tag(ref)[0]}:{digest}"
    registry, slash, rest = ref.partition("/")
    if not slash or not ("." in registry or ":" in registry or registry == "localhost"):
        return ref
    return rest if registry in ("docker.io", "index.docker.io") else f"{registry}#{rest}"


class Pyxis:
    name = "pyxis"
    suffix = ".sqsh"

    def __init__(self, config: Config) -> None:
        self._config = config

    def convert(self, ref: str, local: bool, target: Path) -> list[str]:
        source = f"dockerd://{ref}" if local else f"docker://{_enroot_name(ref)}"
        return ["enroot", "import", "--output", str(target), source]

    def working_folders(self) -> list[Path]:
        cache = os.environ.get("ENROOT_CACHE_PATH") or platformdirs.user_cache_dir("enroot")
        return [Path(cache), Path(os.environ.get("ENROOT_TEMP_PATH") or tempfile.gettempdir())]

    def on_nodes(self, ref: str) -> str | None:
        return _enroot_name(ref)

    def wrap(self, launch: Launch) -> Wrapped:
        env = nvidia.enroot_environment(launch.gpus) | launch.env
        # Without a name, every step would unpack the whole image again.
        options = [f"--container-image={launch.image}", f"--container-name={launch.name}"]
        options += [f"--container-mounts={','.join(launch.mounts)}", "--container-workdir=/"]
        # By default the entrypoint is skipped, the home is mounted, and the image's variables beat ours.
        options.append("--container-entrypoint" if launch.entrypoint else "--no-container-entrypoint")
        options += ["--no-container-mount-home", "--container-writable", f"--container-env={','.join(env)}"]
        return Wrapped([*options, *self._config.slurm.container_options], env)

    def removal(self, name: str, job: str) -> list[str]:
        # The second is its name where the site keeps containers to their jobs.
        script = 'for name in "$@"; do enroot remove --force "$name"; done; exit 0'
        return ["/bin/sh", "-c", script, "sh", f"pyxis_{name}", f"pyxis_{job}_{name}"]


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

    def working_folders(self) -> list[Path]:
        return [Path(os.environ.get("APPTAINER_TMPDIR") or tempfile.gettempdir())]

    def on_nodes(self, ref: str) -> str | None:
        return None

    def wrap(self, launch: Launch) -> Wrapped:
        # `run` keeps the entrypoint, and `exec` skips it. Without the home, no user's packages or .nccl.conf leak in.
        verb = "run" if launch.entrypoint else "exec"
        options = ["--no-eval", "--no-mount=home,cwd", "--pwd=/"]
        if launch.gpus:
            options.append("--nv")
        options += [f"--bind={mount}" for mount in launch.mounts]
        prefix = "SINGULARITYENV_" if Path(self._program).name == "singularity" else "APPTAINERENV_"
        arguments = [self._program, verb, *options, *self._config.slurm.container_options, launch.image]
        return Wrapped(arguments, {prefix + name: value for name, value in launch.env.items()})

    def removal(self, name: str, job: str) -> list[str]:
        return []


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
