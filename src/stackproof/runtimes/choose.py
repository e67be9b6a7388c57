"""Opens a runtime by its name, places stacks in it, and checks that the disk can take what they need."""

import pkgutil
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stackproof.builder import indexes, requirements
from stackproof.config import Config
from stackproof.errors import UsageError
from stackproof.options.runtimes import RUNTIMES
from stackproof.runtimes.interface import Need, Runtime
from stackproof.stacks import catalog
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared
from stackproof.system import paths, units


@dataclass(frozen=True)
class RuntimeSelection:
    """How some stacks will run."""

    runtime: Runtime
    why: str
    needs: list[Need]


def open_runtime(name: str, config: Config, throwaway: bool = False) -> Runtime:
    factory = pkgutil.resolve_name(RUNTIMES[name])
    runtime: Runtime = factory(config, throwaway)
    return runtime


def place(runtime: Runtime, stacks: Sequence[Stack], locked: Mapping[str, Prepared]) -> RuntimeSelection:
    """Decide how the stacks will run. `locked` has the packages to rebuild a stack from, by the stack's name."""
    for stack in stacks:
        requirements.read(stack)  # so that a fault in a file is found before anything is built
    why = runtime.place(stacks, locked)
    needs: dict[str, Need] = {}
    for stack in stacks:
        missing = runtime.needs(stack, locked.get(stack.name))
        if missing and stack.kind == "built":
            indexes.refuse_unpublished(catalog.resolve(stack), runtime.config.torch_index)
        elif missing and stack.nccl and stack.nccl not in catalog.nccl_versions():
            indexes.refuse_unpublished_nccl(stack.nccl, None)
        needs.update({need.key: need for need in missing})
    return RuntimeSelection(runtime, why, list(needs.values()))


def check_disk(needs: Sequence[Need]) -> None:
    folders: dict[int, Path] = {}
    sizes: dict[int, float] = {}
    for need in needs:
        folder = paths.nearest_existing(need.folder)
        disk = folder.stat().st_dev
        folders[disk] = folder
        sizes[disk] = sizes.get(disk, 0) + need.disk_bytes
    for disk, folder in folders.items():
        free = shutil.disk_usage(folder).free
        if sizes[disk] > free:
            raise UsageError(
                f"Too little disk: these stacks need about {units.show_gb(sizes[disk])} under {folder}, and "
                f"{units.show_gb(free)} is free. Free some space, or run fewer stacks at a time."
            )
