"""Runs the launches of one batch in turn, and reports each to the host as it ends."""

import signal
import time
from typing import List

from stackproof_suites.harness import node_links, remote_ranks
from stackproof_suites.harness.launch import Launch
from stackproof_suites.harness.node_links import Heartbeat, Link
from stackproof_suites.protocol import (
    Batch,
    Context,
    LaunchRequest,
    LaunchResult,
    to_json,
)
from stackproof_suites.system import events, procs

ATTEMPTS = 3
BEAT_S = 5.0


def _launch(
    batch: Batch, context: Context, request: LaunchRequest, links: List[Link], heartbeat: Heartbeat
) -> LaunchResult:
    """Run a launch, and run it again if the host got in the way."""
    notes: List[str] = []
    while True:
        launch = Launch(batch, context, request, links)
        result = launch.run(heartbeat)
        is_last_attempt = len(notes) + 1 == ATTEMPTS
        if not launch.disturbance or is_last_attempt or result.survivors:
            return result._replace(trials=[trial._replace(notes=trial.notes + notes) for trial in result.trials])
        notes.append(f"retried because {launch.disturbance}")


def _lead(batch: Batch, context: Context, out: events.Writer) -> None:
    beat_t = time.monotonic()

    def heartbeat() -> None:
        """Tell the host that this process is alive, if it has not heard so lately."""
        nonlocal beat_t
        if time.monotonic() - beat_t > BEAT_S:
            beat_t = time.monotonic()
            out.emit("beat")

    links = node_links.lead(context.team, heartbeat) if len(context.team.names) > 1 else []
    for request in batch.launches:
        result = _launch(batch, context, request, links, heartbeat)
        out.emit("launch", result=to_json(result))
        if result.may_have_harmed_gpus:
            break  # the host decides whether they are fit for more
        batch = batch._replace(deadlines_s=result.deadlines_s)
    for link in links:
        link.send("start", request=None)


def run(batch: Batch, context: Context, path: str) -> int:
    """Run this node's part of a batch. The leading node writes the answers to `path`."""
    procs.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    try:
        if context.team.node == 0:
            _lead(batch, context, events.Writer(path, context.shared))
        else:
            link, shift_s = node_links.follow(context.team)
            remote_ranks.follow(batch, context, link, shift_s)
    except node_links.LostNode as error:
        print(error, flush=True)
        return 1
    return 0
