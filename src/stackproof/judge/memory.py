"""What a stack takes and leaks, against its baseline."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stackproof.judge.enums import Change
from stackproof.planning.settings import MIB
from stackproof.store import Run
from stackproof_suites.protocol import Per, Readings, Resource

LEAST_LAUNCHES = 3  # on each side, before a rise is a finding
# A rise must pass these. For descriptors and threads, any steady growth does.
FLOORS = {
    Per.ONCE: {Resource.GPU_MEMORY: 128 * MIB, Resource.HOST_MEMORY: 256 * MIB},
    Per.CALL: {Resource.GPU_MEMORY: 4096, Resource.GPU_TENSORS: 64, Resource.HOST_MEMORY: 4096, Resource.HEAP: 64},
    Per.START: {Resource.GPU_MEMORY: MIB, Resource.GPU_TENSORS: MIB, Resource.HOST_MEMORY: 8 * MIB, Resource.HEAP: MIB},
    Per.PEAK: {Resource.GPU_TENSORS: 128 * MIB, Resource.HOST_MEMORY: 64 * MIB},
}
# On a large card, the floor of a footprint is this share of its memory.
CARD_SHARE = 0.005
# The rise in a leak or in a kernel's peak must also pass this share of the baseline's.
LEAST_SHARE = 0.25
TOTAL = "all steps together"


class Subject(NamedTuple):
    """One thing that takes or leaks a resource."""

    what: str
    resource: Resource
    per: Per

    @property
    def is_step(self) -> bool:
        """Tell whether it is one part of a footprint."""
        return self.per is Per.ONCE and self.what != TOTAL


Amounts = dict[Subject, list[float]]  # subject -> its amount in each launch


@dataclass(frozen=True)
class Use:
    """How much of one resource a stack takes for one thing, in each launch, and how much its baseline does."""

    check: str
    subject: Subject
    ours: Sequence[float]
    theirs: Sequence[float]  # none on the baseline itself, or where it lacks this figure
    floor: float  # the rise that does not yet count
    change: Change
    steps: Sequence["Use"] = ()  # of a total

    @property
    def amount(self) -> float:
        return statistics.median(self.ours)

    @property
    def baseline_amount(self) -> float | None:
        return statistics.median(self.theirs) if self.theirs else None

    @property
    def gates(self) -> bool:
        """Tell whether it can be a finding. Memory may move between steps, so only a footprint's total can."""
        return not self.subject.is_step

    @property
    def looks_worse(self) -> bool:
        """Tell whether it is past the floor, but in too few launches or not in enough of them."""
        return self.gates and self.change is Change.INCONCLUSIVE

    @property
    def notable(self) -> bool:
        """Tell whether it is a footprint, a leak that is more than noise, or a kernel's peak that has risen."""
        if self.subject.per is Per.PEAK:
            return self.change in (Change.WORSE, Change.INCONCLUSIVE)
        return self.subject.per is Per.ONCE or self.amount > self.floor


def _floor(run: Run, subject: Subject) -> float:
    floor: float = FLOORS[subject.per].get(subject.resource, 0)
    if subject.per is Per.ONCE and subject.resource is Resource.GPU_MEMORY and run.manifest.host.gpus:
        return max(floor, CARD_SHARE * MIB * min(gpu.memory_mib for gpu in run.manifest.host.gpus))
    return floor


def _launches(run: Run, stack: str, check: str) -> list[dict[Subject, Readings]]:
    launches = []
    for trial in run.of(stack, check):
        if trial.ran_to_its_end:
            launches.append(
                {Subject(readings.what, readings.resource, readings.per): readings for readings in trial.readings}
            )
    return launches


def _amounts(launches: Sequence[dict[Subject, Readings]], summed: Collection[Subject]) -> Amounts:
    """Return each subject's amounts, and each resource's total over `summed`, less what those steps free."""
    amounts: Amounts = defaultdict(list)
    for launch in launches:
        totals: dict[Subject, float] = defaultdict(float)
        for subject, readings in launch.items():
            amounts[subject].append(readings.growth)
            if subject in summed:
                totals[subject._replace(what=TOTAL)] += readings.held[-1] - readings.held[0]
        for subject, total in totals.items():
            amounts[subject].append(max(total, 0))
    return amounts


def _change(subject: Subject, floor: float, ours: Sequence[float], theirs: Sequence[float]) -> Change:
    def exceeds(amount: float, other: float) -> bool:
        return amount - other > max(floor, 0 if subject.per is Per.ONCE else LEAST_SHARE * other)

    if not theirs:
        return Change.SKIPPED
    if exceeds(statistics.median(theirs), statistics.median(ours)):
        return Change.BETTER
    if not exceeds(statistics.median(ours), statistics.median(theirs)):
        return Change.SAME
    # Quartiles and not extremes, so that one odd launch among many cannot hide a rise.
    low = sorted(ours)[len(ours) // 4]
    high = sorted(theirs, reverse=True)[len(theirs) // 4]
    shown = min(len(ours), len(theirs)) >= LEAST_LAUNCHES and exceeds(low, high)
    return Change.WORSE if shown else Change.INCONCLUSIVE


def _with_steps(total: Use, all_uses: Sequence[Use]) -> Use:
    if total.subject.what != TOTAL:
        return total
    steps = [use for use in all_uses if use.subject.is_step and use.subject.resource is total.subject.resource]
    return replace(total, steps=steps)


def uses(run: Run, stack: str, check: str) -> list[Use]:
    """Return what a stack takes and leaks in a check. The list is empty for a check that takes no readings."""
    our_launches = _launches(run, stack, check)
    if not any(our_launches):
        return []
    is_baseline = stack == run.baseline_of(stack)
    their_launches = [] if is_baseline else _launches(run, run.baseline_of(stack), check)
    # Only the steps that both took, so that the totals are of like things.
    summed = {
        step
        for step in our_launches[0]
        if step.is_step and all(step in launch for launch in (*our_launches, *their_launches))
    }
    theirs = _amounts(their_launches, summed)
    all_uses = []
    for subject, ours in _amounts(our_launches, summed).items():
        floor = _floor(run, subject)
        change = Change.BASELINE if is_baseline else _change(subject, floor, ours, theirs[subject])
        all_uses.append(Use(check, subject, ours, theirs[subject], floor, change))
    return [_with_steps(use, all_uses) for use in all_uses]


def unsettled(all_uses: Sequence[Use]) -> list[Use]:
    """Return what looks worse in one check, unless the check already has a finding."""
    if any(use.gates and use.change is Change.WORSE for use in all_uses):
        return []
    return [use for use in all_uses if use.looks_worse]
