"""Turns the histories of a launch's ranks into one trial per check."""

import time
from typing import TYPE_CHECKING, Dict, List, Optional

from stackproof_suites.api.registry import Json
from stackproof_suites.evidence import failure_order
from stackproof_suites.harness.rank_process import RankProcess
from stackproof_suites.protocol import OUTCOMES, PHASES

if TYPE_CHECKING:
    from stackproof_suites.harness.launch import Launch

RAW_RANKS = 16


def phase_seconds(members: List[RankProcess], cold: bool) -> Dict[str, float]:
    """From the last rank's entry to the last rank's exit, so that waiting for a late rank counts once."""
    # How long a forked rank takes to exit depends on its supervisor, so only a fresh interpreter's exit is timed.
    lines = [[*m.history.marks, ("end", (cold and m.ended_t) or m.history.last_t)] for m in members if m.counts]
    seconds: Dict[str, float] = {}
    steps = list(zip(*lines))
    for step, following in zip(steps, steps[1:]):
        took = max(t for _, t in following) - max(t for _, t in step)
        seconds[step[0][0]] = round(seconds.get(step[0][0], 0.0) + took, 6)
    return seconds


def _findings(members: List[RankProcess], check: str, kind: str) -> List[Json]:
    return [
        dict({k: v for k, v in event.items() if k not in ("kind", "t", "check")}, rank=m.slot["rank"])
        for m in members
        for event in m.history.findings
        if event["check"] == check and event["kind"] == kind
    ]


def combine(samples: List[Json]) -> List[float]:
    """The ranks' times at one size. A lone call is over when its last rank is; nccl-tests averages a batch."""
    columns = zip(*(sample["times_us"] for sample in samples))
    return [max(column) if samples[0]["mode"] == "blocking" else sum(column) / len(column) for column in columns]


def combined(samples: List[Json], ranks: int) -> List[Json]:
    """Of many ranks, one sample per size is kept for them all, under the slowest one's number."""
    if ranks <= RAW_RANKS:
        return samples
    by_size: Dict[object, List[Json]] = {}
    for sample in samples:
        by_size.setdefault((sample["dtype"], sample["mode"], sample["bytes"]), []).append(sample)
    slowest = [(max(own, key=lambda sample: sum(sample["times_us"])), own) for own in by_size.values()]
    return [dict(sample, times_us=[round(t, 3) for t in combine(own)], combined=len(own)) for sample, own in slowest]


def _failure(launch: "Launch", quiet_s: float) -> Optional[Json]:
    """How the launch as a whole failed, if it did."""
    members = [m for m in launch.members if m.counts]
    if launch.local.starter and not launch.hung:
        # A launcher that gave up has ended the other ranks itself, or never started them.
        members = [m for m in members if m.history.error]
        if not members and launch.starter_code == 0 and all(m.history.finished for m in launch.members):
            return None
        if not members:
            log = launch.local.launcher_log().strip()
            phase = min((m.history.phase for m in launch.members), key=PHASES.index)
            signalled = (launch.starter_code or 0) < 0 or "SIGSEGV" in log or "SIGABRT" in log
            said = f"the launcher ended with status {launch.starter_code}: {log[-400:]}"
            return {"outcome": "crash" if signalled else "error", "phase": phase, "message": said}
    ends = [{"failed_t": m.failed_t(), "outcome": m.outcome(), "message": m.message(), "member": m} for m in members]
    failed: List[RankProcess] = [end["member"] for end in failure_order.in_order(ends) if end["failed_t"]]
    message = failed[0].message() if failed else None
    if launch.hung:
        phase = min([m.history.phase for m in launch.waiting()] or ["teardown"], key=PHASES.index)
        return {"outcome": "hang", "phase": phase, "message": message, "failed_after_s": round(quiet_s, 3)}
    if not failed:
        return None
    return {
        "outcome": max((m.outcome() for m in failed), key=OUTCOMES.index),
        "phase": failed[0].history.phase,
        "message": message,
        "failed_after_s": round(max(max((m.failed_t() or time.monotonic()) - m.history.last_t, 0) for m in failed), 3),
    }


def summarise(launch: "Launch", quiet_s: float) -> Json:
    members, names, launcher = launch.members, launch.request["checks"], launch.local.launcher
    failure = _failure(launch, quiet_s)
    unfinished = [name for name in names if any(m.counts and name not in m.history.ended for m in members)]
    last = unfinished[0] if failure and unfinished else names[-1]
    reached = names[: names.index(last) + 1]
    phases_s = phase_seconds(members, launcher != "fork")
    trials = []
    for name in reached:
        trial: Json = {"check": name, "outcome": "ok", "launcher": launcher, "ranks": launch.request["ranks"]}
        trial.update(launch.request["tags"], lookup_stall=launch.lookup_s > 0, phases_s=phases_s)
        notes = launch.notes + [note["text"] for note in _findings(members, name, "note")]
        if launch.lookup_s:
            notes.append("a name lookup stalled; that wait is neither a hang nor timed")
        trial.update(
            notes=list(dict.fromkeys(notes)), samples=combined(_findings(members, name, "sample"), len(members))
        )
        trial.update(wrong=_findings(members, name, "wrong"), output=_findings(members, name, "output"))
        skips = _findings(members, name, "skip")
        if failure and name == last:
            trial.update(failure)
        elif skips:
            trial.update(outcome="skipped", message=skips[0]["reason"], skip_cause=skips[0]["cause"])
        if trial["wrong"]:
            first = trial["wrong"][0]
            trial.pop("skip_cause", None)
            trial.update(outcome="wrong", phase=first["phase"], message=None, failed_after_s=first["after_s"])
        trials.append(trial)
    return {"trials": trials, "unreached": names[len(reached) :], "hung": launch.hung}
