"""Whether a stack and its baseline have the same fault. That is no regression, and so does not gate."""

import re
from collections.abc import Hashable

from stackproof.diagnose import defects, nodes
from stackproof.judge import rates, traits
from stackproof.judge.enums import FINDINGS, Change
from stackproof.store import Run, Trial
from stackproof_suites.checks.packages.loading import BUILT_FOR_ANOTHER_STACK
from stackproof_suites.evidence import calls, frames
from stackproof_suites.protocol import START_PHASES, FailedPart, Outcome, RankSnapshot

# What differs between two reports of one fault: places in the source, addresses, ranks, ports and times.
_INCIDENTAL = re.compile(r"\S*/\S*|0x[0-9a-f]+|(?<!signal )(?<!status )(?<!code )(?<!\d)\d+")
# NCCL's first line is the same for most of its errors.
_NCCL_DETAIL = re.compile(r"Last error:\s*(.*)")


def _waits_at(rank: RankSnapshot) -> tuple[str | None, str | None]:
    """Return the check's line, which is the same in every stack, and the call of torch's that it is in."""
    stack = frames.parse(rank.stack)
    sites = (frame.site.rpartition("/checks/")[2] for frame in stack if "/stackproof_suites/checks/" in frame.file)
    return next(sites, None), calls.called_in(stack)


def fault(run: Run, trial: Trial) -> Hashable:
    """Return a key that is equal for two failed trials if they have the same fault."""
    if defect := defects.of_trial(run, trial):
        return defect.id
    message = trial.message or ""
    words = " ".join([message.partition("\n")[0], *_NCCL_DETAIL.findall(message)])
    places = frozenset(_waits_at(rank) for rank in trial.evidence.ranks if rank.stack and trial.outcome is Outcome.HANG)
    return trial.outcome, trial.phase, _INCIDENTAL.sub("", words), places


def _failures(run: Run, stack: str, check: str) -> list[Trial]:
    return [trial for trial in run.of(stack, check) if trial.outcome is not Outcome.OK]


def _fault_of_part(part: FailedPart) -> Hashable:
    """A part, such as a package, has the same fault if it fails with the same kind of error, whatever the words."""
    return part.name, part.message.partition(":")[0], bool(BUILT_FOR_ANOTHER_STACK.search(part.message))


def _faults(run: Run, stack: str, check: str) -> set[Hashable]:
    faults: set[Hashable] = set()
    for trial in _failures(run, stack, check):
        faults.update(map(_fault_of_part, trial.failed_parts) if trial.failed_parts else [fault(run, trial)])
    return faults


def unshared_parts(run: Run, trial: Trial) -> list[FailedPart]:
    """Return the parts that failed in a trial and not so on the baseline, or all of them if there is none such."""
    on_baseline = _faults(run, run.baseline_of(trial.stack), trial.check)
    return [part for part in trial.failed_parts if _fault_of_part(part) not in on_baseline] or trial.failed_parts


def _may_be_excused(run: Run, stack: str, check: str) -> bool:
    """Tell whether the failures can be shared. Wrong data cannot, nor a failed start, all-reduce or own job."""
    declared = traits.of(run.manifest, check)
    if not traits.source(run.manifest).scheduled or not declared.must_be_ok or declared.vital or declared.own_job:
        return False
    # In a comparison of runs, no stack does better than in its own.
    earlier = [reason for reason in run.earlier if reason.stack == stack and reason.check == check]
    if any(reason.verdict in FINDINGS for reason in earlier):
        return False
    failures = _failures(run, stack, check)
    # Only a start-up check may have its own way to start. Every other begins as the plain start does.
    failed_to_start = any(trial.phase in START_PHASES for trial in failures)
    plain_start_failed = failed_to_start and not traits.is_start_up(run.manifest, check)
    wrong = any(trial.outcome is Outcome.WRONG for trial in failures)
    return bool(failures) and not (plain_start_failed or wrong or nodes.blamed(run, stack, check))


def _baseline_has_it(run: Run, candidate: str, check: str) -> bool:
    if not _may_be_excused(run, candidate, check):
        return False
    by_rate = rates.compare(run, candidate, check)
    more_often = by_rate.looks_worse or by_rate.change is Change.WORSE
    return not more_often and _faults(run, candidate, check) <= _faults(run, run.baseline_of(candidate), check)


def is_shared(run: Run, stack: str, check: str) -> bool:
    """Tell whether every failure of this check is one that a candidate and its baseline both have."""
    baseline = run.baseline_of(stack)
    if stack != baseline and not run.entries[stack].control:
        return _baseline_has_it(run, stack, check)
    if not _may_be_excused(run, stack, check):
        return False
    # The control is the baseline again, so it cannot excuse the baseline.
    others = [name for name, entry in run.entries.items() if name != baseline and not entry.control]
    sharing = [name for name in others if run.baseline_of(name) == baseline and _baseline_has_it(run, name, check)]
    return _faults(run, stack, check) <= {key for name in sharing for key in _faults(run, name, check)}


def may_prove_shared(run: Run, stack: str, check: str) -> bool:
    """Tell whether a fault is shared, or a stack that could share it has yet to run the check."""
    baseline = run.baseline_of(stack)
    others = [baseline] if stack != baseline else [name for name in run.entries if name != baseline]
    able = [name for name in others if not (run.facts[name].broken or run.entries[name].control)]
    awaited = any(not run.of(name, check) and (name, check) not in run.skips for name in able)
    return is_shared(run, stack, check) or (awaited and _may_be_excused(run, stack, check))
