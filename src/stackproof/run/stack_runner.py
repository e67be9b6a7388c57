"""Runs launches on one stack and records their trials."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stackproof.accelerators.nvidia import Gpu
from stackproof.errors import BrokenStack, HarnessFault
from stackproof.judge import acceptance
from stackproof.nccl_tests import text as nccl_tests_text
from stackproof.planning import deadlines, plan
from stackproof.planning.plan import Pace
from stackproof.planning.settings import Settings
from stackproof.run.supervisor_client import POLL_S, Job, SupervisorClient
from stackproof.store import Fault, Json, Skip, SkipCause, StackFacts, Start, Trial
from stackproof.store.writer import RunWriter
from stackproof_suites.api.registry import Check, all_checks
from stackproof_suites.protocol import START_PHASES, Timing

HANGS_IN_A_ROW = 3
FAULTS_ALLOWED = 2
# Of the budget. A stack that has hung for this long has shown enough, and the others must not pay for it.
WRECK_SHARE = 0.5
PATIENT_TIMEOUT_S = 1800.0

# Before 2.28.7, NCCL leaks a multicast object whenever it fails to register torch's memory for a graph.
_TIMED_ENV = {"NCCL_DEBUG": "WARN", "NCCL_GRAPH_REGISTER": "0"}
_EVIDENCE_ENV = {"NCCL_DEBUG": "INFO", "TORCH_NCCL_TRACE_BUFFER_SIZE": "200", "TORCH_FR_BUFFER_SIZE": "200"}
# These shorten two waits that come before an error: torch's for a dump, and NCCL's for a refused connection.
HAZARD_ENV = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000", "NCCL_SOCKET_RETRY_CNT": "10"}
SURVEY_ENV = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV,BOOTSTRAP,TUNING"}


@dataclass(frozen=True)
class Request:
    """One launch."""

    checks: Sequence[Check]
    ranks: int
    tags: Json = field(default_factory=dict)
    nodes: Sequence[int] = (0,)


def request_for(checks: Sequence[Check], settings: Settings, tags: Json, ranks: int = 0, nodes: int = 0) -> Request:
    """On all ranks and nodes, unless fewer are given or the check is about one node."""
    if checks[0].one_node and settings.nodes > 1:
        ranks, nodes = settings.on_one_node, 1
    ranks = ranks or settings.ranks
    return Request(checks, ranks, tags, range(nodes or min(ranks, settings.nodes)))


def only_these(gpus: Sequence[Gpu], settings: Settings) -> dict[str, str]:
    """The variable that hides the run's other GPUs from a launch, if there are others."""
    if len(gpus) == len(settings.gpus):
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}


def left_a_wreck(result: Json) -> bool:
    """Whether a launch ended in a way after which its GPUs must be proved again."""
    return bool(result["killed"]) or any(trial["outcome"] in ("error", "crash") for trial in result["trials"])


def _wait(jobs: Sequence[Job]) -> list[Json]:
    """The result of each job's one launch."""
    results: list[list[Json]] = [[] for _ in jobs]
    while not all(job.over for job in jobs):
        time.sleep(POLL_S)
        for job, own in zip(jobs, results, strict=True):
            own += job.poll()
    return [own[0] for own in results]


