"""Imports each package that needs torch, several at a time, each in its own process and under a deadline."""

import functools
import os
import re
import signal
import time
from typing import Dict, List, Optional

from stackproof_suites.api.rank import Rank
from stackproof_suites.checks.packages import finding, loading
from stackproof_suites.checks.packages.finding import Dependent
from stackproof_suites.protocol import FailedPart, to_json
from stackproof_suites.system import events, files, procs

DEADLINE_S = 60.0
MOST_AT_ONCE = 8
POLL_S = 0.05
SEARCH_S = 20.0  # for reading every package's metadata, perhaps from a cold disk
_WANTS_A_GPU = re.compile(r"lib(?:cuda|nvidia-ml)\.so|no NVIDIA driver|No CUDA GPUs|0 active drivers", re.IGNORECASE)


class _Import:
    """The process that loads one package."""

    def __init__(self, rank: Rank, package: Dependent) -> None:
        self.package = package
        self._path = os.path.join(rank.plan.folder, f"import-{package.name}-{time.monotonic()}")
        events.publish(self._path, to_json(package))
        # A forked rank has torch loaded and CUDA untouched, so its child need not import torch again.
        if rank.plan.launcher == "fork":
            body = functools.partial(loading.main, self._path)
        else:
            body = functools.partial(procs.become, [*procs.ENTRY, "import", self._path], {})
        self._pid = procs.fork(body, self._path + ".log")
        self._deadline = time.monotonic() + DEADLINE_S

    def poll(self) -> Optional[str]:
        """Return None while the import goes on, and then what went wrong, which is empty if nothing did."""
        ended, status = os.waitpid(self._pid, os.WNOHANG)
        if os.path.exists(self._path + ".answer"):
            problem: str = events.load(self._path + ".answer")["problem"]
        elif ended:
            code = procs.exit_code(status)
            problem = f"its import was killed by signal {-code}" if code < 0 else f"its import exited with {code}"
        elif time.monotonic() > self._deadline:
            problem = f"its import did not end within {DEADLINE_S:.0f} s"
        else:
            return None
        if not ended:
            os.kill(self._pid, signal.SIGKILL)
        if problem:
            print(f"--- {self.package.name}\n{files.tail(self._path + '.log')}", flush=True)
        return problem


def _problems(rank: Rank, packages: List[Dependent], at_once: int) -> Dict[str, str]:
    """Return by name what went wrong with each package."""
    waiting = list(packages)
    running: List[_Import] = []
    problems = {}
    while waiting or running:
        while waiting and len(running) < at_once:
            running.append(_Import(rank, waiting.pop(0)))
            rank.expect_to_take(DEADLINE_S / 4)
        time.sleep(POLL_S)
        for started in list(running):
            problem = started.poll()
            if problem is not None:
                problems[started.package.name] = problem
                running.remove(started)
                rank.progress()
    return problems


def run(rank: Rank) -> None:
    rank.expect_to_take(SEARCH_S)
    packages = finding.dependents()
    if not packages:
        rank.note("no installed package depends on torch")
    problems = _problems(rank, packages, min(procs.usable_cpus(), MOST_AT_ONCE))
    # Imports can disturb each other: on a cold disk, by a shared cache, or on a GPU that takes only one process.
    failed = [package for package in packages if problems[package.name]]
    problems.update(_problems(rank, failed, at_once=1))
    for package in packages:
        problem = problems[package.name]
        if not problem:
            rank.shows(package.name)
        elif rank.slot.device == "cpu" and _WANTS_A_GPU.search(problem):
            rank.note(f"{package.name} left out, as it needs a GPU: {problem}")
        else:
            rank.fails(FailedPart(package.name, problem, package.requires))
