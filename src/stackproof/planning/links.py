"""The pairs of GPUs or of nodes that a run tries. A run's GPUs are numbered from 0, through one node after another."""

import math

from stackproof.planning.settings import Settings

MOST_PAIRS_AT_ONCE = 64
Link = tuple[int, int]


def tournament(count: int) -> list[list[Link]]:
    """Return every pair once, in rounds within which no two pairs share a member."""
    seats = list(range(count + count % 2))
    rounds = []
    for _ in seats[1:]:
        facing = (sorted((seats[place], seats[-1 - place])) for place in range(len(seats) // 2))
        rounds.append([(low, high) for low, high in facing if high < count])
        seats.insert(1, seats.pop())
    return rounds


def node_rounds(nodes: int) -> list[list[Link]]:
    """Return rounds in which each node meets about log2(N) others, enough to tell it from its partners."""
    return tournament(nodes)[: math.ceil(math.log2(nodes)) + 1]


def of_gpus(settings: Settings) -> list[Link]:
    """Return every pair of GPUs within a node, and then the pairs across nodes.

    Across nodes a GPU meets only the GPU in the same place, since many fabrics connect no others.
    """
    per_node = len(settings.gpus)
    links = []
    for pairs in tournament(per_node):
        for node in range(settings.nodes):
            links += [(node * per_node + first, node * per_node + second) for first, second in pairs]
    for pairs in node_rounds(settings.nodes):
        for place in range(per_node):
            links += [(first * per_node + place, second * per_node + place) for first, second in pairs]
    return links


def at_once(settings: Settings) -> int:
    """Return how many pairs of GPUs can start side by side."""
    return max(min(settings.gpu_count // 2, MOST_PAIRS_AT_ONCE), 1)
