"""What a run is asked to do: the profile, the checks and the sweeps."""

import fnmatch
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from stackproof.accelerators.nvidia import Gpu
from stackproof.errors import UsageError, suggest
from stackproof.planning.own_checks import OwnChecks
from stackproof.planning.workloads import GROUP, Workload
from stackproof.store import SettingChange
from stackproof_suites.api.registry import Check, all_checks, leading_sweep, why_not
from stackproof_suites.protocol import Features, Params, Sweep, Timing

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MODES = ("pipelined", "blocking", "graph")
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# The elements of a large conformance case, and of one where each rank has a GPU.
LARGE_CASE = 128 * KIB + 3
LARGE_CASE_ON_GPUS = 8 * MIB + 3
HAZARD_RANKS = 2  # unless its mistake needs more
LEAST_GPUS_FOR_PAIRS = 4  # with fewer, no two pairs can run at once


@dataclass(frozen=True)
class Profile:
    """The time that a run aims at per stack, and the trials that are wanted if they fit."""

    budget_s: float
    rounds: int
    kernel_rounds: int  # three can show only a large slowdown, and six one that is just past the threshold
    startups: int
    pair_starts: int  # whatever the aim. 300 clean ones rule out a failure rate of 1%
    forked: int
    cold: int
    hazards: int
    conform: int
    seconds_per_size: float
    timed_startups: int  # the rounds of init/startup that its verdict needs
    call_limit_s: float  # on GPUs, sizes stop where one call would take longer


PROFILES = {
    "quick": Profile(
        300,
        rounds=6,
        kernel_rounds=3,
        startups=30,
        pair_starts=300,
        forked=3,
        cold=1,
        hazards=2,
        conform=1,
        seconds_per_size=0.02,
        timed_startups=8,
        call_limit_s=0.05,
    ),
    "standard": Profile(
        1200,
        rounds=8,
        kernel_rounds=6,
        startups=60,
        pair_starts=300,
        forked=10,
        cold=3,
        hazards=6,
        conform=2,
        seconds_per_size=0.05,
        timed_startups=16,
        call_limit_s=0.1,
    ),
    "soak": Profile(
        3600,
        rounds=40,
        kernel_rounds=20,
        startups=20000,
        pair_starts=1000,
        forked=2000,
        cold=200,
        hazards=200,
        conform=50,
        seconds_per_size=0.1,
        timed_startups=16,
        call_limit_s=0.5,
    ),
}


# Gloo has fewer ways to go wrong than NCCL, and a first run should be over in minutes.
QUICK_ON_CPU = replace(PROFILES["quick"], forked=1, seconds_per_size=0.01)


def _matching(pattern: str, names: Collection[str]) -> list[str]:
    """Return the names that match a pattern, which is a glob or the name of a group."""
    matches = fnmatch.filter(names, pattern) or fnmatch.filter(names, pattern.rstrip("/") + "/*")
    if matches:
        return matches
    if pattern.partition("/")[0] == GROUP and not fnmatch.filter(names, f"{GROUP}/*"):
        raise UsageError(f"--only {pattern!r} is for workloads, and there is none. Add --workload COMMAND.")
    without_group = [name for name in names if name.endswith("/" + pattern)]
    hint = f"Did you mean {without_group[0]!r}?" if without_group else suggest(pattern, names)
    raise UsageError(f"--only {pattern!r} matches no check. {hint}")


def select_checks(patterns: Sequence[str], own: Sequence[Check] = ()) -> list[Check]:
    """Return the checks that --only chooses, or all of them. Each pattern may be a list with commas."""
    known = {check.name: check for check in own} | all_checks()
    words = [word.strip().lower() for text in patterns for word in text.split(",") if word.strip()]
    if not words:
        return list(known.values())
    chosen = {name for word in words for name in _matching(word, known)}
    return [check for check in known.values() if check.name in chosen]


def ladder(first: int, last: int, factor: int) -> list[int]:
    """Return the numbers from `first` up by `factor`, always ending at `last`."""
    steps = []
    while first < last:
        steps.append(first)
        first *= factor
    return [*steps, last]


