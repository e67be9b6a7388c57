"""Which runtime each stack gets, and whether the disk can take what they need."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stackproof.build import indexes
from stackproof.errors import UsageError
from stackproof.runtimes.docker import images
from stackproof.runtimes.docker.runtime import DockerRuntime
from stackproof.runtimes.interface import Need, Runtime
from stackproof.runtimes.slurm import allocation
from stackproof.runtimes.slurm.runtime import SlurmRuntime
from stackproof.runtimes.venv import VenvRuntime
from stackproof.stacks import catalog
from stackproof.stacks.config import Config, Container
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared
from stackproof.system import paths, units


@dataclass
class RuntimeSelection:
    runtimes: dict[str, Runtime]  # by stack name
    why: str
    needs: list[Need]
    container: Container
    slurm: SlurmRuntime | None = None

    @property
    def in_docker(self) -> bool:
        return any(isinstance(runtime, DockerRuntime) for runtime in self.runtimes.values())


def _connect(config: Config, throwaway: bool) -> tuple[DockerRuntime | None, str]:
    if os.environ.get("DOCKER_HOST", "").startswith("ssh://"):
        return None, "the Docker engine is on another host, which cannot mount this one's files"
    try:
        return DockerRuntime(config, throwaway), ""
    except images.ENGINE_ERRORS as error:
        denied = "Permission denied" in str(error)
        return None, "this user may not use the Docker engine" if denied else "the Docker engine does not answer"


def _for_built(wanted: str, engine: DockerRuntime | None, trouble: str, venv: Runtime) -> tuple[Runtime, str]:
    if wanted == "venv":
        return venv, "Virtual environments, as --runtime asks."
    if not engine:
        return venv, f"Virtual environments, because {trouble}."
    if not (no_base := engine.why_no_base()):
        why = "as --runtime asks" if wanted == "docker" else "because the engine answers"
        return engine, f"Docker, {why}. The base image is {engine.base}."
    advice = "`nox -s base` makes a base without a registry."
    if wanted == "docker":
        raise UsageError(f"The base image {no_base} {advice}")
    return venv, f"Virtual environments, because the base image {no_base} {advice}"


def _needs(
    stacks: Sequence[Stack], runtimes: Mapping[str, Runtime], config: Config, locks: Mapping[str, Prepared]
) -> list[Need]:
    needs: dict[str, Need] = {}
    for stack in stacks:
        missing = runtimes[stack.name].needs(stack, locks.get(stack.name))
        if missing and stack.kind == "built":
            indexes.refuse_unpublished(catalog.resolve(stack), config.torch_index)
        needs.update({need.key: need for need in missing})
    return list(needs.values())


def _on_slurm(stacks: Sequence[Stack], config: Config, minutes: int) -> RuntimeSelection:
    if not minutes:
        raise UsageError("Only `matrix` runs on Slurm. Run this command on a node, with --runtime docker or venv.")
    with_images = config.slurm.container != "venv" and any(stack.kind != "python" for stack in stacks)
    docker = _connect(config, False)[0] if with_images else None
    slurm = SlurmRuntime(config, allocation.Allocation(config.slurm, minutes), docker)
    runtimes: dict[str, Runtime] = dict.fromkeys((stack.name for stack in stacks), slurm)
    ways = {
        engine.name if (engine := slurm.engine(stack)) else "interpreters on the shared file system" for stack in stacks
    }
    why = f"Slurm, on {slurm.allocation.count} nodes, through {' and '.join(sorted(ways))}."
    return RuntimeSelection(runtimes, why, _needs(stacks, runtimes, config, {}), config.container, slurm)


def choose(
    stacks: Sequence[Stack],
    wanted: str,
    config: Config,
    locks: Mapping[str, Prepared] | None = None,
    throwaway: bool = False,
    minutes: int = 0,
) -> RuntimeSelection:
    """`minutes` is how long an allocation on Slurm must last."""
    if wanted == "slurm":
        return _on_slurm(stacks, config, minutes)
    for stack in (stack for stack in stacks if stack.is_file):
        raise UsageError(f"{stack.name} is a file for pyxis or Apptainer. Add --runtime slurm.")
    kinds = {stack.kind for stack in stacks}
    engine, trouble = None, "--runtime is venv"
    if wanted != "venv" and kinds != {"python"}:
        engine, trouble = _connect(config, throwaway)
        if wanted == "docker" and not engine:
            raise UsageError(f"--runtime is docker, but {trouble}. Check `docker info`, or pass --runtime venv.")
    venv = VenvRuntime(config.torch_index, throwaway)
    by_kind: dict[str, Runtime] = {"python": venv}
    why = []
    if "image" in kinds:
        if not engine:
            name = next(stack.name for stack in stacks if stack.kind == "image")
            raise UsageError(
                f"{name} is an image and needs Docker, but {trouble}. Use Docker, or leave that stack out."
            )
        by_kind["image"] = engine
        why.append("Images run in Docker.")
    if "built" in kinds:
        by_kind["built"], reason = _for_built(wanted, engine, trouble, venv)
        why.insert(0, reason)
    if "python" in kinds:
        why.append("Interpreters run in place.")
    runtimes = {stack.name: by_kind[stack.kind] for stack in stacks}
    return RuntimeSelection(runtimes, " ".join(why), _needs(stacks, runtimes, config, locks or {}), config.container)


def check_disk(needs: Sequence[Need]) -> None:
    by_disk: dict[int, tuple[Path, float]] = {}
    for need in needs:
        folder = paths.nearest_existing(need.folder)
        disk = folder.stat().st_dev
        by_disk[disk] = (folder, by_disk.get(disk, (folder, 0))[1] + need.disk_bytes)
    for folder, size in by_disk.values():
        free = shutil.disk_usage(folder).free
        if size > free:
            raise UsageError(
                f"Too little disk: these stacks need about {units.show_gb(size)} under {folder}, and "
                f"{units.show_gb(free)} is free. Free some space, or run fewer stacks at a time."
            )
