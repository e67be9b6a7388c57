"""Which checks share a launch, what a round of each costs, how many rounds are wanted, and in which order they run."""

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stackproof.planning.settings import PROFILES, Settings
from stackproof_suites.api.registry import Check, one_job
from stackproof_suites.harness import launchers
from stackproof_suites.protocol import Timing

# Hazards mostly wait, so on CPU this many processes' worth of them overlap.
OVERLAPPING_RANKS = 32
# Until a bandwidth has been measured.
BYTES_PER_S = {"cpu": 0.7e9, "shared": 1e9, "cuda": 50e9}
# The checks of steps and kernels declare their cost on a GPU. On CPU their sizes are tiny, and they take this share.
CPU_SHARE = 1 / 6
# This many clean starts rule out a failure rate of 5%. Until then, spare time goes to starts alone.
ENOUGH_STARTS = 60
NEEDED_ROUNDS = 8  # of a benchmark; the profile may want more
# Where many trials of a start-up check are wanted, they are split into about this many rounds.
MOST_ROUNDS = 30
BRIEF_ROUNDS = 10
MOST_PER_ROUND = 50
# For the time that is held back: confirming a hazard takes about this many trials, each of which may be a hang.
CONFIRMATION_LAUNCHES = 12


@dataclass(frozen=True)
class Pace:
    """How long a healthy stack takes on this host."""

    start_s: float
    import_s: float
    can_fork: bool = True
    context_s: float = 0.0  # the part of a start that a process pays only once
    bytes_per_s: float | None = None

    @property
    def communicator_s(self) -> float:
        return max(self.start_s - self.context_s, 0)


TYPICAL_PACE = {"cpu": Pace(0.15, 4.0), "cuda": Pace(9.0, 6.0, context_s=3.0)}


def slowest(paces: Sequence[Pace]) -> Pace:
    return Pace(
        max(pace.start_s for pace in paces),
        max(pace.import_s for pace in paces),
        all(pace.can_fork for pace in paces),
        max(pace.context_s for pace in paces),
        min((pace.bytes_per_s for pace in paces if pace.bytes_per_s), default=None),
    )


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


def _item(checks: list[Check], settings: Settings) -> Item:
    check = checks[0]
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
        item.needed = min(item.wanted_rounds, settings.profile.timed_startups)
    elif check.runs_in_rounds:
        item.needed = min(item.wanted_rounds, NEEDED_ROUNDS)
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
    return (3, -check.priority, -hazard_gpus(check, settings), -check.starts)


def make(checks: Sequence[Check], settings: Settings) -> list[Item]:
    """Return the items, the most important first: start-up, conformance, all-reduce, and last the hazards."""
    launches: dict[object, list[Check]] = {}
    for check in checks:
        if settings.leaves_out(check):
            continue
        # An essential check is launched alone, so that its rounds do not wait for the others.
        shares = (check.joined or check.alone) and not check.essential
        launch = (check.group, check.is_benchmark) if shares else check.name
        launches.setdefault(launch, []).append(check)
    items = [_item(together, settings) for together in launches.values()]
    return sorted(items, key=lambda item: _importance(item.check, settings))


def hazard_timeout_s(settings: Settings, pace: Pace) -> float:
    """Return a torch timeout that a healthy start never meets, though a rank waits for a context and for NCCL."""
    longest_wait_s = max(pace.context_s, pace.communicator_s)
    return settings.timeout_s or max(10.0 if settings.gpus else 3.0, round(2 * longest_wait_s))


def hazard_ranks(check: Check, settings: Settings) -> int:
    """Return a hazard's ranks. On one host's GPUs it gets as few as it needs, so that others can run beside it."""
    if settings.gpus and settings.nodes == 1:
        return min(check.least_ranks, settings.ranks)
    return settings.ranks


def hazard_gpus(check: Check, settings: Settings) -> int:
    """Return how many GPUs a hazard takes. The all-reduce that proves them afterwards needs at least two."""
    if settings.nodes > 1:
        return len(settings.gpus)
    processes = len(check.layout(hazard_ranks(check, settings)))
    return min(max(processes, 2), len(settings.gpus))


