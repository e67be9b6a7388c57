"""Thousands of small collectives on new tensors, queued with no wait between them, as a decoding loop makes them."""

from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.api.rank import Rank

BURSTS = 20
EXPECT_S = 2.0  # for one burst


def run(rank: Rank) -> None:
    calls = 50 if rank.calls_are_slow else 500
    for burst in range(BURSTS):
        tensors = []
        with rank.collective("small broadcasts and all-reduces", calls=calls, expect_s=EXPECT_S):
            for number in range(calls):
                tensor = torch.full((3,), float(number + rank.rank), device=rank.device.target)
                if burst % 2:
                    dist.all_reduce(tensor)
                else:
                    dist.broadcast(tensor, 0)
                tensors.append(tensor)
        if burst % 2:
            expected = [number * rank.size + sum(range(rank.size)) for number in range(calls)]
        else:
            expected = list(range(calls))
        rank.expect_pattern(torch.stack(tensors).t().reshape(-1), expected, f"burst {burst} of small collectives")