class StackRunner:
    def __init__(
        self, name: str, env: dict[str, str], supervisor: SupervisorClient, settings: Settings, writer: RunWriter
    ) -> None:
        self.name = name
        self.supervisor = supervisor
        self.features: Json = {}
        self.pace = Pace(0, 0)
        self.deadlines_s = deadlines.for_first_start(settings.device)
        self.hazard_timeout_s = 0.0
        self.fork = True
        self.grace = True
        self.healthy = False  # its first start was ok, so it can show that the GPUs still work
        self.wreck_s = 0.0
        self.retired: tuple[SkipCause, str] | None = None  # why it runs no more checks
        self.unfit: set[str] = set()  # checks that it cannot run
        self.prove_gpus: Callable[[StackRunner, str, Sequence[Gpu]], Iterator[None]] = lambda *_: iter(())
        self._env = env
        self._settings = settings
        self._writer = writer
        self._faults = 0

    def skip(self, check: str, cause: SkipCause, reason: str) -> None:
        self.unfit.add(check)
        self._writer.add(Skip(stack=self.name, check=check, cause=cause, reason=reason))

    def after_kill(self, check: str) -> None:
        """Wait until all the run's GPUs are proved again."""
        for _ in self.prove_gpus(self, check, self._settings.gpus):
            time.sleep(POLL_S)

    def accepts(self, check: str, verdict: str) -> bool:
        """Whether the team may have accepted this finding. Its cause is not known until the run is judged."""
        run = self._writer.run
        rules = [rule.model_copy(update={"cause": None}) for rule in run.manifest.accepted]
        return bool(acceptance.covering(rules, run.entries[self.name], check, verdict, None))

    def always_hangs(self, check: Check) -> bool:
        trials = self._writer.run.of(self.name, check.name)
        return len(trials) >= HANGS_IN_A_ROW and all(trial.outcome == "hang" for trial in trials)

    def can_run(self, check: Check) -> bool:
        return not self.retired and check.name not in self.unfit

    def _job(self, requests: Sequence[Request], extra_env: dict[str, str] | None = None, **overrides: Any) -> Json:
        check = requests[0].checks[0]
        env = _TIMED_ENV if check.group == "bench" else _EVIDENCE_ENV
        limits, timeout_s = self.deadlines_s, PATIENT_TIMEOUT_S
        if check.group == "init":
            timeout_s = self._settings.timeout_s or timeout_s
        elif check.group == "hazard":
            env, timeout_s = env | HAZARD_ENV, self.hazard_timeout_s
            retries = check.meets_dead_peer and bool(self._settings.gpus)
            limits = deadlines.for_hazards(limits, timeout_s, retries)
        earlier = self._writer.run.of(self.name, check.name)
        params = overrides.get("params") or self._settings.params()
        launches = [
            {
                "checks": [each.name for each in request.checks],
                "ranks": request.ranks,
                "tags": request.tags | {"nodes": len(request.nodes)},
                "params": params,
                "seed": secrets.randbelow(1 << 30),
            }
            for request in requests
        ]
        job: Json = {
            "launches": launches,
            "env": {name: value for name, value in env.items() if name not in self._env} | (extra_env or {}),
            "deadlines_s": limits,
            "timeout_s": timeout_s,
            "grace": self.grace and check.must_be_ok,
            "fork": self.fork or check.timing is not Timing.START,
            # Native frames take seconds, and a check's later hangs look like its first.
            "native_stacks": not any(trial.outcome == "hang" for trial in earlier),
        }
        return job | overrides

    def submit(self, requests: Sequence[Request], **overrides: Any) -> Job:
        return self.supervisor.submit(self._job(requests, **overrides), requests[0].nodes)

    def unjudged(self, request: Request, **overrides: object) -> Json:
        """One launch whose trials are returned and not recorded."""
        return _wait([self.submit([request], **({"grace": False, "timeout_s": PATIENT_TIMEOUT_S} | overrides))])[0]

    def side_by_side(
        self, launches: Sequence[tuple[Request, dict[str, str]]], params: Json | None = None
    ) -> list[Trial]:
        """These launches, each with more variables, all at once. The trials are returned and not recorded."""
        options: Json = {"grace": False, "native_stacks": False, "params": self._settings.params() | (params or {})}
        results = _wait([self.submit([request], extra_env=env, **options) for request, env in launches])
        if any(result["survivors"] for result in results):
            raise HarnessFault("processes of an experiment could not be killed")
        trials = [result["trials"][0] for result in results]
        if any(trial["outcome"] != "ok" for trial in trials):
            self.after_kill(f"an experiment on {trials[0]['check']}")
        # A setting under which the check cannot run is no cure.
        return [self._trial(t | {"outcome": "error"} if t["outcome"] == "skipped" else t) for t in trials]

    def experiment(self, request: Request, params: Json | None = None) -> Trial:
        return self.side_by_side([(request, {})], params)[0]

    def _trial(self, trial: Json) -> Trial:
        return Trial(stack=self.name, **{key: value for key, value in trial.items() if value not in ([], None)})

    def plain_start(self, **overrides: object) -> Json:
        return self.unjudged(request_for([all_checks()["init/startup"]], self._settings, {}), **overrides)

    def record(self, trial: Json) -> None:
        if trial["outcome"] == "skipped":
            self.skip(trial["check"], trial["skip_cause"], trial["message"])
            return
        if output := trial.pop("output", None):
            trial["rows"] = nccl_tests_text.rows_of_output(output)
            self._writer.log(self.name, "nccl-tests", "\n".join(entry["line"] for entry in output))
        self._writer.add(self._trial(trial))

    def record_start(self, result: Json) -> None:
        """Count a launch as one start, if it was that of a correct program on all ranks."""
        first = result["trials"][0]
        on_all_ranks = (first["ranks"], first["nodes"]) == (self._settings.ranks, self._settings.nodes)
        if on_all_ranks and plan.is_a_start(all_checks()[first["check"]]):
            failed = any(trial.get("phase") in START_PHASES for trial in result["trials"])
            self._writer.add(Start(stack=self.name, check=first["check"], failed=failed))

    def collect(self, job: Job) -> list[Json]:
        """Record the launches of a job that have ended since the last call."""
        results = job.poll()
        for result in results:
            for trial in result["trials"]:
                self.record(trial)
            self.record_start(result)
            check = all_checks()[result["trials"][-1]["check"]]
            if check.must_be_ok:
                self._learn(check, result)
            if result["survivors"]:
                raise HarnessFault(f"{len(result['survivors'])} processes of {check.name} could not be killed")
        return results

    def _learn(self, check: Check, result: Json) -> None:
        if result["deadlines_s"] != self.deadlines_s:
            self.deadlines_s = result["deadlines_s"]
            self._writer.add(StackFacts(stack=self.name, deadlines_s=self.deadlines_s))
        if result["hung"]:
            self.grace = False
            self.wreck_s += result["seconds"]
            # An accepted hang decides nothing, so the other checks are still needed.
            if self.wreck_s > WRECK_SHARE * self._settings.budget_s and not self.accepts(check.name, "hangs"):
                self.retired = (SkipCause.HUNG, f"not run: the stack had already hung for {self.wreck_s:.0f} s")

    def _runnable(self, requests: Sequence[Request]) -> list[Request]:
        trimmed = [
            replace(r, checks=[c for c in r.checks if self.can_run(c) and not self.always_hangs(c)]) for r in requests
        ]
        return [request for request in trimmed if request.checks]

    def _run_once(self, requests: Sequence[Request], lanes: int) -> list[Request]:
        """Returns what is left: a failure stops its job, and the rest of the checks that shared its launch."""
        now = list(
            itertools.takewhile(lambda request: request.nodes == requests[0].nodes, requests)
        )  # a job has one team
        shares = {self.submit(share): share for lane in range(lanes) if (share := now[lane::lanes])}
        results: dict[Job, list[Json]] = {job: [] for job in shares}
        while running := [job for job in shares if not job.over]:
            time.sleep(POLL_S)
            for job in running:
                ended = self.collect(job)
                results[job] += ended
                for result in filter(left_a_wreck, ended):
                    self.after_kill(result["trials"][-1]["check"])
        left = []
        for job, share in shares.items():
            for request, done in zip(share, results[job], strict=False):
                left.append(replace(request, checks=[c for c in request.checks if c.name in done["unreached"]]))
            left += share[len(results[job]) :]
        return [*left, *requests[len(now) :]]

    def run(self, requests: Sequence[Request], lanes: int = 1) -> None:
        """Run these launches, `lanes` at a time."""
        while requests := self._runnable(requests):
            try:
                requests = self._run_once(requests, lanes)
            except HarnessFault as fault:
                self.recover(fault, requests[0].checks[0].name)
                return

    def recover(self, fault: HarnessFault, check: str) -> None:
        """Record a failure of the harness, and go on with a new supervisor."""
        self._writer.add(Fault(stack=self.name, reason=f"during {check}, {fault}"))
        self._faults += 1
        self.supervisor.stop()
        self.retired = (SkipCause.FAULT, "not run: the harness failed on this stack")
        if self._faults <= FAULTS_ALLOWED:
            try:
                self.supervisor.start()
                self.supervisor.wait_until_ready()
                self.retired = None
            except (BrokenStack, HarnessFault):
                self.supervisor.stop()
        self.after_kill(check)
