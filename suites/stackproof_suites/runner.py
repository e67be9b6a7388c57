"""Runs the launches of one job in turn, and reports each to the host as it ends."""

import signal
from typing import Callable, List

from stackproof_suites import events, procs
from stackproof_suites.launch import Launch
from stackproof_suites.registry import Json

ATTEMPTS = 3


def _attempts(job: Json, request: Json, beat: Callable[[], None]) -> Json:
    retried: List[str] = []
    while True:
        result = Launch(job, request).run(beat)
        disturbance = result.pop("disturbance")
        if not disturbance or len(retried) + 1 == ATTEMPTS or result["survivors"]:
            for trial in result["trials"]:
                trial["notes"] += [f"retried because {reason}" for reason in retried]
            return result
        retried.append(disturbance)


def run(job: Json, path: str) -> int:
    procs.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    out = events.Writer(path)
    for request in job["launches"]:
        result = _attempts(job, request, lambda: out.emit("beat"))
        out.emit("launch", deadlines_s=job["deadlines_s"], **result)
        if result["killed"] or any(trial["outcome"] in ("error", "crash") for trial in result["trials"]):
            break  # the host decides whether the devices are fit for more
    return 0
