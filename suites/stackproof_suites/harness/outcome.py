"""Turns the histories of a launch's ranks into one result per check."""

import time
from typing import Dict, List, NamedTuple, Optional, Sequence, Type

from stackproof_suites.evidence import failure_order
from stackproof_suites.harness.rank_process import RankProcess
from stackproof_suites.protocol import (
    OUTCOMES,
    PHASES,
    FailedPart,
    Failure,
    Json,
    KernelTime,
    Message,
    Outcome,
    Phase,
    ProgramResult,
    Readings,
    Sample,
    Skipped,
    TrialResult,
    Written,
    WrongValue,
    combine_ranks,
    from_json,
)

LAUNCHER_CHARACTERS = 400
RAW_RANKS = 16  # with more ranks, their samples are combined before they are sent


class LauncherEnd(NamedTuple):
    """How a program such as torchrun ended."""

    code: Optional[int]
    log: str


def _earliest(phases: Sequence[Phase]) -> Phase:
    return min(phases, key=PHASES.index, default=Phase.TEARDOWN)


def phase_seconds(ranks: Sequence[RankProcess], cold: bool) -> Dict[Phase, float]:
    """Time each phase from the last rank's entry to the last rank's exit, so that a late rank counts once."""
    counted = [rank for rank in ranks if rank.is_judged]
    if not counted:
        return {}
    boundaries = []
    for rank in counted:
        # How long a forked rank takes to exit depends on its supervisor, so only a fresh interpreter's exit is timed.
        end_t = rank.ended_t if cold and rank.ended_t else rank.history.last_t
        boundaries.append([*(t for _, t in rank.history.marks), end_t])
    latest_t = [max(times) for times in zip(*boundaries)]
    seconds: Dict[Phase, float] = {}
    for (phase, _), began_t, ended_t in zip(counted[0].history.marks, latest_t, latest_t[1:]):
        seconds[phase] = round(seconds.get(phase, 0.0) + ended_t - began_t, 6)
    return seconds


def combined(samples: List[Sample], ranks: int) -> List[Sample]:
    """Reduce the samples of many ranks to one per size, under the slowest rank's number."""
    if ranks <= RAW_RANKS:
        return samples
    by_size: Dict[object, List[Sample]] = {}
    for sample in samples:
        by_size.setdefault((sample.dtype, sample.mode, sample.bytes), []).append(sample)
    kept = []
    for alike in by_size.values():
        slowest = max(alike, key=lambda sample: sum(sample.times_us))
        kept.append(slowest._replace(times_us=[round(t, 3) for t in combine_ranks(alike)], combined=len(alike)))
    return kept


def heaviest(readings: List[Readings]) -> List[Readings]:
    """Keep for each subject the readings of the rank that grew most: a job ends when its first rank runs out."""
    by_subject: Dict[object, List[Readings]] = {}
    for reading in readings:
        by_subject.setdefault((reading.what, reading.resource), []).append(reading)
    return [max(alike, key=lambda reading: reading.growth) for alike in by_subject.values()]


def _in_order_of_failure(ranks: Sequence[RankProcess]) -> List[RankProcess]:
    failed = [rank for rank in ranks if rank.failed]
    snapshots = [rank.snapshot(0) for rank in failed]
    owners = {id(snapshot): rank for snapshot, rank in zip(snapshots, failed)}
    return [owners[id(snapshot)] for snapshot in failure_order.in_order(snapshots)]


def hang(ranks: Sequence[RankProcess], quiet_s: float) -> Failure:
    waiting = [rank for rank in ranks if rank.is_judged and rank.ended_t is None]
    failed = _in_order_of_failure(ranks)
    message = failed[0].message() if failed else None
    return Failure(Outcome.HANG, _earliest([rank.history.phase for rank in waiting]), message, round(quiet_s, 3))


