"""Runs a family of calls, of which a stack may have only some."""

from typing import Callable, Iterable

from stackproof_suites.api import collectives, optional, patterns
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Missing, Rank

COUNT = 1021  # odd, so that no chunk but the first is aligned


def run_each(rank: Rank, family: str, names: Iterable[str], attempt: Callable[[Rank, str], None]) -> None:
    """Try each call, and note those that the stack lacks. If it lacks them all, the check is skipped."""
    lacking = {}
    names = list(names)
    for name in names:
        with rank.collective(name):
            try:
                attempt(rank, name)
                rank.shows(f"a working {name}")
            except Missing as error:
                lacking[name] = str(error)
            except collectives.REFUSALS as error:
                if not collectives.is_refusal(error):
                    raise
                lacking[name] = optional.first_line(error)
    if len(lacking) == len(names):
        raise Missing(f"no {family} on {rank.device.backend} here: {lacking[names[0]]}")
    for name, reason in lacking.items():
        rank.note(f"{name} left out: {reason}")


def own_chunks(rank: Rank, data: patterns.Data, chunks: Iterable[int]) -> "torch.Tensor":
    """Return this rank's data for each of these chunks, end to end."""
    return torch.cat([patterns.fill(rank.empty(COUNT), data.row(rank.rank, chunk)) for chunk in chunks])
