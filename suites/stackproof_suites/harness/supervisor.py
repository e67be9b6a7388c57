"""Imports torch once, never touches CUDA, and forks a runner for each job that the host sends."""

import contextlib
import functools
import gc
import os
import resource
import signal
import time
import traceback
from typing import Callable, Dict

from stackproof_suites.api import lazy
from stackproof_suites.api.registry import Json, all_checks
from stackproof_suites.harness import batch, events, probe
from stackproof_suites.system import procs

POLL_S = 0.02
# Not all that is allowed: some launchers close every possible descriptor, and an engine may allow a billion.
OPEN_FILES = 65536


def _probe_in_child(body: Callable[[], int], path: str) -> Json:
    _, status = os.waitpid(procs.fork(body), 0)
    if os.path.exists(path):
        return events.load(path)
    return {"broken": f"the probe died with wait status {status}"}


def _describe(kind: str, scratch: str) -> Json:
    started = time.monotonic()
    try:
        lazy.load("torch.distributed")
    except Exception as error:
        traceback.print_exc()
        return {"broken": f"import torch failed: {type(error).__name__}: {error}"}
    import_s = time.monotonic() - started
    forked, cold = os.path.join(scratch, "forked.json"), os.path.join(scratch, "cold.json")
    result = dict(_probe_in_child(lambda: probe.main(kind, forked), forked), can_fork=True)
    if "broken" in result:
        # Some imports start CUDA, which a forked child then cannot use.
        command = [*procs.ENTRY, "probe", kind, cold]
        result = dict(_probe_in_child(lambda: procs.become(command, {}), cold), can_fork=False)
    return dict(result, import_s=import_s)


def _prepare_forks(settings: Json) -> None:
    """Do once what every rank would otherwise do again."""
    all_checks()
    # On GPUs a start takes seconds anyway, and more imports might start CUDA.
    if settings["device"] == "cpu" and settings["trains"]:
        with contextlib.suppress(Exception):
            lazy.load("torch._dynamo")
    # Keeps the collector from touching, and so copying, torch's objects in every child.
    getattr(gc, "freeze", gc.collect)()


def _say_over(path: str, code: int, shared: bool) -> None:
    if events.exists(path):  # the host makes it, for the leading node alone
        out = events.Writer(path, shared)
        out.emit("over", code=code)
        os.close(out.fd)


def _set_limits() -> None:
    # Hazards crash on purpose, and each core would take gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    # Many groups take more than the usual 1024, and NCCL lifts the limit only in a communicator's first rank.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def _take_job(path: str, exchange: str, scratch: str, settings: Json, stack: Json) -> Json:
    """Read and remove a job's file, and add what only this side knows."""
    job: Json = dict(settings, shared=bool(settings["nodes"]), **events.load(path))
    os.unlink(path)
    job["features"] = stack["features"]
    job["can_fork"] = stack["can_fork"] and job["fork"]
    job["scratch"] = scratch
    job["py_spy"] = os.path.join(exchange, "py-spy")
    if job["team"]:
        job["team"]["meeting"] = os.path.join(exchange, job["team"]["meeting"])
    return job


def serve(exchange: str, node: int, scratch: str, settings: Json) -> int:
    _set_limits()
    nodes = settings["nodes"]
    mailbox = events.mailbox(exchange, node)
    stack = _describe(settings["device"], scratch)
    if "broken" not in stack:
        stack["features"]["across_nodes"] = len(nodes) > 1
        _prepare_forks(settings)
    events.publish(os.path.join(mailbox, "ready.json"), stack)
    if "broken" in stack:
        return 0
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    running: Dict[int, str] = {}
    number = 0
    while True:
        stem = os.path.join(mailbox, f"job-{number}")
        if events.exists(stem + ".json"):
            job = _take_job(stem + ".json", exchange, scratch, settings, stack)
            running[procs.fork(functools.partial(batch.run, job, stem + ".out"))] = stem
            number += 1
            continue
        signal.sigtimedwait([signal.SIGCHLD], POLL_S * max(len(nodes) // 4, 1))  # kind to a shared file system
        for pid, code in procs.reap().items():
            if pid in running:
                _say_over(running.pop(pid) + ".out", code, shared=bool(nodes))
