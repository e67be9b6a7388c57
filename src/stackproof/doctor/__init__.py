"""Checks of this host, and of the stacks against it. They only read."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from stackproof.accelerators.nvidia import Gpu
from stackproof.config import Config
from stackproof.doctor import gpus as on_gpus
from stackproof.doctor import host, load, stacks
from stackproof.runtimes.choose import RuntimeSelection
from stackproof.runtimes.docker import queries
from stackproof.stacks.spec import Stack
from stackproof.store import DoctorResult
from stackproof.system.load import now


def examine_stacks(chosen: Sequence[Stack], gpus: Sequence[Gpu], engine: queries.Engine = None) -> list[DoctorResult]:
    return [line for stack in chosen for line in stacks.against_gpus(stack, gpus, engine)]


def examine(
    chosen: Sequence[Stack],
    config: Config,
    gpus: Sequence[Gpu],
    choice: RuntimeSelection | None,
    gpu_line: DoctorResult,
) -> list[DoctorResult]:
    """Run every check of this host. `choice` is how the stacks will run, where that is known."""
    needs = choice.needs if choice else None
    if choice:
        in_containers = any(choice.runtime.in_container(stack) for stack in chosen)
    else:
        in_containers = any(stack.kind in ("built", "image") for stack in chosen)
    engine = queries.connect()
    # Each waits on another program, and a sick host makes those slow.
    with ThreadPoolExecutor() as pool:
        parts = [
            pool.submit(lambda: [host.engine(engine, chosen), host.toolkit(engine, gpus, in_containers), gpu_line]),
            pool.submit(lambda: examine_stacks(chosen, gpus, engine)),
            pool.submit(lambda: [on_gpus.busy(gpus), on_gpus.peer_access(gpus), on_gpus.topology(gpus)]),
            pool.submit(lambda: [on_gpus.acs(gpus), on_gpus.iommu(gpus)]),
            pool.submit(lambda: [host.shared_memory(config), host.memlock(), host.interfaces(chosen)]),
            pool.submit(lambda: [host.name_lookups(), host.disk(engine, needs), load.line(now())]),
        ]
        return [line for part in parts for line in part.result()]
