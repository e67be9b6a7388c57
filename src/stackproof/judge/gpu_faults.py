"""Whether failed starts on pairs follow one GPU or one link. Those are the host's, and no stack's.

A stack that fails now and then does so on any pair. So a GPU or a link is at fault only if it fails significantly
more often than the others do, and on every stack.
"""

import copy
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass

from stackproof.judge import rates, traits
from stackproof.store import GpuName, Run, Trial
from stackproof_suites.protocol import Outcome

ALPHA = 0.001  # the chance that one look at a run blames its host for a stack's failures
ALONE_ALPHA = 1e-5  # lower, since both GPUs are tried alone after every failure
LEAST_LINK_FAILURES = 4
LEAST_PARTNERS = 3  # with which a GPU must fail, or else its links are named
LEAST_GPU_FACTOR = 3  # between its rate of failure and that of the other GPUs, before any retest
Ends = frozenset[GpuName]


@dataclass(frozen=True)
class BadPart:
    """One GPU, or the link between two, that is at fault."""

    gpus: tuple[GpuName, ...]
    failed: int  # of the starts on pairs that used it
    starts: int
    stacks: frozenset[str]  # that made those starts
    failed_alone: int = 0  # the starts of this GPU by itself, all of which failed

    def is_in(self, pair: Iterable[GpuName]) -> bool:
        return set(self.gpus) <= set(pair)


def check_of(run: Run) -> str | None:
    """Return the check whose trials are starts on pairs, if the run has it."""
    return next((name for name in run.manifest.checks if traits.of(run.manifest, name).on_pairs), None)


def starts_of(run: Run, stack: str) -> list[Trial]:
    return run.of(stack, check_of(run) or "")


def on_sound_parts(trials: Iterable[Trial], bad: Sequence[BadPart]) -> list[Trial]:
    return [trial for trial in trials if not any(part.is_in(trial.pair) for part in bad)]


@dataclass
class _Tally:
    """One stack's starts on one link."""

    stack: str
    ends: Ends
    starts: int = 0
    failed: int = 0
    planned: int = 0  # the starts up to its first failure. Those after it may have been made because of it


def _tallies(run: Run) -> list[_Tally]:
    by_link: dict[tuple[str, Ends], _Tally] = {}
    for stack in run.entries:
        for trial in starts_of(run, stack):
            ends = frozenset(trial.pair)
            tally = by_link.setdefault((stack, ends), _Tally(stack, ends))
            tally.starts += 1
            tally.planned += not tally.failed
            tally.failed += trial.outcome is not Outcome.OK
    return list(by_link.values())


def _using(tallies: Iterable[_Tally], gpus: Ends) -> list[_Tally]:
    return [tally for tally in tallies if gpus <= tally.ends]


def _apart_from(tallies: Iterable[_Tally], bad: Sequence[BadPart]) -> list[_Tally]:
    return [tally for tally in tallies if not any(part.is_in(tally.ends) for part in bad)]


def _of_all_starts(tallies: Sequence[_Tally]) -> tuple[int, int]:
    """Count the failures and the starts."""
    return sum(tally.failed for tally in tallies), sum(tally.starts for tally in tallies)


def _of_planned_starts(tallies: Sequence[_Tally]) -> tuple[int, int]:
    return sum(bool(tally.failed) for tally in tallies), sum(tally.planned for tally in tallies)


def _p_against_the_rest(failed: int, starts: int, gpus: Ends, tallies: Sequence[_Tally]) -> float:
    others = [tally for tally in tallies if not gpus <= tally.ends]
    return rates.p_more(failed, starts, *_of_planned_starts(others))


def _p_of_gpu(gpu: Ends, tallies: Sequence[_Tally]) -> float:
    its = _using(tallies, gpu)
    failing = {tally.ends for tally in its if tally.failed}
    if len(failing) < LEAST_PARTNERS:
        return 1.0
    # Where links fail all over the host, each GPU has some that do, and the retests alone would make it stand out.
    failed, starts = _of_planned_starts(its)
    others_failed, others = _of_planned_starts([tally for tally in tallies if not gpu <= tally.ends])
    if failed * others <= LEAST_GPU_FACTOR * others_failed * starts:
        return 1.0
    failed, starts = _of_all_starts(its)
    return _p_against_the_rest(failed - 1, starts - 1, gpu, tallies)


def _p_of_link(ends: Ends, tallies: Sequence[_Tally]) -> float:
    failed, starts = _of_all_starts(_using(tallies, ends))
    if failed < LEAST_LINK_FAILURES:
        return 1.0
    # The first failure is why the link is looked at, so it is no evidence.
    return _p_against_the_rest(failed - 1, starts - 1, ends, tallies)


def _part(gpus: Ends, tallies: Sequence[_Tally], failed_alone: int = 0) -> BadPart:
    in_order = sorted(gpus, key=lambda gpu: (gpu.node or "", gpu.index))
    its = _using(tallies, gpus)
    return BadPart(tuple(in_order), *_of_all_starts(its), frozenset(tally.stack for tally in its), failed_alone)


def _significant(
    suspects: Set[Ends], p_of: Callable[[Ends, Sequence[_Tally]], float], tallies: Sequence[_Tally]
) -> list[BadPart]:
    """Return the suspects that fail more often than the rest, and on every stack that has tried them."""
    bad = []
    for gpus in suspects:
        its = _using(tallies, gpus)
        on_every_stack = {tally.stack for tally in its if tally.failed} == {tally.stack for tally in its}
        if on_every_stack and p_of(gpus, tallies) <= ALPHA / len(suspects):
            bad.append(_part(gpus, tallies))
    return sorted(bad, key=lambda part: [(gpu.node or "", gpu.index) for gpu in part.gpus])


def fails_alone(run: Run, gpu: GpuName, witnesses: Sequence[str]) -> bool:
    """Tell whether it is beyond chance that each of these stacks has failed a start on this GPU by itself."""
    elsewhere = [tally for tally in _tallies(run) if gpu not in tally.ends]
    chance = 1.0
    for stack in witnesses:
        failed, starts = _of_all_starts([tally for tally in elsewhere if tally.stack == stack])
        chance *= (failed + 1) / (starts + 2)  # its rate of failure, with room for doubt where it has had few starts
    return chance <= ALONE_ALPHA


def blamed(run: Run) -> list[BadPart]:
    """Return the GPUs and then the links that are at fault."""
    if run.manifest.compared:  # a host may break or be repaired between runs, so each run was judged by itself
        return []
    tallies = _tallies(run)
    bad = [_part(frozenset([record.gpu]), tallies, record.tries) for record in run.unfit_gpus]
    rest = _apart_from(tallies, bad)
    bad += _significant({frozenset([gpu]) for tally in rest if tally.failed for gpu in tally.ends}, _p_of_gpu, rest)
    rest = _apart_from(tallies, bad)
    return bad + _significant({tally.ends for tally in rest if tally.failed and tally.ends}, _p_of_link, rest)


def judged_run(run: Run, bad: Sequence[BadPart]) -> Run:
    """Return the run without the starts on bad parts, for each stack that also has failures of its own.

    Any other stack keeps them, since they are the evidence against the host.
    """
    check = check_of(run)
    if not (bad and check):
        return run
    judged = copy.copy(run)
    judged.trials = dict(run.trials)
    for stack in run.entries:
        own = on_sound_parts(run.of(stack, check), bad)
        if any(trial.outcome is not Outcome.OK for trial in own):
            judged.trials[stack, check] = own
    return judged
