"""A double of a GPU host's supervisors, on a virtual clock, under the real planner, guard and judge.

Every cost and outcome here is invented. It shows how a run spends its time, and says nothing about any GPU.
"""

import contextlib
import random
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from stackproof.accelerators.nvidia import Gpu
from stackproof.judge.verdicts import judge
from stackproof.planning.settings import Settings, select_checks
from stackproof.run import manifest as manifests
from stackproof.run import matrix
from stackproof.stacks.select import Selection
from stackproof.stacks.spec import parse
from stackproof.store import Prepared, Resume, Run, StackFacts
from stackproof_suites.api.registry import all_checks

IMPORT_S = 6.0
LATENCY_US = 25.0
EVIDENCE_S = 4.0
# What a healthy stack does in each hazard; the others end in a prompt error. A list is drawn from at random.
HAZARDS = {
    "reinit-same-port": ["ok"] * 9 + ["timeout"],
    "exit-without-destroy": ["ok"],
    "two-jobs-one-port": ["wrong"],
    "dtype-mismatch": ["wrong"],
    "missing-rank": ["hang"],
    "group-order": ["hang"],
    "duplicate-rank": ["hang", "timeout"],
    "port-in-use": ["hang", "timeout"],
    "rank-out-of-range": ["timeout"],
    "chief-only-collective": ["timeout"],
    "size-mismatch": ["timeout"],
    "rank-killed": ["timeout"],
    "rank-stopped": ["timeout"],
}


@dataclass
class Stack:
    """How one stack departs from a healthy one."""

    start_hangs: float = 0.0  # the chance that a communicator's init never ends
    slowdown: dict = field(default_factory=dict)  # by check
    hazards: dict = field(default_factory=dict)
    hangs_in: tuple = ()
    lacks: tuple = ()


@dataclass
class Launch:
    stack: str
    checks: list
    gpus: set
    began: float
    ended: float
    outcome: str
    tags: dict


@dataclass
class Host:
    start_s: float = 9.0  # on all GPUs: a third for the context, and the rest for the communicator
    gpus: int = 8
    bytes_per_s: float = 250e9
    noise: float = 0.02  # of a benchmark launch; all its sizes move together
    start_noise: float = 0.12
    seed: object = 0

    def __post_init__(self):
        self.now = 0.0
        self.launches = []
        self.rng = random.Random(str(self.seed))

    def sleep(self, seconds):
        """Nothing happens between the ends of launches, so the clock may skip there."""
        ends = [launch.ended for launch in self.launches[-self.gpus * 4 :] if launch.ended > self.now]
        self.now = min(ends, default=self.now + seconds)


class Job:
    def __init__(self, host, ends_at, results):
        self.over = False
        self._host, self._ends_at, self._results = host, ends_at, results

    def poll(self):
        self.over = self._host.now >= self._ends_at
        return self._results if self.over else []


