"""The other ways to name a backend, and DeviceMesh on top of them."""

from typing import Any, Optional

from stackproof_suites.api import device, optional, patterns
from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.api.registry import check, gpus
from stackproof_suites.protocol import Phase

NO_BACKEND_FOR_DEVICE = "No backend type associated with device type"


def _start(rank: Rank, backend: Optional[str], eager: bool = True) -> None:
    """Start as `rank.start` does, with this backend in place of the device's plain backend."""
    # The two came together: a group with a backend for each kind of device, and so a default for them.
    if not hasattr(dist.distributed_c10d, "BackendConfig"):
        raise Missing("no backend for each kind of device: this torch takes one plain name")
    options = rank.device.init_options() if eager else {}
    rank.phase(Phase.RENDEZVOUS)
    dist.init_process_group(
        backend, init_method=rank.tcp(), timeout=rank.timeout, rank=rank.rank, world_size=rank.size, **options
    )
    rank.joined()
    rank.phase(Phase.FIRST_COLLECTIVE)
    rank.all_reduce()
    rank.phase(Phase.WORK)


def _sum_on(rank: Rank, target: "torch.device", what: str, group: Any = None, members: Any = None) -> None:
    """Run one verified all-reduce, of a tensor on any device, in a group that torch has made."""
    data = rank.data()
    tensor = patterns.fill(torch.empty(256, device=target), data.row(rank.rank))
    with rank.collective("all_reduce"):
        dist.all_reduce(tensor, group=group)
    sources = [(member, 0) for member in members or range(rank.size)]
    rank.expect_pattern(tensor, data.combined(sources), what)


def _use_mesh(rank: Rank, backend: str) -> None:
    """Make a 2-D mesh, and sum along each of its dimensions."""
    width = 1 if rank.size % 2 else 2
    with rank.collective("init_device_mesh"):
        mesh = optional.init_device_mesh()(rank.device.kind, (rank.size // width, width))
    row, column = divmod(rank.rank, width)
    same_column = range(column, rank.size, width)
    same_row = range(row * width, (row + 1) * width)
    for dimension, members in enumerate((same_column, same_row)):
        what = f"all_reduce along dimension {dimension} of a mesh, with the backend {backend}"
        _sum_on(rank, rank.device.target, what, mesh.get_group(dimension), members)


def _leave(rank: Rank) -> None:
    rank.all_reduce()  # no rank destroys a group that another still uses
    rank.device.release()
    rank.leave()


@check("init/default-backend", "A job that names no backend", enough_ranks=2)
def default_backend(rank: Rank) -> None:
    with optional.perhaps_not_on_cpu(rank, "default backend"):  # early releases want NCCL too, GPU or not
        _start(rank, None, eager=False)
    _leave(rank)


@check(
    "init/default-backend-cpu",
    "A job that names no backend, and sums a metric on the CPU",
    needs=gpus(1),
    enough_ranks=2,
)
def default_backend_cpu(rank: Rank) -> None:
    """Sum a CPU tensor. Only some releases give such a job Gloo too, so only losing that is a finding."""
    _start(rank, None, eager=False)
    refusal = None
    try:
        _sum_on(rank, torch.device("cpu"), "all_reduce of a CPU tensor")
    except RuntimeError as error:
        if NO_BACKEND_FOR_DEVICE not in str(error):
            raise
        refusal = optional.first_line(error)
    _leave(rank)
    if refusal:
        raise Missing(f"no backend for CPU tensors unless one is named ({refusal})")


@check(
    "init/mixed-backend", "A job that sends CPU tensors over Gloo and GPU tensors over NCCL", starts=2, enough_ranks=4
)
def mixed_backend(rank: Rank) -> None:
    backend = "cpu:gloo,cuda:nccl" if isinstance(rank.device, device.Cuda) else "cpu:gloo"
    _start(rank, backend)
    _sum_on(rank, torch.device("cpu"), f"all_reduce of a CPU tensor, with the backend {backend}")
    try:
        _use_mesh(rank, backend)
        rank.shows("a DeviceMesh")
    except Missing as error:
        rank.note(f"the mesh left out: {error}")
    _leave(rank)


@check("init/device-mesh", "A DeviceMesh that cannot be made once device_id is passed", starts=2, enough_ranks=4)
def device_mesh(rank: Rank) -> None:
    """Make a mesh over a backend named by device. The training checks cover the backend's plain name."""
    optional.init_device_mesh()
    backend = f"{rank.device.kind}:{rank.device.backend}"
    _start(rank, backend)
    _use_mesh(rank, backend)
    _leave(rank)