@dataclass
class Settings:
    """All that the user and the hardware have settled about a run."""

    checks: list[Check]
    gpus: list[Gpu] = field(default_factory=list)
    rank_counts: list[int] = field(default_factory=lambda: [2])
    profile_name: str = "quick"
    nodes: int = 1
    rehearsal: bool = False
    budget: float | None = None
    trials: int | None = None
    rounds: int | None = None
    timeout_s: float | None = None
    threshold: float = 0.05
    sizes: list[int] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    modes: list[str] = field(default_factory=list)
    chosen: bool = False  # by --only
    ranks_are_given: bool = False
    fail_fast: bool = False
    largest_bytes: int | None = None  # once a measured bandwidth has capped the profile's sizes
    tries: list[SettingChange] = field(default_factory=list)
    experiment_budget: float | None = None
    own_checks: OwnChecks | None = None
    workloads: dict[str, Workload] = field(default_factory=dict)  # by check

    @property
    def known(self) -> dict[str, Check]:
        """Return every check that --only could have chosen."""
        users_checks = [workload.check for workload in self.workloads.values()]
        users_checks += self.own_checks.checks if self.own_checks else []
        return {check.name: check for check in users_checks} | all_checks()

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def ranks(self) -> int:
        return max(self.rank_counts)

    @property
    def shared_gpu(self) -> bool:
        return 0 < len(self.gpus) < self.per_node

    @property
    def per_node(self) -> int:
        return math.ceil(self.ranks / self.nodes)

    @property
    def on_one_node(self) -> int:
        """Return the ranks of a check that stays within a node."""
        return max(self.per_node, 2)

    @property
    def gpu_count(self) -> int:
        """Return the GPUs of all nodes together."""
        return len(self.gpus) * self.nodes

    @property
    def has_pairs(self) -> bool:
        """Tell whether the run makes starts on pairs, which fill any GPUs that other checks leave idle."""
        chosen = any(check.on_pairs and not self.leaves_out(check) for check in self.checks)
        return chosen and self.gpu_count >= LEAST_GPUS_FOR_PAIRS

    def ranks_of(self, check: Check) -> int:
        """Return the ranks of a check's launch. On one host's GPUs, some checks leave GPUs to the others."""
        if check.alone:
            return 1
        if check.on_pairs:
            return 2
        if self.nodes > 1:
            return self.on_one_node if check.one_node else self.ranks
        if not self.gpus:
            return self.ranks
        if not check.must_be_ok:
            return min(check.enough_ranks or HAZARD_RANKS, self.ranks)
        takes_all = self.ranks_are_given or self.profile_name == "soak" or not check.enough_ranks
        return self.ranks if takes_all else min(check.enough_ranks, self.ranks)

    def why_not(self, check: Check, features: Features) -> str | None:
        """Return why a stack with these features cannot run a check on this hardware, or None if it can."""
        if check.on_pairs and self.gpu_count < LEAST_GPUS_FOR_PAIRS:
            return f"needs {LEAST_GPUS_FOR_PAIRS} GPUs"
        return why_not(check, features, self.on_one_node if check.one_node else self.per_node)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Return the ranks and nodes of each benchmark launch: within one node, and across 2, 4 and so on."""
        if self.nodes == 1:
            return [(ranks, 1) for ranks in self.rank_counts]
        within = [] if len(self.gpus) == 1 else [(self.on_one_node, 1)]
        scaling = [(nodes * self.per_node, nodes) for nodes in ladder(2, self.nodes, 2)]
        return list(dict.fromkeys([*within, *scaling, *((ranks, self.nodes) for ranks in self.rank_counts)]))

    @property
    def brief(self) -> bool:
        """Tell whether this is the shorter `quick` of a run on CPU."""
        return self.profile_name == "quick" and not self.gpus

    @property
    def profile(self) -> Profile:
        return QUICK_ON_CPU if self.brief else PROFILES[self.profile_name]

    @property
    def promised(self) -> list[str]:
        """Return the checks without which no stack passes."""
        if self.profile_name == "quick" and not self.chosen:
            return [check.name for check in self.checks if check.in_quick]
        return [check.name for check in self.checks]

    def leaves_out(self, check: Check) -> bool:
        """Tell whether the profile does not run this check, however much time is left."""
        return check.thorough and self.profile_name == "quick" and not self.chosen

    @property
    def budget_s(self) -> float:
        # Each further width of launch repeats the benchmarks, which take about half of a budget.
        widths = len({nodes for _, nodes in self.shapes})
        return self.budget or self.profile.budget_s * (widths + 1) / 2

    @property
    def experiment_budget_s(self) -> float:
        if self.experiment_budget is not None:
            return self.experiment_budget
        return 0 if self.fail_fast and not self.tries else self.budget_s / 2

    def _largest(self) -> int:
        if self.gpus and not self.shared_gpu:
            return 8 * GIB
        return 16 * MIB if self.profile_name == "quick" else 64 * MIB

    def _capped(self, sizes: list[int]) -> list[int]:
        if not self.largest_bytes or sizes[-1] <= self.largest_bytes:
            return sizes
        return [*(size for size in sizes if size < self.largest_bytes), self.largest_bytes]

    def _profile_sizes(self, in_full: bool) -> list[int]:
        largest = self._largest()
        if self.brief:
            return [8, KIB, 64 * KIB, *ladder(MIB, largest, 4)] if in_full else [KIB, 64 * KIB, 2 * MIB]
        if not in_full:
            return ladder(KIB, min(largest // 4, GIB), 16 if largest > GIB else 8)
        return [8, *ladder(64, largest, 4)] if self.profile_name == "quick" else ladder(8, largest, 2)

    def _profile_modes(self, in_full: bool) -> list[str]:
        modes = ["pipelined", "blocking"] if in_full else ["pipelined"]
        if self.profile_name == "soak" and self.gpus:
            modes.append("graph")
        return modes

    def sweeps(self, check: Check) -> list[Sweep]:
        """Return the types, modes and sizes of one benchmark. Outside `soak`, only one all-reduce gets them all."""
        soak = self.profile_name == "soak"
        all_types = soak or (check.essential and self.profile_name != "quick")
        dtypes = self.dtypes or (list(DTYPES.values()) if all_types else ["float32"])
        sweeps = []
        for dtype in dtypes:
            in_full = soak or (check.essential and dtype == dtypes[0])
            modes = self.modes or self._profile_modes(in_full)
            sweeps.append(Sweep(dtype, modes, self.sizes or self._capped(self._profile_sizes(in_full))))
        return sweeps

    def params(self) -> Params:
        """Return what the checks are told."""
        swept = [check for check in self.checks if check.timing is Timing.BY_SIZE]
        # nccl-tests runs the all-reduce alone, unless the run is long or is about other collectives.
        reference = [leading_sweep()]
        if swept and (self.profile_name == "soak" or leading_sweep() not in swept):
            reference = swept
        return Params(
            sweeps={check.name: self.sweeps(check) for check in swept},
            nccl_tests={check.short_name: self.sweeps(check)[0].sizes for check in reference},
            seconds_per_size=self.profile.seconds_per_size,
            large_count=LARGE_CASE_ON_GPUS if self._largest() > GIB else LARGE_CASE,
        )
