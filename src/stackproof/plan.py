"""How many trials of what fit in the budget."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.settings import ESSENTIAL, Settings
from stackproof_suites.registry import Check

PLANNED_SHARE = 0.8  # the rest is for added rounds, and for estimates that were low
ESSENTIAL_SHARE = 0.45
# Hazards mostly wait, so on CPU this many processes' worth of them overlap.
OVERLAPPING_RANKS = 32
BYTES_PER_S = {"cpu": 0.7e9, "shared": 1e9, "cuda": 50e9}


@dataclass(frozen=True)
class Pace:
    """How long a healthy stack takes on this host."""

    start_s: float
    import_s: float
    can_fork: bool = True


TYPICAL_PACE = {"cpu": Pace(0.15, 4.0), "cuda": Pace(8.0, 6.0)}


@dataclass
class Item:
    """Checks that share a launch."""

    checks: list[Check]
    cost_s: float  # of one trial on one stack
    wanted: int
    fixed: bool  # the user gave the count, so the budget does not cut it
    count: int = 0

    @property
    def group(self) -> str:
        return self.checks[0].group

    @property
    def essential(self) -> bool:
        return any(check.name in ESSENTIAL for check in self.checks)


def hazard_timeout_s(settings: Settings, pace: Pace) -> float:
    """Long enough that a healthy start never meets it."""
    return settings.timeout_s or max(10.0 if settings.gpus else 3.0, round(2 * pace.start_s))


def overlap(settings: Settings, check: Check) -> int:
    """How many trials like this may run at once. Fresh interpreters compute, and GPUs are not shared."""
    if settings.gpus or check.undo:
        return 1
    return 1 if check.launcher != "fork" else max(OVERLAPPING_RANKS // settings.ranks, 2)


def _work_s(check: Check, settings: Settings) -> float:
    if check.group == "conform":
        return 0.5
    sweeps = settings.params()["sweeps"].get(check.name)
    if sweeps is None:
        return 0.5 if check.group == "bench" else check.pause_s
    rate = BYTES_PER_S["shared" if settings.shared_gpu else settings.device]
    per_size = settings.profile.seconds_per_size
    return float(
        sum((3 + 2 * len(s["modes"])) * size / rate + len(s["modes"]) * per_size for s in sweeps for size in s["sizes"])
    )


def _cost_s(checks: Sequence[Check], settings: Settings, pace: Pace) -> float:
    check = checks[0]
    imports = {"fork": 0 if pace.can_fork else 1, "torchrun": 2}.get(check.launcher, 1)
    cost = check.starts * pace.start_s + imports * pace.import_s + sum(_work_s(each, settings) for each in checks)
    if check.group == "hazard":
        recovery_s = pace.start_s / 2 if settings.gpus else 0
        return cost + (hazard_timeout_s(settings, pace) + recovery_s) / overlap(settings, check)
    return cost * (len(settings.shapes) if check.group == "bench" and check.joined else 1)


def _wanted(check: Check, settings: Settings) -> tuple[int, bool]:
    profile = settings.profile
    given = (settings.rounds if check.group == "bench" and check.joined else None) or settings.trials
    if given:
        return given, True
    if check.name == "init/startup":
        return profile.startups, False
    if check.launcher != "fork" or (check.group == "bench" and not check.joined):
        return profile.cold, False
    by_group = {"bench": profile.rounds, "conform": profile.conform, "init": profile.forked, "hazard": profile.hazards}
    return by_group[check.group], False


def _allocate(items: list[Item], budget_s: float, rounds: int) -> None:
    left = budget_s

    def give(item: Item, count: int) -> None:
        nonlocal left
        left -= (count - item.count) * item.cost_s
        item.count = count

    essential = [item for item in items if item.essential and not item.fixed]
    # First enough rounds of the essential checks to compare them, then one trial of each other check.
    affordable = int(ESSENTIAL_SHARE / PLANNED_SHARE * budget_s / (sum(item.cost_s for item in essential) or 1))
    for item in items:
        if item.fixed:
            give(item, item.wanted)
        elif item.essential:
            give(item, max(min(affordable, rounds), 1))
    for item in sorted(items, key=lambda item: item.group != "conform"):
        if not item.count and item.cost_s <= left:
            give(item, 1)
    # Then more of whichever is furthest from what it wants.
    queue = [(item.count / item.wanted, place) for place, item in enumerate(items) if item.count]
    heapq.heapify(queue)
    while queue:
        share, place = heapq.heappop(queue)
        item = items[place]
        if share < 1 and item.cost_s <= left:
            give(item, item.count + 1)
            heapq.heappush(queue, (item.count / item.wanted, place))


def make(checks: Sequence[Check], settings: Settings, pace: Pace, budget_s: float) -> list[Item]:
    """The items in the order that they run: start-up first, since all else depends on it, and hazards last."""
    launches: dict[str, list[Check]] = {}
    for check in sorted(checks, key=lambda check: check.name != "init/startup"):
        launches.setdefault(check.group if check.joined else check.name, []).append(check)
    items = [Item(each, _cost_s(each, settings, pace), *_wanted(each[0], settings)) for each in launches.values()]
    _allocate(items, budget_s * PLANNED_SHARE, settings.profile.rounds)
    return items


def turns(count: int, round_number: int) -> list[int]:
    """The order of stacks in a round. Each order is followed by its reverse, which cancels steady drift."""
    first = round_number // 2 % count
    order = [(first + step) % count for step in range(count)]
    return order[::-1] if round_number % 2 else order


def tournament(count: int) -> list[list[tuple[int, int]]]:
    """Every pair once, in rounds within which no two pairs share a member."""
    seats = list(range(count + count % 2))
    rounds = []
    for _ in seats[1:]:
        facing = (sorted((seats[place], seats[-1 - place])) for place in range(len(seats) // 2))
        rounds.append([(low, high) for low, high in facing if high < count])
        seats.insert(1, seats.pop())
    return rounds