def hazard_share(check: Check, settings: Settings) -> float:
    """Return the part of the host that one trial takes. On CPU, fresh interpreters compute, and so run alone."""
    if check.undo:
        return 1
    if settings.gpus:
        return hazard_gpus(check, settings) / len(settings.gpus)
    if check.launcher != "fork":
        return 1
    return 1 / max(OVERLAPPING_RANKS // settings.ranks, 2)


def _work_s(check: Check, settings: Settings, pace: Pace) -> float:
    """Estimate the time that a check takes once it has started."""
    rate = pace.bytes_per_s or BYTES_PER_S["shared" if settings.shared_gpu else settings.device]
    if check.timing is Timing.BY_SIZE:
        seconds = 0.0
        for sweep in settings.sweeps(check):
            seconds += sum(sweep.sizes) * (3 + 3 * len(sweep.modes)) / rate
            seconds += len(sweep.sizes) * len(sweep.modes) * settings.profile.seconds_per_size
        return seconds
    if check.timing is Timing.WHOLE or check.alone:
        return check.work_s if settings.gpus else check.work_s * CPU_SHARE
    if check.timing is Timing.REFERENCE:  # nccl-tests makes about 50 calls at each of the doubling sizes
        return sum(100 * max(sizes) / rate for sizes in settings.params().nccl_tests.values())
    if check.joined:  # most of these also make a subgroup
        return 1 + pace.communicator_s / 4 + check.work_s
    return check.pause_s + check.work_s


def _imports(checks: Sequence[Check], settings: Settings, pace: Pace) -> int:
    """Return how often a launch waits for torch to be imported."""
    launcher = checks[0].launcher
    count = 0 if launcher == "fork" and pace.can_fork else 1
    if launcher in launchers.TORCHRUNS:  # which imports it too
        count += 1
    if launcher in launchers.RESTARTING:
        count += 1
    if settings.gpus and any(check.trains for check in checks):  # torch's compiler takes as long
        count += 1
    return count


def launch_s(checks: Sequence[Check], settings: Settings, pace: Pace) -> float:
    """Estimate one launch. A hazard is taken to wait out torch's timeout, and then to have its GPUs proved."""
    check = checks[0]
    contexts = 2 if check.launcher in launchers.RESTARTING else 1
    communicators = 0 if check.alone else check.starts
    seconds = _imports(checks, settings, pace) * pace.import_s
    seconds += contexts * pace.context_s + communicators * pace.communicator_s
    seconds += sum(_work_s(member, settings, pace) for member in checks)
    if not check.must_be_ok:
        seconds += hazard_timeout_s(settings, pace) + (pace.start_s if settings.gpus else 0)
    return seconds


def round_s(item: Item, settings: Settings, pace: Pace) -> float:
    """Return what a round takes of each stack's budget: as last measured, or else an estimate."""
    if item.measured_s is not None:
        return item.measured_s
    check = item.check
    seconds = launch_s(item.checks, settings, pace)
    if not check.must_be_ok:
        starting_s = 0 if settings.gpus else check.starts * pace.start_s  # on CPU, only the waiting overlaps
        return max(seconds * hazard_share(check, settings), starting_s)
    if check.runs_on_each_shape:
        return seconds * len(settings.shapes)
    return seconds * item.per_round


def is_a_start(check: Check) -> bool:
    """Tell whether a check's launch on all ranks is a correct program that makes one communicator of them all."""
    return check.must_be_ok and check.layout is one_job and not (check.own or check.alone)


def next_repeat(items: Iterable[Item], starts: int) -> Item | None:
    """Choose what gets spare time: a check with no trial, then starts, then the item furthest from its count."""

    def urgency(item: Item) -> tuple[object, ...]:
        gives_starts = item.check.plain_start and starts < ENOUGH_STARTS
        return (item.rounds > 0, not gives_starts, item.rounds / item.wanted_rounds)

    return min((item for item in items if item.rounds < item.wanted_rounds), key=urgency, default=None)


class Stage(enum.Enum):
    """The stages of a run, in their order: first what the verdict needs, then breadth and starts.

    The run and its forecast both go through these, and take each one's work from `goals` and `reserved_s`.
    """

    WORKLOADS = enum.auto()  # before all else, so that a command which cannot count stops the run at once
    QUICK_ONCE = enum.auto()
    QUICK_ROUNDS = enum.auto()
    OTHERS_ONCE = enum.auto()
    TIMINGS = enum.auto()
    REPEATS = enum.auto()  # a hazard may harm a GPU, so whatever is sure to fit runs before the hazards
    HAZARDS = enum.auto()
    LAST_TIMINGS = enum.auto()  # with the time that the hazards did not need
    LAST_REPEATS = enum.auto()


def goals(stage: Stage, items: Sequence[Item], settings: Settings) -> dict[Item, int]:
    """Return the items that a stage works on, in order, each with the rounds that it should have afterwards."""
    must_be_ok = [item for item in items if item.check.must_be_ok]
    quick = [item for item in must_be_ok if item.check.in_quick]
    match stage:
        case Stage.WORKLOADS:
            return {item: 1 for item in must_be_ok if item.check.is_workload}
        case Stage.QUICK_ONCE:
            return dict.fromkeys(quick, 1)
        case Stage.QUICK_ROUNDS:  # the all-reduce's rounds come first, as each of them is a start too
            return {
                item: item.needed if item.count_is_given else min(item.needed, NEEDED_ROUNDS)
                for item in reversed(quick)
            }
        case Stage.OTHERS_ONCE:
            # A single round of the kernels could show no slowdown, and theirs are cheap.
            others = [item for item in must_be_ok if item not in quick]
            return {item: item.needed if item.count_is_given or item.check.alone else 1 for item in others}
        case Stage.TIMINGS | Stage.LAST_TIMINGS:
            return {item: item.needed for item in must_be_ok if item.needed > 1 and item.rounds}
        case Stage.REPEATS:
            return {item: item.wanted_rounds for item in must_be_ok}
        case Stage.HAZARDS:
            least = 1 if settings.gpus else 2  # on CPU the trials overlap, so two take little longer than one
            return {item: max(item.needed, min(item.wanted, least)) for item in hazards_among(items)}
        case Stage.LAST_REPEATS:
            return {item: item.wanted_rounds for item in items}


def hazards_among(items: Sequence[Item]) -> list[Item]:
    return [item for item in items if not item.check.must_be_ok]


def hazard_confirmation_s(hazards: Sequence[Item], settings: Settings, pace: Pace) -> float:
    """Return the time to hold back so that any one of these hazards can be confirmed."""
    return CONFIRMATION_LAUNCHES * max((round_s(item, settings, pace) for item in hazards), default=0)


def reserved_s(stage: Stage, items: Sequence[Item], settings: Settings, pace: Pace, stacks: int) -> float:
    """Return the time per stack that a stage must leave for the hazards."""
    hazards = hazards_among(items)
    if stage is Stage.TIMINGS:
        needed_s = sum(round_s(item, settings, pace) * item.needed for item in hazards)
        # At the end, all stacks wait for the last launch.
        longest_s = max((launch_s(item.checks, settings, pace) for item in hazards), default=0)
        return needed_s + longest_s / stacks
    if stage is Stage.REPEATS:
        wanted_s = sum(round_s(item, settings, pace) * item.wanted for item in hazards)
        return wanted_s + hazard_confirmation_s(hazards, settings, pace)
    return 0.0


def forecast(checks: Sequence[Check], settings: Settings, pace: Pace, budget_s: float, stacks: int = 2) -> list[Item]:
    """Return the items with the rounds that a run would give them, if the estimates held and nothing looked worse."""
    items = make(checks, settings)
    costs = {item: round_s(item, settings, pace) for item in items}
    left_s = budget_s

    def bring_to(item: Item, rounds: int, keeping_s: float) -> None:
        nonlocal left_s
        owed = item.count_is_given or (item.promised and not settings.budget)
        while item.rounds < rounds and (owed or costs[item] + keeping_s <= left_s):
            item.rounds += 1
            left_s -= costs[item]

    def repeat(repeatable: Iterable[Item], keeping_s: float) -> None:
        while True:
            starts = sum(item.trials for item in items if is_a_start(item.check))
            affordable = [item for item in repeatable if costs[item] + keeping_s <= left_s]
            chosen = next_repeat(affordable, starts)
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


def turns(count: int, round_number: int) -> list[int]:
    """Return the order of stacks in a round. Each order is followed by its reverse, which cancels steady drift."""
    first = round_number // 2 % count
    order = [(first + step) % count for step in range(count)]
    return order[::-1] if round_number % 2 else order


def tournament(count: int) -> list[list[tuple[int, int]]]:
    """Return every pair once, in rounds within which no two pairs share a member."""
    seats = list(range(count + count % 2))
    rounds = []
    for _ in seats[1:]:
        facing = (sorted((seats[place], seats[-1 - place])) for place in range(len(seats) // 2))
        rounds.append([(low, high) for low, high in facing if high < count])
        seats.insert(1, seats.pop())
    return rounds
