"""The launches that the host asks a stack for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stackproof.accelerators.nvidia import Gpu
from stackproof.planning.settings import Settings
from stackproof_suites.api.registry import Check
from stackproof_suites.protocol import Params, Tags

NO_TAGS = Tags()


@dataclass(frozen=True)
class Request:
    """One launch that the host wants."""

    checks: Sequence[Check]
    ranks: int
    tags: Tags = NO_TAGS
    nodes: Sequence[int] = (0,)
    params: Params | None = None  # in place of the run's own
    env: dict[str, str] = field(default_factory=dict)  # on top of the stack's
    gpus: Sequence[int] = ()  # the GPU of each rank on its node, if not the first ones


def request_for(
    checks: Sequence[Check], settings: Settings, tags: Tags = NO_TAGS, ranks: int = 0, nodes: int = 0
) -> Request:
    """Return a launch on the ranks and nodes that the check takes, unless fewer are given."""
    if checks[0].alone or (checks[0].one_node and settings.nodes > 1):
        return Request(checks, settings.ranks_of(checks[0]), tags, range(1))
    ranks = ranks or settings.ranks_of(checks[0])
    return Request(checks, ranks, tags, range(nodes or min(ranks, settings.nodes)))


def on_gpus(check: Check, settings: Settings, numbers: Sequence[int], tags: Tags = NO_TAGS) -> Request:
    """Return a launch with one rank on each of these GPUs, which are numbered through all nodes."""
    if settings.nodes == 1:
        return Request([check], len(numbers), tags, env=only_these([settings.gpus[n] for n in numbers], settings))
    per_node = len(settings.gpus)
    nodes = list(dict.fromkeys(number // per_node for number in numbers))
    return Request([check], len(numbers), tags, nodes, gpus=[number % per_node for number in numbers])


def only_these(gpus: Sequence[Gpu], settings: Settings) -> dict[str, str]:
    """Return the variable that hides the run's other GPUs from a launch, if there are others."""
    if len(gpus) == len(settings.gpus):
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}
