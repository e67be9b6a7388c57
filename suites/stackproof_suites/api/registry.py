"""What a check is. Defining one with `@check` is all that it takes to add it."""

import importlib
from typing import TYPE_CHECKING, Any, Callable, Dict, List, NamedTuple, Optional

if TYPE_CHECKING:
    from stackproof_suites.api.rank import Rank

Json = Dict[str, Any]
Body = Callable[["Rank"], None]
Requirement = Callable[[Json], Optional[str]]

GROUPS = ("bench", "conform", "init", "hazard")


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
    launcher: str = "fork"  # or a key of launchers.COMMANDS
    needs: Optional[Requirement] = None  # given the stack's features, why it cannot run
    joined: bool = False  # the body gets a joined rank, so such checks share one launch
    timed: bool = False  # its start-up time is compared with the baseline's
    should_work: bool = False  # a hazard in which even a prompt error is worse than finishing
    reuses_port: bool = False  # "address in use" may be its own doing
    fails_lookups: bool = False  # so may a stalled name lookup
    one_node: bool = False  # it is about one host, so in a run across nodes it takes the first
    undo: Optional[Callable[[], None]] = None  # restores what it did to the node; such a trial runs alone
    trains: bool = False  # it uses DDP, which imports torch's compiler
    meets_dead_peer: bool = False  # NCCL may be given the address of a process that is gone, and retry it
    least_ranks: int = 2  # a hazard on GPUs gets no more than these
    priority: int = 0  # within its group, a higher one runs sooner: real jobs meet it more often
    starts: int = 1  # communicators that one trial builds, for the planner
    pause_s: float = 0.0  # time that one trial waits on purpose, for the planner

    @property
    def group(self) -> str:
        return self.name.split("/")[0]

    @property
    def must_be_ok(self) -> bool:
        return self.group != "hazard"


_CHECKS: Dict[str, Check] = {}


def check(name: str, stands_for: str, **options: Any) -> Callable[[Body], Body]:
    def register(body: Body) -> Body:
        _CHECKS[name] = Check(name, body, stands_for, **options)
        return body

    return register


def all_checks() -> Dict[str, Check]:
    """Every check, by group and then in the order of definition."""
    for group in GROUPS:
        importlib.import_module("stackproof_suites.checks." + group)
    return {c.name: c for c in sorted(_CHECKS.values(), key=lambda c: GROUPS.index(c.group))}


def gpus(count: int) -> Requirement:
    def lacking(features: Json) -> Optional[str]:
        if features["gpus"] >= count:
            return None
        return "needs a GPU" if count == 1 else f"needs {count} GPUs"

    return lacking


def feature(name: str, reason: str) -> Requirement:
    return lambda features: None if features.get(name) else reason


def each(*requirements: Requirement) -> Requirement:
    return lambda features: next(filter(None, (need(features) for need in requirements)), None)


def why_not(candidate: Check, features: Json, ranks: int) -> Optional[str]:
    """Why a stack with these features cannot run a check, or None if it can."""
    reason = candidate.needs(features) if candidate.needs else None
    placed = sum(slot.gpu is None for slot in candidate.layout(ranks))
    if not reason and 0 < features["gpus"] < placed and not features["can_share_gpu"]:
        return f"needs {placed} GPUs, as NCCL before 2.5.6 cannot share one"
    return reason
