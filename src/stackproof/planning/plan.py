"""Which checks share a launch, how many rounds of each are wanted, and what a round costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.planning import costs, links
from stackproof.planning.costs import Pace
from stackproof.planning.settings import PROFILES, Settings
from stackproof_suites.api.registry import Check, one_job
from stackproof_suites.protocol import Timing

NEEDED_ROUNDS = 8  # of a benchmark; the profile may want more
PAIR_STARTS_PER_STARTUP = 5  # in spare time, as they cost about that much less
# Where many trials of a start-up check are wanted, they are split into about this many rounds.
MOST_ROUNDS = 30
BRIEF_ROUNDS = 10
MOST_PER_ROUND = 50


@dataclass(eq=False)
class Item:
    """Checks that share a launch. In a round, every stack has one turn at them."""

    checks: list[Check]
    wanted: int  # trials
    count_is_given: bool  # the user gave that count, so the budget does not cut it
    promised: bool  # no stack passes without it
    per_round: int = 1
    needed: int = 1  # the rounds that a verdict needs
    rounds: int = 0  # run so far
    additions: int = 0  # how often rounds were added to settle it: extensions, or confirmations of its memory
    measured_s: float | None = None  # of one round, per stack

    @property
    def check(self) -> Check:
        """Return the first of its checks, whose traits they all share."""
        return self.checks[0]

    @property
    def names(self) -> list[str]:
        return [check.name for check in self.checks]

    @property
    def wanted_rounds(self) -> int:
        return math.ceil(self.wanted / self.per_round)

    @property
    def trials(self) -> int:
        return min(self.rounds * self.per_round, self.wanted)


def _profile_trials(check: Check, settings: Settings) -> int:
    profile = settings.profile
    if check.alone and not check.is_benchmark:  # there is no race between ranks for a repeat to meet
        return 1
    if check.alone:  # a user who chose these checks wants them judged in full
        return max(profile.kernel_rounds, PROFILES["standard"].kernel_rounds if settings.chosen else 0)
    if check.plain_start:
        return profile.startups
    if check.launcher != "fork" or check.timing is Timing.REFERENCE:
        return profile.cold
    if not check.must_be_ok:
        return profile.hazards
    if check.runs_in_rounds:
        return profile.rounds
    return profile.conform if check.joined or check.takes_readings else profile.forked


def _pairs_item(check: Check, settings: Settings) -> Item:
    """Return the item of the starts on pairs, in which each start is a round."""
    needed = settings.trials or max(settings.profile.pair_starts, len(links.of_gpus(settings)))
    wanted = settings.trials or max(PAIR_STARTS_PER_STARTUP * settings.profile.startups, needed)
    return Item([check], wanted, bool(settings.trials), check.name in settings.promised, needed=needed)


def _time_start_in_given_rounds(item: Item, rounds: int) -> None:
    """Give a timed start-up check the rounds of --rounds. All trials of one round count as a single time."""
    item.wanted = max(item.wanted, rounds)
    item.per_round = min(item.per_round, item.wanted // rounds)
    item.needed = max(item.needed, rounds)


def _item(checks: list[Check], settings: Settings) -> Item:
    check = checks[0]
    if check.on_pairs:
        return _pairs_item(check, settings)
    given = settings.trials
    if check.runs_in_rounds and settings.rounds:
        given = settings.rounds
    # On a shared GPU the time of a collective is not judged, so one round of its benchmark shows all that there is.
    timed = check.is_workload or check.alone or not settings.shared_gpu
    by_profile = 1 if check.is_benchmark and not timed else _profile_trials(check, settings)
    wanted = given or by_profile
    item = Item(checks, wanted, count_is_given=bool(given), promised=check.name in settings.promised)
    if check.must_be_ok and check.starts_itself and (item.count_is_given or not settings.gpus):
        rounds = BRIEF_ROUNDS if settings.brief else MOST_ROUNDS
        item.per_round = min(max(item.wanted // rounds, 1), MOST_PER_ROUND)
    if item.count_is_given:
        item.needed = item.wanted_rounds
    elif check.plain_start and timed:
        # Beside the starts on pairs there is no time for more rounds than a comparison usually needs.
        item.needed = min(item.wanted_rounds, NEEDED_ROUNDS if settings.has_pairs else settings.profile.timed_startups)
    elif check.runs_in_rounds:
        item.needed = min(item.wanted_rounds, NEEDED_ROUNDS)
    if check.timing is Timing.START and settings.rounds and settings.chosen and not item.count_is_given:
        _time_start_in_given_rounds(item, settings.rounds)
    return item


def _importance(check: Check, settings: Settings) -> tuple[int, ...]:
    """Return a key by which the most important check sorts first."""
    if check.plain_start:
        return (0,)
    if check.in_quick:
        return (1, check.is_benchmark)
    if check.must_be_ok:
        return (2, -check.priority)
    # Among equals, the wide and the long go first, so that none is left to run alone at the end.
    return (3, -check.priority, -costs.gpus_taken(check, settings), -check.starts)


def make(checks: Sequence[Check], settings: Settings) -> list[Item]:
    """Return the items, the most important first: start-up, conformance, all-reduce, and last the hazards."""
    all_promised = len(settings.promised) == len(settings.checks)
    launches: dict[object, list[Check]] = {}
    for check in checks:
        if settings.leaves_out(check):
            continue
        # The rounds of an essential check must not wait for checks that a run can do without.
        shares = (check.joined or check.alone) and (all_promised or not check.essential)
        launch = (check.group, check.is_benchmark, settings.ranks_of(check)) if shares else check.name
        launches.setdefault(launch, []).append(check)
    items = [_item(together, settings) for together in launches.values()]
    return sorted(items, key=lambda item: _importance(item.check, settings))


def round_s(item: Item, settings: Settings, pace: Pace) -> float:
    """Return what a round takes of each stack's budget: as last measured, or else an estimate."""
    if item.measured_s is not None:
        return item.measured_s
    check = item.check
    seconds = costs.launch_s(item.checks, settings, pace) * costs.share(check, settings)
    if not check.must_be_ok:
        starting_s = 0 if settings.gpus else check.starts * pace.start_s  # on CPU, only the waiting overlaps
        return max(seconds, starting_s)
    if check.runs_on_each_shape:
        return seconds * len(settings.shapes)
    return seconds * item.per_round


def is_a_start(check: Check) -> bool:
    """Tell whether a check's launch on all ranks is a correct program that makes one communicator of them all."""
    return check.must_be_ok and check.layout is one_job and not (check.own or check.alone or check.on_pairs)


def turns(count: int, round_number: int) -> list[int]:
    """Return the order of stacks in a round. Each order is followed by its reverse, which cancels steady drift."""
    first = round_number // 2 % count
    order = [(first + step) % count for step in range(count)]
    return order[::-1] if round_number % 2 else order