class SupervisorClient:
    nodes, started, output = (), None, ""

    def __init__(self, host, name, stack):
        self._host, self._name, self._stack = host, name, stack

    def start(self):
        self._host.now += IMPORT_S

    def stop(self):
        pass

    def alive(self):
        return True

    def wait_until_ready(self):
        features = {"gpus": self._host.gpus, "can_share_gpu": True, "device_id": True, "torchrun": True}
        observed = {"torch": "0", "nccl_linkage": "dynamic", "nccl_loaded": "0"}
        return {"observed": observed, "features": features, "nodes": {}, "import_s": IMPORT_S, "can_fork": True}

    def submit(self, job, nodes):
        host, results, began = self._host, [], self._host.now
        visible = job["env"].get("CUDA_VISIBLE_DEVICES")
        gpus = set(visible.split(",") if visible else (f"GPU-{n}" for n in range(host.gpus)))
        for request in job["launches"]:
            results.append(self._launch(job, request))
            outcome, ended = results[-1]["trials"][-1]["outcome"], began + results[-1]["seconds"]
            host.launches.append(Launch(self._name, request["checks"], gpus, began, ended, outcome, request["tags"]))
            began = ended
            if outcome not in ("ok", "skipped"):
                break
        return Job(host, began, results)

    def _launch(self, job, request):
        host, checks = self._host, [all_checks()[name] for name in request["checks"]]
        check = checks[0]
        luck = host.rng.lognormvariate(0, host.start_noise) * self._stack.slowdown.get(check.name, 1)
        context_s = host.start_s / 3 + {"fork": 0, "torchrun": 2}.get(check.launcher, 1) * IMPORT_S
        communicator_s = host.start_s * 2 / 3 * request["ranks"] / host.gpus * (luck if check.group == "init" else 1)
        phases_s = {"import": context_s, "rendezvous": communicator_s * check.starts}
        seconds = sum(phases_s.values()) + check.pause_s + IMPORT_S * any(each.trains for each in checks)
        common = {"launcher": check.launcher, "ranks": request["ranks"], "phases_s": phases_s, **request["tags"]}
        trials = []
        for each in checks:
            trial = {"check": each.name, "outcome": "ok", "notes": [], "samples": [], **common}
            trials.append(trial)
            if each is check and host.rng.random() < self._stack.start_hangs:
                seconds = context_s + self._fail(trial, "hang", "rendezvous", job)
            else:
                seconds += self._work(each, trial, job, request["params"], communicator_s)
            if trial["outcome"] not in ("ok", "skipped"):
                break
        hung = trials[-1]["outcome"] == "hang"
        result = {"trials": trials, "unreached": request["checks"][len(trials) :], "hung": hung, "killed": hung}
        return result | {"survivors": [], "seconds": seconds, "deadlines_s": job["deadlines_s"], "nccl_log": ""}

    def _fail(self, trial, how, phase, job):
        """Returns how long that takes."""
        trial.update(outcome="error" if how == "timeout" else how, phase=phase, message="invented")
        trial["evidence"] = {"ranks": []}
        if how == "hang":
            return job["deadlines_s"][phase] * (4 if job["grace"] else 1) + EVIDENCE_S
        return job["timeout_s"] + EVIDENCE_S if how == "timeout" else 0

    def _work(self, check, trial, job, params, communicator_s):
        name = check.name.partition("/")[2]
        if check.name in self._stack.hangs_in:
            return self._fail(trial, "hang", "work", job)
        if name in self._stack.lacks:
            trial.update(outcome="skipped", message=f"no {name} on nccl here", skip_cause="missing")
            return 0
        if check.group == "hazard":
            how = self._host.rng.choice((HAZARDS | self._stack.hazards).get(name, ["error"]))
            return 0 if how == "ok" else self._fail(trial, how, "work", job)
        if check.group == "conform":
            return 2 + communicator_s / 4
        return self._time(check.name, trial, params) if check.group == "bench" else 0

    def _time(self, check, trial, params):
        host, seconds, stop = self._host, 0, params.get("stop")
        luck = host.rng.lognormvariate(0, host.noise) * self._stack.slowdown.get(check, 1)
        whole_step = [{"dtype": "float32", "modes": ["pipelined"], "sizes": [128 << 20]}]
        for sweep in params["sweeps"].get(check, whole_step):
            for size in sweep["sizes"]:
                call_s = (LATENCY_US / 1e6 + size / host.bytes_per_s) * luck
                if stop and size > stop["from_bytes"] and call_s > stop["call_s"]:
                    break
                seconds += 0.01 + 4 * call_s + len(sweep["modes"]) * max(params["seconds_per_size"], 2 * call_s)
                for mode in sweep["modes"] or ["blocking"]:
                    time_us = call_s * 1e6 * host.rng.lognormvariate(0, host.noise / 4)
                    labels = {"dtype": sweep["dtype"], "mode": mode, "api": "invented", "bus_factor": 1, "rank": 0}
                    trial["samples"].append({"bytes": size, "times_us": [time_us], **labels})
        return seconds


class RunWriter:
    """Keeps the run in memory."""

    def __init__(self, run):
        self.run, self.add = run, run.add

    def log(self, *_):
        pass


def _record(stack, prepared, writer):
    writer.add(StackFacts(stack=stack.name, prepared=prepared))
    return prepared


def run(host, *stacks, profile="standard", only=(), accepted=(), resuming=None, **options):
    """The judgement of a matrix whose baseline is the first of `stacks`. They are named a, b and so on."""
    gpus = [Gpu(index, f"GPU-{index}", "invented", "0", 80000, 0) for index in range(host.gpus)]
    settings = Settings(select_checks(only), gpus, [host.gpus], profile, chosen=bool(only), **options)
    settings.experiment_budget = 0
    named = dict(zip("abcdefgh", stacks, strict=False))
    selection = Selection([parse(f"image:{name},name={name}") for name in named])
    stored = resuming or Run(Path(), manifests.for_matrix(selection, settings, False))
    stored.manifest.accepted, stored.manifest.started = list(accepted), "2026-01-01"
    if resuming:
        stored.add(Resume())
    prepared = Prepared(runtime="docker", target="invented")
    preparer = SimpleNamespace(runtime=None, prepare_and_record=lambda stack, writer: _record(stack, prepared, writer))
    quiet = SimpleNamespace(say=lambda *_: None, doing=lambda *_: None)
    with contextlib.ExitStack() as patched:
        patched.enter_context(mock.patch.multiple(time, monotonic=lambda: host.now, sleep=host.sleep))
        patched.enter_context(
            mock.patch.object(
                matrix, "SupervisorClient", lambda _, s, *__: SupervisorClient(host, s.name, named[s.name])
            )
        )
        matrix.Matrix(selection.stacks, preparer, settings, RunWriter(stored), quiet).run(allow_busy=True)
    return judge(stored)


def cut(judgement):
    return [check.check for check in judgement.stacks[-1].checks.values() if check.skip_cause == "budget"]


def minutes_per_stack(host, judgement):
    return host.now / len(judgement.stacks) / 60
