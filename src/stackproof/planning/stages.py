"""The order in which a run spends its time, and a forecast of how far that time goes."""

import enum
from collections.abc import Iterable, Sequence

from stackproof.planning import costs, links, plan
from stackproof.planning.costs import Pace
from stackproof.planning.plan import Item
from stackproof.planning.settings import Settings
from stackproof_suites.api.registry import Check

# This many clean starts rule out a failure rate of 5%. Until then, spare time goes to starts alone.
ENOUGH_STARTS = 60
LEAST_STARTS = 30  # on all ranks, where starts on pairs take the rest of the time
# For the time that is held back: confirming a hazard takes about this many trials, each of which may be a hang.
CONFIRMATION_LAUNCHES = 12


class Stage(enum.Enum):
    """The stages of a run, in their order: first what the verdict needs, then breadth and starts.

    The run and its forecast both go through these, and take each one's work from `goals` and `reserved_s`.
    """

    FIRST_LOOK = enum.auto()  # what the provisional table shows
    WORKLOADS = enum.auto()  # early, so that a command which cannot count stops the run soon
    LINKS = enum.auto()  # the imports, and each pair of GPUs once, before a bad link is held against a check
    QUICK_ONCE = enum.auto()
    QUICK_ROUNDS = enum.auto()
    OTHERS_ONCE = enum.auto()
    SIDE_BY_SIDE = enum.auto()  # the required checks that need only some of the GPUs
    TIMINGS = enum.auto()
    REPEATS = enum.auto()  # a hazard may harm a GPU, so whatever is sure to fit runs before the hazards
    HAZARDS = enum.auto()
    PAIRS = enum.auto()  # the starts that found no idle GPUs in the earlier stages
    LAST_TIMINGS = enum.auto()  # with the time that the hazards did not need
    LAST_REPEATS = enum.auto()


def hazards_among(items: Sequence[Item]) -> list[Item]:
    return [item for item in items if not item.check.must_be_ok]


def _first_rounds(item: Item) -> int:
    """A single round of the kernels could show no slowdown, and theirs are cheap."""
    return item.needed if item.count_is_given or item.check.alone else 1


def _goals_of_required(stage: Stage, required: Sequence[Item], settings: Settings) -> dict[Item, int]:
    side_by_side = [item for item in required if costs.runs_beside_others(item.check, settings)]
    in_turn = [item for item in required if item not in side_by_side]
    quick = [item for item in in_turn if item.check.in_quick]
    match stage:
        case Stage.FIRST_LOOK:  # the longest comes last, as the table need not wait for it
            shown = [item for item in quick if not (item.check.own or item.check.alone)]
            return dict.fromkeys(sorted(shown, key=lambda item: not item.check.essential), 1)
        case Stage.WORKLOADS:
            return {item: 1 for item in required if item.check.is_workload}
        case Stage.LINKS:
            return {item: _first_rounds(item) for item in side_by_side if item.check.in_quick}
        case Stage.QUICK_ONCE:
            return dict.fromkeys(quick, 1)
        case Stage.QUICK_ROUNDS:  # the all-reduce's rounds come first, as each of them is a start too
            return {
                item: item.needed if item.count_is_given else min(item.needed, plan.NEEDED_ROUNDS)
                for item in reversed(quick)
            }
        case Stage.OTHERS_ONCE:
            return {item: _first_rounds(item) for item in in_turn if item not in quick}
        case Stage.SIDE_BY_SIDE:  # the widest first, as narrow ones can fill the gaps that they leave
            widest_first = sorted(side_by_side, key=lambda item: -costs.gpus_taken(item.check, settings))
            return {item: _first_rounds(item) for item in widest_first}
        case Stage.TIMINGS | Stage.LAST_TIMINGS:
            return {item: item.needed for item in required if item.needed > 1 and item.rounds}
        case Stage.REPEATS:
            return {item: item.wanted_rounds for item in required}
    return {}


