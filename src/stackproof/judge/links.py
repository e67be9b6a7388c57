"""Whether failed starts on pairs follow one GPU or one link. Those are the host's, and no stack's.

A stack that fails now and then does so on any pair. So a GPU or a link is at fault only if it fails significantly
more often than the others do, and on every stack.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stackproof.judge import rates, traits
from stackproof.store import GpuName, Run, Trial
from stackproof_suites.protocol import Outcome

ALPHA = 0.001  # the chance that one look at a run blames its host for a stack's failures
LEAST_LINK_FAILURES = 4
LEAST_PARTNERS = 3  # with which a GPU must fail, or else its links are named
Ends = frozenset[GpuName]


@dataclass(frozen=True)
class BadPart:
    """One GPU, or the link between two, that is at fault."""

    gpus: tuple[GpuName, ...]
    failed: int  # of the starts on pairs that used it
    starts: int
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


def _failed(trials: Iterable[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.outcome is not Outcome.OK]


def _using(trials: Iterable[Trial], gpus: Iterable[GpuName]) -> list[Trial]:
    wanted = set(gpus)
    return [trial for trial in trials if wanted <= set(trial.pair)]


def _without_retests(trials: Sequence[Trial]) -> list[Trial]:
    """Leave out each link's starts after its first failure. Those were made because it had failed."""
    failed: set[tuple[str, Ends]] = set()
    kept = []
    for trial in trials:
        key = (trial.stack, frozenset(trial.pair))
        if key not in failed:
            kept.append(trial)
        if trial.outcome is not Outcome.OK:
            failed.add(key)
    return kept


def _p_against_the_rest(failed: int, starts: int, gpus: Ends, trials: Sequence[Trial]) -> float:
    others = [trial for trial in _without_retests(trials) if not gpus <= set(trial.pair)]
    return rates.p_more(failed, starts, len(_failed(others)), len(others))


def _fails_on_every_stack(gpus: Ends, trials: Sequence[Trial]) -> bool:
    return {trial.stack for trial in _failed(_using(trials, gpus))} == {trial.stack for trial in trials}


def _p_of_gpu(gpu: GpuName, trials: Sequence[Trial]) -> float:
    its = _without_retests(_using(trials, [gpu]))
    tried = {frozenset(trial.pair) for trial in its}
    failing = {frozenset(trial.pair) for trial in _failed(its)}
    if len(failing) < LEAST_PARTNERS or 2 * len(failing) <= len(tried):
        return 1.0
    return _p_against_the_rest(len(_failed(its)), len(its), frozenset([gpu]), trials)


def _p_of_link(ends: Ends, trials: Sequence[Trial]) -> float:
    its = _using(trials, ends)
    failed = len(_failed(its))
    if failed < LEAST_LINK_FAILURES:
        return 1.0
    # The first failure is why the link is looked at, so it is no evidence.
    return _p_against_the_rest(failed - 1, len(its) - 1, ends, trials)


def _in_order(gpus: Iterable[GpuName]) -> tuple[GpuName, ...]:
    return tuple(sorted(gpus, key=lambda gpu: (gpu.node or "", gpu.index)))


def _part(gpus: Iterable[GpuName], trials: Sequence[Trial], failed_alone: int = 0) -> BadPart:
    its = _using(trials, gpus)
    return BadPart(_in_order(gpus), len(_failed(its)), len(its), failed_alone)


def _unfit_gpus(run: Run, trials: Sequence[Trial]) -> list[BadPart]:
    """Return the GPUs that failed alone, unless every stack fails so often that this may be chance."""
    unfit = [_part([record.gpu], trials, record.tries) for record in run.unfit_gpus]
    by_stack = [on_sound_parts(starts_of(run, stack), unfit) for stack in run.entries]
    least_rate = min((len(_failed(starts)) + 1) / (len(starts) + 2) for starts in by_stack)
    return [part for part in unfit if least_rate**part.failed_alone <= ALPHA]


def _bad_gpus(trials: Sequence[Trial]) -> list[BadPart]:
    gpus = _in_order({gpu for trial in _failed(trials) for gpu in trial.pair})
    bad = [gpu for gpu in gpus if _p_of_gpu(gpu, trials) <= ALPHA / len(gpus)]
    return [_part([gpu], trials) for gpu in bad if _fails_on_every_stack(frozenset([gpu]), trials)]


def _bad_links(trials: Sequence[Trial]) -> list[BadPart]:
    suspects = list(dict.fromkeys(frozenset(trial.pair) for trial in _failed(trials)))
    bad = [ends for ends in suspects if _p_of_link(ends, trials) <= ALPHA / len(suspects)]
    return [_part(ends, trials) for ends in bad if _fails_on_every_stack(ends, trials)]


def blamed(run: Run) -> list[BadPart]:
    """Return the GPUs and then the links that are at fault."""
    trials = [trial for stack in run.entries for trial in starts_of(run, stack) if trial.pair]
    if not _failed(trials):
        return []
    bad = _unfit_gpus(run, trials)
    bad += _bad_gpus(on_sound_parts(trials, bad))
    return bad + _bad_links(on_sound_parts(trials, bad))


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
        if _failed(own):
            judged.trials[stack, check] = own
    return judged
