"""Runs the launches of one job in turn, and reports each to the host as it ends."""

import signal
import time
from typing import List

from stackproof_suites.api.registry import Json
from stackproof_suites.harness import events, node_links, remote_ranks
from stackproof_suites.harness.launch import Launch
from stackproof_suites.harness.node_links import Beat, Link
from stackproof_suites.system import procs

ATTEMPTS = 3
BEAT_S = 5.0
ONE_HOST = {"names": [None], "node": 0, "address": "127.0.0.1", "hostname": "localhost"}


def _attempts(job: Json, request: Json, links: List[Link], beat: Beat) -> Json:
    retried: List[str] = []
    while True:
        result = Launch(job, request, links).run(beat)
        disturbance = result.pop("disturbance")
        if not disturbance or len(retried) + 1 == ATTEMPTS or result["survivors"]:
            for trial in result["trials"]:
                trial["notes"] += [f"retried because {reason}" for reason in retried]
            return result
        retried.append(disturbance)


def _lead(job: Json, out: events.Writer) -> int:
    last = [time.monotonic()]

    def beat() -> None:
        if time.monotonic() - last[0] > BEAT_S:
            last[0] = time.monotonic()
            out.emit("beat")

    links = node_links.lead(job["team"], beat) if job["team"]["names"][1:] else []
    for request in job["launches"]:
        result = _attempts(job, request, links, beat)
        out.emit("launch", deadlines_s=job["deadlines_s"], **result)
        if result["killed"] or any(trial["outcome"] in ("error", "crash") for trial in result["trials"]):
            break  # the host decides whether the devices are fit for more
    for link in links:
        link.send("start", request=None)
    return 0


def run(job: Json, path: str) -> int:
    procs.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    job["team"] = job.get("team") or ONE_HOST
    try:
        return remote_ranks.follow(job) if job["team"]["node"] else _lead(job, events.Writer(path, job["shared"]))
    except node_links.LostNode as error:
        print(error, flush=True)
        return 1