def goals(stage: Stage, items: Sequence[Item], settings: Settings) -> dict[Item, int]:
    """Return the items that a stage works on, in order, each with the rounds that it should have afterwards."""
    pairs = [item for item in items if item.check.on_pairs]
    required = [item for item in items if item.check.must_be_ok and item not in pairs]
    of_required = _goals_of_required(stage, required, settings)
    match stage:
        case Stage.LINKS:
            return of_required | {item: min(len(links.of_gpus(settings)), item.needed) for item in pairs}
        case Stage.HAZARDS:
            least = 1 if settings.gpus else 2  # on CPU the trials overlap, so two take little longer than one
            return {item: max(item.needed, min(item.wanted, least)) for item in hazards_among(items)}
        case Stage.PAIRS:
            return {item: item.needed for item in pairs}
        case Stage.LAST_REPEATS:
            return {item: item.wanted_rounds for item in items}
    return of_required


def next_repeat(items: Iterable[Item], starts: int) -> Item | None:
    """Choose what gets spare time: a check with no trial, then starts, then the item furthest from its count."""

    def urgency(item: Item) -> tuple[object, ...]:
        gives_starts = item.check.plain_start and starts < ENOUGH_STARTS
        return (item.rounds > 0, not gives_starts, item.rounds / item.wanted_rounds)

    return min((item for item in items if item.rounds < item.wanted_rounds), key=urgency, default=None)


def hazard_confirmation_s(hazards: Sequence[Item], settings: Settings, pace: Pace) -> float:
    """Return the time to hold back so that any one of these hazards can be confirmed."""
    return CONFIRMATION_LAUNCHES * max((plan.round_s(item, settings, pace) for item in hazards), default=0)


def reserved_s(stage: Stage, items: Sequence[Item], settings: Settings, pace: Pace, stacks: int) -> float:
    """Return the time per stack that a stage must leave for the hazards and the starts on pairs."""
    hazards = hazards_among(items)
    pairs = [item for item in items if item.check.on_pairs]
    pairs_s = sum(plan.round_s(item, settings, pace) * max(item.needed - item.rounds, 0) for item in pairs)
    if stage is Stage.TIMINGS:
        needed_s = sum(plan.round_s(item, settings, pace) * item.needed for item in hazards)
        # At the end, all stacks wait for the last launch.
        longest_s = max((costs.launch_s(item.checks, settings, pace) for item in hazards), default=0)
        # Within a limit, a verdict on the times is worth more than the last starts on pairs.
        return needed_s + longest_s / stacks + (0 if settings.budget else pairs_s)
    if stage is Stage.REPEATS:
        wanted_s = sum(plan.round_s(item, settings, pace) * item.wanted for item in hazards)
        return wanted_s + hazard_confirmation_s(hazards, settings, pace) + pairs_s
    return 0.0


def forecast(checks: Sequence[Check], settings: Settings, pace: Pace, budget_s: float, stacks: int = 2) -> list[Item]:
    """Return the items with the rounds that a run would give them, if the estimates held and nothing looked worse."""
    items = plan.make(checks, settings)
    round_s = {item: plan.round_s(item, settings, pace) for item in items}
    full_starts = [
        item for item in items if plan.is_a_start(item.check) and settings.ranks_of(item.check) == settings.ranks
    ]
    left_s = budget_s

    def bring_to(item: Item, rounds: int, keeping_s: float) -> None:
        nonlocal left_s
        owed = item.count_is_given or (item.promised and not settings.budget)
        while item.rounds < rounds and (owed or round_s[item] + keeping_s <= left_s):
            item.rounds += 1
            left_s -= round_s[item]

    def repeat(repeatable: Iterable[Item], keeping_s: float) -> None:
        while True:
            affordable = [item for item in repeatable if round_s[item] + keeping_s <= left_s]
            chosen = next_repeat(affordable, sum(item.trials for item in full_starts))
            if not chosen:
                return
            bring_to(chosen, chosen.rounds + 1, keeping_s)

    for stage in Stage:
        rounds_by_item = goals(stage, items, settings)
        keeping_s = reserved_s(stage, items, settings, pace, stacks)
        if stage in (Stage.REPEATS, Stage.LAST_REPEATS):
            repeat(rounds_by_item, keeping_s)
        else:
            for item, rounds in rounds_by_item.items():
                bring_to(item, rounds, keeping_s)
    return items