def failure_among(ranks: Sequence[RankProcess]) -> Optional[Failure]:
    """Return how a launch that is over failed, if it did."""
    failed = _in_order_of_failure(ranks)
    if not failed:
        return None
    outcome = max((rank.outcome() for rank in failed), key=OUTCOMES.index)
    silent_s = [(rank.failed_t() or time.monotonic()) - rank.history.last_t for rank in failed]
    return Failure(outcome, failed[0].history.phase, failed[0].message(), round(max(0, *silent_s), 3))


def _last_lines(log: str) -> str:
    """Return the end of a log, from the start of a line unless the last line alone is too long."""
    end = log[-LAUNCHER_CHARACTERS:]
    return end if end == log else end.partition("\n")[2].lstrip() or end


def failure_under_launcher(ranks: Sequence[RankProcess], launcher: LauncherEnd) -> Optional[Failure]:
    """Return how a launch failed, if it did. A launcher that gave up has ended the other ranks, or never ran them."""
    raised = [rank for rank in ranks if rank.is_judged and rank.history.error]
    if raised:
        return failure_among(raised)
    if launcher.code == 0 and all(rank.history.finished for rank in ranks):
        return None
    log = launcher.log.strip()
    signalled = (launcher.code or 0) < 0 or "SIGSEGV" in log or "SIGABRT" in log
    return Failure(
        Outcome.CRASH if signalled else Outcome.ERROR,
        _earliest([rank.history.phase for rank in ranks]),
        f"the launcher ended with status {launcher.code}: {_last_lines(log)}",
    )


def _events(ranks: Sequence[RankProcess], check: str, kind: str) -> List[Json]:
    return [event for rank in ranks for event in rank.history.said(kind) if event["check"] == check]


def _values(ranks: Sequence[RankProcess], check: str, kind: str, message: Type[Message]) -> List[Message]:
    return [from_json(message, event["value"]) for event in _events(ranks, check, kind)]


def _texts(ranks: Sequence[RankProcess], check: str, kind: str) -> List[str]:
    return list(dict.fromkeys(event["text"] for event in _events(ranks, check, kind)))


def _trial(ranks: Sequence[RankProcess], check: str, failure: Optional[Failure], notes: List[str]) -> TrialResult:
    wrong = _values(ranks, check, "wrong", WrongValue)
    if wrong:  # worse than whatever followed
        failure = Failure(Outcome.WRONG, wrong[0].phase, None, wrong[0].after_s)
    notes = [*notes, *_texts(ranks, check, "note")]
    failed_parts = list({part.name: part for part in _values(ranks, check, "failed part", FailedPart)}.values())
    if failure:
        notes += [part.text for part in failed_parts]
        failed_parts = []
    elif failed_parts:
        failure = Failure(Outcome.ERROR, Phase.WORK, "\n".join(part.text for part in failed_parts))
    skips = _values(ranks, check, "skip", Skipped)
    output: Dict[str, List[str]] = {}
    for event in _events(ranks, check, "output"):
        output.setdefault(event["collective"], []).append(event["line"])
    return TrialResult(
        check=check,
        failure=failure,
        skipped=skips[0] if skips and not failure else None,
        notes=list(dict.fromkeys(notes)),
        samples=combined(_values(ranks, check, "sample", Sample), len(ranks)),
        wrong=wrong,
        output=output,
        written=_values(ranks, check, "written", Written),
        readings=heaviest(_values(ranks, check, "readings", Readings)),
        shown=list(dict.fromkeys(event["part"] for event in _events(ranks, check, "shown"))),
        kernels=_values(ranks, check, "kernel", KernelTime),
        failed_parts=failed_parts,
        results=_values(ranks, check, "result", ProgramResult),
        caveats=_texts(ranks, check, "caveat"),
    )


def trials(
    ranks: Sequence[RankProcess], checks: List[str], failure: Optional[Failure], notes: List[str]
) -> List[TrialResult]:
    """Return a result for each check that was reached. The failure goes to the first that a rank did not finish."""
    results: List[TrialResult] = []
    for check in checks:
        finished = all(check in rank.history.ended for rank in ranks if rank.is_judged)
        if failure and (not finished or check == checks[-1]):
            return [*results, _trial(ranks, check, failure, notes)]
        results.append(_trial(ranks, check, None, notes))
    return results
