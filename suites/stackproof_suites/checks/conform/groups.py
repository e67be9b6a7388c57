"""Process groups, made in each way that torch offers, and then used."""

from typing import Any, Callable, Dict, List

from stackproof_suites.api import device, optional, patterns
from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.conform import calls

ON_GLOO = "new_group on Gloo"
FLATTENED = "a flattened DeviceMesh"


def _parts(rank: Rank) -> List[List[int]]:
    """Split the ranks into two halves, or keep them together if a half would be a single rank or uneven."""
    ranks = list(range(rank.size))
    half = rank.size // 2
    return [ranks[:half], ranks[half:]] if half > 1 and rank.size % 2 == 0 else [ranks]


def _own_part(rank: Rank) -> List[int]:
    return next(part for part in _parts(rank) if rank.rank in part)


def _function(name: str) -> Any:
    return optional.require(name, name, "distributed_c10d")


def _new_group(rank: Rank, **options: Any) -> Any:
    groups = [dist.new_group(part, timeout=rank.timeout, **options) for part in _parts(rank)]
    return groups[_parts(rank).index(_own_part(rank))]


def _by_members_alone(rank: Rank) -> Any:
    if not device.accepts(dist.new_group, "use_local_synchronization"):
        raise Missing("this torch has no use_local_synchronization")
    return dist.new_group(_own_part(rank), timeout=rank.timeout, use_local_synchronization=True)


def _subgroups(rank: Rank) -> Any:
    new_subgroups = _function("new_subgroups")
    return new_subgroups(len(_own_part(rank)), timeout=rank.timeout)[0]


def _split(rank: Rank) -> Any:
    split_group = _function("split_group")
    if not rank.device.init_options():
        raise Missing("split_group needs a process group that is bound to a GPU")
    return split_group(split_ranks=_parts(rank), timeout=rank.timeout)


def _mesh(rank: Rank) -> Any:
    shape = (len(_parts(rank)), len(_own_part(rank)))
    mesh = optional.init_device_mesh()(rank.device.kind, shape, mesh_dim_names=("outer", "inner"))
    if not hasattr(mesh, "get_group"):
        raise Missing("this torch's DeviceMesh has no get_group")
    return mesh


def _flattened_mesh(rank: Rank) -> Any:
    mesh = _mesh(rank)
    if not hasattr(mesh, "_flatten"):
        raise Missing("this torch cannot flatten a DeviceMesh")
    return mesh._flatten("flat").get_group()


WAYS: Dict[str, Callable[[Rank], Any]] = {
    "new_group": _new_group,
    "new_group by its members alone": _by_members_alone,
    ON_GLOO: lambda rank: _new_group(rank, backend="gloo"),
    "new_subgroups": _subgroups,
    "new_subgroups_by_enumeration": lambda rank: _function("new_subgroups_by_enumeration")(_parts(rank))[0],
    "split_group": _split,
    "a slice of a DeviceMesh": lambda rank: _mesh(rank)["inner"].get_group(),
    FLATTENED: _flattened_mesh,
}


def _make_and_use(rank: Rank, way: str) -> None:
    members = list(range(rank.size)) if way == FLATTENED else _own_part(rank)
    group = rank.adopt_group(WAYS[way](rank), members)
    data = rank.data(group)
    target = torch.device("cpu") if way == ON_GLOO else rank.device.target
    summed, sent = (patterns.fill(torch.empty(calls.COUNT, device=target), data.row(rank.rank)) for _ in range(2))
    with rank.collective("all_reduce", group):
        dist.all_reduce(summed, **group.options)
    rank.expect_pattern(summed, data.combined([(member, 0) for member in members]), f"all_reduce in {way}")
    with rank.collective("broadcast", group):  # whose source is a rank of the world, which torch must translate
        dist.broadcast(sent, members[-1], **group.options)
    rank.expect_pattern(sent, data.row(members[-1]), f"broadcast in {way}")
    if hasattr(dist, "all_gather_object"):  # which must choose a device for the group
        gathered = [None] * len(members)
        with rank.collective("all_gather_object", group):
            dist.all_gather_object(gathered, rank.rank, **group.options)
        if list(gathered) != list(members):
            rank.wrong(f"all_gather_object in {way} gave {gathered}, and not {members}")


def run(rank: Rank) -> None:
    calls.run_each(rank, "process groups", WAYS, _make_and_use)
