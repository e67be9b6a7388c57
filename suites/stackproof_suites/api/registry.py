"""What a check is. Defining one with `@check` is all that it takes to add it."""

import functools
import importlib
import pkgutil
from typing import Any, Callable, Dict, List, NamedTuple, Optional

from stackproof_suites.api.rank import Rank
from stackproof_suites.protocol import Features, Timing

Body = Callable[[Rank], None]
Requirement = Callable[[Features], Optional[str]]  # why a stack cannot run a check, or None if it can


class Group(NamedTuple):
    """The checks whose names share a first part. One that is not declared gets these defaults."""

    name: str
    title: str  # above its checks in the report
    noun: str = "check"  # what one of them is called
    place: int = 50  # in the order of the groups
    must_be_ok: bool = True  # otherwise its checks go wrong on purpose, and only a change from the baseline counts
    in_quick: bool = False  # even `quick` promises them


class Slot(NamedTuple):
    """One process of a trial, and what it is told about itself."""

    rank: int
    world: int
    job: int = 0
    gpu: Optional[int] = None  # None: the next free one


def one_job(ranks: int) -> List[Slot]:
    return [Slot(rank, ranks) for rank in range(ranks)]


def two_jobs(ranks: int) -> List[Slot]:
    size = max(2, ranks // 2)
    return [Slot(rank, size, job) for job in (0, 1) for rank in range(size)]


class Check(NamedTuple):
    name: str
    body: Body
    stands_for: str  # the real-world failure, shown in the report and the docs
    layout: Callable[[int], List[Slot]] = one_job
    launcher: str = "fork"  # or "cold" for fresh interpreters, or a key of launchers.COMMANDS
    needs: Optional[Requirement] = None
    joined: bool = False  # the body gets a joined rank, so such checks share one launch
    alone: bool = False  # one process on one GPU, with no process group. Such checks share one launch too
    timing: Timing = Timing.NONE
    essential: bool = False  # a run says nothing without it, so it has a launch of its own and comes first
    plain_start: bool = False  # the smallest whole job, which also serves as first start and proves the GPUs
    vital: bool = False  # no stack passes that fails it, even if the baseline fails it too
    should_work: bool = False  # a hazard in which even a prompt error is worse than finishing
    undefined: bool = False  # a hazard whose ending NCCL leaves open, so that no ending is worse than another
    reuses_port: bool = False  # "address in use" may be its own doing
    fails_lookups: bool = False  # a stalled name lookup may be its own doing
    one_node: bool = False  # the check is about one host, so in a run across nodes it takes the first
    undo: Optional[Callable[[], None]] = None  # restores what it did to the node; such a trial runs alone
    trains: bool = False  # the check uses DDP, which imports torch's compiler
    thorough: bool = False  # `quick` leaves it out, unless --only chooses it
    hands_over: bool = False  # each candidate reads what the baseline wrote, so one stack alone cannot run it
    takes_readings: bool = False  # of memory, which are compared with the baseline's
    meets_dead_peer: bool = False  # NCCL may be given the address of a process that is gone, and retry it
    enough_ranks: int = 0  # more would show nothing more, so on one host it leaves the other GPUs to other checks
    on_pairs: bool = False  # each trial takes two GPUs, and the trials go through all pairs side by side
    priority: int = 0  # within its group, a higher one runs sooner: real jobs meet it more often
    imports_packages: bool = False  # its parts are the stack's packages, whose names may be private
    starts: int = 1  # communicators that one trial builds, for the planner
    pause_s: float = 0.0  # time that one trial waits on purpose, for the planner
    work_s: float = 0.0  # time that one trial computes, where that is seconds, for the planner
    own: bool = False  # the team added it to this run, so every profile promises it

    @property
    def group(self) -> str:
        return self.name.split("/")[0]

    @property
    def must_be_ok(self) -> bool:
        return group_of(self.group).must_be_ok

    @property
    def short_name(self) -> str:
        return self.name.split("/")[1]

    @property
    def is_benchmark(self) -> bool:
        return self.runs_in_rounds or self.timing is Timing.REFERENCE

    @property
    def runs_in_rounds(self) -> bool:
        """Tell whether its times are judged, so that it needs several launches on each number of ranks."""
        return self.timing in (Timing.BY_SIZE, Timing.BY_CASE, Timing.WHOLE, Timing.JOB)

    @property
    def runs_on_each_shape(self) -> bool:
        """Tell whether a round has a launch for each number of ranks and of nodes."""
        return self.runs_in_rounds and not (self.is_workload or self.alone)

    @property
    def is_workload(self) -> bool:
        """Tell whether this is the user's own command, which starts whatever ranks it likes."""
        return self.timing is Timing.JOB

    @property
    def starts_itself(self) -> bool:
        """Tell whether its body makes the process group, so that starting is part of what it tests."""
        return not (self.joined or self.alone or self.is_benchmark)

    @property
    def in_quick(self) -> bool:
        """Tell whether even the `quick` profile promises it."""
        return self.essential or self.own or (group_of(self.group).in_quick and not self.thorough)


_CHECKS: Dict[str, Check] = {}
_GROUPS: Dict[str, Group] = {}


def group(name: str, title: str, **options: Any) -> None:
    """Declare a group, in the `__init__.py` of its folder."""
    _GROUPS[name] = Group(name, title, **options)


def group_of(name: str) -> Group:
    return _GROUPS.get(name) or Group(name, f"{name}: must be ok", f"{name} check")


def check(name: str, stands_for: str, **options: Any) -> Callable[[Body], Body]:
    """Register the decorated function as a check. `options` are the fields of Check."""

    def register(body: Body) -> Body:
        if name in _CHECKS:
            raise ValueError(f"Two checks are called {name}. Rename one of them.")
        if name.count("/") != 1:
            raise ValueError(f"The check {name} must be named GROUP/NAME, like init/startup.")
        _CHECKS[name] = Check(name, body, stands_for, **options)
        return body

    return register


@functools.lru_cache(maxsize=None)
def all_checks() -> Dict[str, Check]:
    """Return every check in any file under checks/, by group and then in the order of definition."""
    checks = importlib.import_module("stackproof_suites.checks")
    for module in pkgutil.walk_packages(checks.__path__, checks.__name__ + "."):
        importlib.import_module(module.name)
    ordered = sorted(_CHECKS.values(), key=lambda entry: (group_of(entry.group).place, entry.group))
    return {entry.name: entry for entry in ordered}


def named(name: str) -> Check:
    """Return a check under checks/, or one of the team's own checks once their file is loaded."""
    return all_checks().get(name) or _CHECKS[name]


def stand_in(name: str, stands_for: str = "", **options: Any) -> Check:
    """Return what one of the team's own checks declares, for a process that does not have its code."""

    def body(rank: Rank) -> None:
        raise RuntimeError(f"The code of {name} is not loaded in this process.")

    return Check(name, body, stands_for, own=True, **options)


def plain_start() -> Check:
    return next(entry for entry in all_checks().values() if entry.plain_start)


def leading_sweep() -> Check:
    """Return the benchmark that stands for them all where only one can run: the all-reduce."""
    return next(entry for entry in all_checks().values() if entry.essential and entry.timing is Timing.BY_SIZE)


def gpus(count: int) -> Requirement:
    def lacking(features: Features) -> Optional[str]:
        if features.gpus >= count:
            return None
        return "needs a GPU" if count == 1 else f"needs {count} GPUs"

    return lacking


def feature(name: str, reason: str) -> Requirement:
    """Require the field of Features that has this name."""
    if name not in Features._fields:
        raise ValueError(f"Features has no field {name}.")
    return lambda features: None if getattr(features, name) else reason


def each(*requirements: Requirement) -> Requirement:
    """Require all of these."""

    def lacking(features: Features) -> Optional[str]:
        for requirement in requirements:
            reason = requirement(features)
            if reason:
                return reason
        return None

    return lacking


def why_not_share(features: Features) -> Optional[str]:
    """Return why two ranks cannot share one GPU, or None if they can."""
    if features.exclusive_gpus:
        return "a GPU in exclusive-process mode cannot be shared"
    return None if features.can_share_gpu else "NCCL before 2.5.6 cannot share one"


def why_not(candidate: Check, features: Features, ranks: int) -> Optional[str]:
    """Return why a stack with these features cannot run a check, or None if it can."""
    reason = candidate.needs(features) if candidate.needs else None
    placed = sum(slot.gpu is None for slot in candidate.layout(ranks))
    must_share = 0 < features.gpus < placed
    if not reason and must_share and why_not_share(features):
        return f"needs {placed} GPUs, as {why_not_share(features)}"
    return reason
