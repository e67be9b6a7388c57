"""No rank may make a context on another rank's GPU. Each costs that GPU hundreds of MiB."""

from typing import Callable, Dict

from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.api.rank import Rank, Unsupported


class StrayContext(Exception):
    pass


def _barrier(rank: Rank) -> None:
    with rank.collective("barrier"):
        dist.barrier(**rank.device.barrier_options())


def _gather_objects(rank: Rank) -> None:
    if hasattr(dist, "all_gather_object"):
        with rank.collective("all_gather_object"):
            dist.all_gather_object([None] * rank.size, rank.rank)


STEPS: Dict[str, Callable[[Rank], None]] = {
    "choosing its own GPU": lambda rank: rank.device.synchronize(),
    "init_process_group and an all-reduce": Rank.start,
    "a barrier": _barrier,
    "all_gather_object": _gather_objects,
    "a new group": lambda rank: rank.all_reduce(rank.new_group(range(rank.size))),
    "destroy_process_group": Rank.leave,
}


def run(rank: Rank) -> None:
    # The driver's list of processes would not do: in a container it has the host's process ids.
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    if not has_context:
        raise Unsupported("this torch cannot tell on which GPUs it has a context")
    made_by: Dict[int, str] = {}
    for title, step in STEPS.items():
        step(rank)
        for gpu in range(torch.cuda.device_count()):
            if gpu != rank.slot.gpu and has_context(gpu):
                made_by.setdefault(gpu, title)
    # Only now, so that no other rank is left waiting.
    if made_by:
        places = ", and ".join(f"on GPU {gpu} since {title}" for gpu, title in made_by.items())
        raise StrayContext(f"rank {rank.rank} has GPU {rank.slot.gpu}, but holds memory {places}")
