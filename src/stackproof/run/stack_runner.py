"""Runs launches on one stack and records their trials."""

import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from stackproof.accelerators.nvidia import Gpu
from stackproof.diagnose import defects
from stackproof.errors import BrokenStack, HarnessFault
from stackproof.judge import acceptance, job_trials, shared
from stackproof.nccl_tests import text as nccl_tests_text
from stackproof.planning import deadlines, plan
from stackproof.planning.plan import Pace
from stackproof.planning.settings import Settings
from stackproof.run import messages
from stackproof.run.supervisor_client import POLL_S, RunningJob, SupervisorClient
from stackproof.run.workload import WorkloadLauncher
from stackproof.store import Fault, GuardFailure, Skip, StackFacts, Start, Trial
from stackproof.store.writer import RunWriter
from stackproof.system import load
from stackproof_suites.api.registry import Check
from stackproof_suites.protocol import (
    START_PHASES,
    Batch,
    Failure,
    LaunchRequest,
    LaunchResult,
    Outcome,
    Params,
    SkipCause,
    Tags,
    Timing,
    TrialResult,
    Written,
)

HANGS_IN_A_ROW = 3
FAULTS_ALLOWED = 2
# Of the budget. A stack that has hung for this long has shown enough, and the others must not pay for it.
HUNG_SHARE = 0.5
PATIENT_TIMEOUT_S = 1800.0
NO_TAGS = Tags()

# Before 2.28.7, NCCL leaks a multicast object whenever it fails to register torch's memory for a graph.
_GRAPH_ENV = {"NCCL_GRAPH_REGISTER": "0"}
_BENCHMARK_ENV = {"NCCL_DEBUG": "WARN", **_GRAPH_ENV}
_EVIDENCE_ENV = {"NCCL_DEBUG": "INFO", "TORCH_NCCL_TRACE_BUFFER_SIZE": "200", "TORCH_FR_BUFFER_SIZE": "200"}
# These shorten two waits that come before an error: torch's for a dump, and NCCL's for a refused connection.
HAZARD_ENV = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000", "NCCL_SOCKET_RETRY_CNT": "10"}


@dataclass(frozen=True)
class Request:
    """One launch that the host wants."""

    checks: Sequence[Check]
    ranks: int
    tags: Tags = NO_TAGS
    nodes: Sequence[int] = (0,)
    params: Params | None = None  # in place of the run's own
    env: dict[str, str] = field(default_factory=dict)  # on top of the stack's


def request_for(
    checks: Sequence[Check], settings: Settings, tags: Tags = NO_TAGS, ranks: int = 0, nodes: int = 0
) -> Request:
    """On all ranks and nodes, unless fewer are given or the check is about one node."""
    if checks[0].one_node and settings.nodes > 1:
        return Request(checks, settings.on_one_node, tags, range(1))
    ranks = ranks or settings.ranks
    return Request(checks, ranks, tags, range(nodes or min(ranks, settings.nodes)))


def only_these(gpus: Sequence[Gpu], settings: Settings) -> dict[str, str]:
    """The variable that hides the run's other GPUs from a launch, if there are others."""
    if len(gpus) == len(settings.gpus):
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}


def new_results(job: RunningJob) -> list[LaunchResult]:
    """The launches of a batch that have ended since the last call."""
    return [messages.validate(LaunchResult, message) for message in job.poll()]


def wait_for(jobs: Sequence[RunningJob]) -> list[LaunchResult]:
    """The result of each batch's one launch."""
    results: dict[RunningJob, list[LaunchResult]] = {job: [] for job in jobs}
    while not all(job.over for job in jobs):
        time.sleep(POLL_S)
        for job in jobs:
            results[job] += new_results(job)
    return [results[job][0] for job in jobs]


def _no_gpus_to_prove(culprit: "StackRunner", check: str, gpus: Sequence[Gpu]) -> Iterator[None]:
    yield from ()


class StackRunner:
    def __init__(
        self,
        name: str,
        env: dict[str, str],
        supervisor: SupervisorClient,
        workloads: WorkloadLauncher,
        settings: Settings,
        writer: RunWriter,
    ) -> None:
        self.name = name
        self.supervisor = supervisor
        self.prove_gpus: Callable[[StackRunner, str, Sequence[Gpu]], Iterator[None]] = _no_gpus_to_prove
        # Learnt from its first start.
        self.pace = Pace(0, 0)
        self.deadlines_s = deadlines.for_first_start(settings.device)
        self.healthy = False  # so it can show that the GPUs still work
        # The same for all stacks of a run, so that they can be compared.
        self.hazard_timeout_s = 0.0
        self.fork_timed_starts = True
        # What its launches have shown so far.
        self.has_hung = False
        self._hung_s_by_check: dict[str, float] = defaultdict(float)
        self.stopped: tuple[SkipCause, str] | None = None  # why it runs no more checks
        self.skipped: set[str] = set()
        self.written: dict[str, list[Written]] = {}  # for other stacks to read, by check
        self.handed: dict[str, list[Written]] = {}  # what the baseline wrote, likewise
        self._env = env
        self._workloads = workloads
        self._settings = settings
        self._writer = writer
        self._faults = 0
        self._hung_enough: set[str] = set()  # checks that are not repeated

    def skip(self, check: str, cause: SkipCause, reason: str) -> None:
        self.skipped.add(check)
        self._writer.add(Skip(stack=self.name, check=check, cause=cause, reason=reason))

    def after_kill(self, check: str) -> None:
        """Wait until all the run's GPUs are proved again."""
        for _ in self.prove_gpus(self, check, self._settings.gpus):
            time.sleep(POLL_S)

    def accepts(self, check: str, verdict: str) -> bool:
        """Whether the team may have accepted this finding."""
        run = self._writer.run
        return any(acceptance.may_cover(rule, run.entries[self.name], check, verdict) for rule in run.manifest.accepted)

    def always_hangs(self, check: Check) -> bool:
        trials = self._writer.run.of(self.name, check.name)
        return len(trials) >= HANGS_IN_A_ROW and all(trial.outcome is Outcome.HANG for trial in trials)

    def can_run(self, check: Check) -> bool:
        return not self.stopped and check.name not in self.skipped

    def _launch_request(self, request: Request) -> LaunchRequest:
        handed = {check.name: self.handed[check.name] for check in request.checks if check.name in self.handed}
        return LaunchRequest(
            checks=[check.name for check in request.checks],
            ranks=request.ranks,
            nodes=len(request.nodes),
            tags=request.tags,
            params=request.params or self._settings.params()._replace(handed=handed),
            seed=secrets.randbelow(1 << 30),
        )

    def batch(self, requests: Sequence[Request]) -> Batch:
        """These launches of one check, with the variables and the limits that it calls for."""
        check = requests[0].checks[0]
        env = _BENCHMARK_ENV if check.is_benchmark else _EVIDENCE_ENV
        if check.takes_readings:
            env = env | _GRAPH_ENV
        deadlines_s = self.deadlines_s
        timeout_s = PATIENT_TIMEOUT_S
        if not check.must_be_ok:
            env = env | HAZARD_ENV
            timeout_s = self.hazard_timeout_s
            retries_are_its_own = any(name.startswith("NCCL_SOCKET_RETRY_") for name in self._env)
            nccl_retries = bool(self._settings.gpus) and (check.meets_dead_peer or retries_are_its_own)
            deadlines_s = deadlines.for_hazards(deadlines_s, timeout_s, nccl_retries)
        elif check.starts_itself:
            timeout_s = self._settings.timeout_s or PATIENT_TIMEOUT_S
        earlier = self._writer.run.of(self.name, check.name)
        own = self._settings.own_checks
        return Batch(
            launches=[self._launch_request(request) for request in requests],
            env={name: value for name, value in env.items() if name not in self._env} | requests[0].env,
            deadlines_s=deadlines_s,
            timeout_s=timeout_s,
            grace=check.must_be_ok and not self.has_hung,
            fork=self.fork_timed_starts or check.timing is not Timing.START,
            # Native frames take seconds, and a check's later hangs look like its first.
            native_stacks=not any(trial.outcome is Outcome.HANG for trial in earlier),
            own_checks=own.file if own and check.own else None,
        )

    def submit(self, requests: Sequence[Request]) -> RunningJob:
        return self.supervisor.submit(self.batch(requests), requests[0].nodes)

    def submit_unjudged(self, request: Request, keep_nccl_log: bool = False) -> RunningJob:
        """A launch that serves the harness itself, and so gets neither more time nor the user's --timeout."""
        batch = self.batch([request])._replace(grace=False, timeout_s=PATIENT_TIMEOUT_S, keep_nccl_log=keep_nccl_log)
        return self.supervisor.submit(batch, request.nodes)

    def side_by_side(self, requests: Sequence[Request]) -> list[Trial]:
        """Run these launches all at once, as an experiment. The trials are returned and not recorded."""
        jobs = []
        for request in requests:
            batch = self.batch([request])._replace(grace=False, native_stacks=False)
            jobs.append(self.supervisor.submit(batch, request.nodes))
        results = wait_for(jobs)
        if any(result.survivors for result in results):
            raise HarnessFault("processes of an experiment could not be killed")
        if any(result.failures for result in results):
            self.after_kill(f"an experiment on {requests[0].checks[0].name}")
        trials = []
        for result in results:
            trial = messages.as_trial(self.name, result, result.trials[0])
            self._keep_written(result.trials[0])
            if skipped := result.trials[0].skipped:  # a setting under which the check cannot run is no cure
                trial.outcome = Outcome.ERROR
                trial.message = skipped.reason
            trials.append(trial)
        return trials

    def _add(self, trial: Trial) -> None:
        """Store a trial. A timed one gets this host's load, unless it ran on other nodes."""
        if self._settings.known[trial.check].timing is not Timing.NONE and not self._writer.run.manifest.host.nodes:
            trial.load = load.now()
        self._writer.add(trial)

    def _after_workload(self, trial: Trial) -> None:
        if trial.outcome is not Outcome.OK or trial.training.cut:  # it may have been killed
            self.after_kill(trial.check)

    def _run_workload(self, request: Request) -> None:
        check, tags = request.checks[0], request.tags
        began = time.monotonic()
        trial = self._workloads.launch(check.name)
        self._add(trial.model_copy(update={"round": tags.round, "look": tags.look, "confirming": tags.confirming}))
        if trial.outcome is Outcome.HANG:
            self._count_hang(check, time.monotonic() - began)
        self._after_workload(trial)

    def experiment(self, request: Request) -> Trial:
        if request.checks[0].is_workload:
            trial = self._workloads.launch(request.checks[0].name)
            self._after_workload(trial)
            return job_trials.judged_trial(self._writer.run, trial)
        return self.side_by_side([request])[0]

    def _keep_written(self, result: TrialResult) -> None:
        if result.written:
            self.written[result.check] = result.written

    def record(self, launch: LaunchResult, result: TrialResult) -> None:
        self._keep_written(result)
        if result.skipped:
            self.skip(result.check, result.skipped.cause, result.skipped.reason)
            return
        trial = messages.as_trial(self.name, launch, result)
        if result.output:
            trial.rows = nccl_tests_text.rows_of_output(result.output)
            self._writer.log(self.name, "nccl-tests", "\n".join(itertools.chain(*result.output.values())))
        self._add(trial)

    def record_start(self, launch: LaunchResult) -> None:
        """Count a launch as one start, if it was that of a correct program on all ranks."""
        check = self._settings.known[launch.trials[0].check]
        on_all_ranks = launch.ranks == self._settings.ranks and launch.nodes == self._settings.nodes
        if on_all_ranks and plan.is_a_start(check):
            failed = any(failure.phase in START_PHASES for failure in launch.failures)
            self._writer.add(Start(stack=self.name, check=check.name, failed=failed))

    def record_guard_failure(self, after_check: str, failure: Failure) -> None:
        self._writer.add(GuardFailure(stack=self.name, check=after_check, outcome=failure.outcome))

    def collect(self, job: RunningJob) -> list[LaunchResult]:
        """Record the launches of a batch that have ended since the last call."""
        launches = new_results(job)
        for launch in launches:
            for result in launch.trials:
                self.record(launch, result)
            self.record_start(launch)
            check = self._settings.known[launch.trials[-1].check]
            if check.must_be_ok:
                self._learn(check, launch)
            if launch.survivors:
                raise HarnessFault(f"{len(launch.survivors)} processes of {check.name} could not be killed")
        return launches

    def _learn(self, check: Check, launch: LaunchResult) -> None:
        """Keep deadlines that have grown, and stop a stack that has hung for too long."""
        if launch.deadlines_s != self.deadlines_s:
            self.deadlines_s = launch.deadlines_s
            self._writer.add(StackFacts(stack=self.name, deadlines_s=self.deadlines_s))
        if not launch.hung:
            return
        run = self._writer.run
        if defects.of_trials(run, run.of(self.name, check.name)):  # another wait would teach nothing
            self._hung_enough.add(check.name)
        else:
            self.has_hung = True
            self._count_hang(check, launch.seconds)

    @property
    def hung_s(self) -> float:
        return sum(self._hung_s_by_check.values())

    def _count_hang(self, check: Check, seconds: float) -> None:
        self._hung_s_by_check[check.name] += seconds
        limit_s = HUNG_SHARE * self._settings.budget_s
        if self.hung_s <= limit_s:
            return
        self._hung_enough.add(check.name)
        # A hang that is accepted or shared decides nothing, so the other checks are still needed.
        deciding_s = sum(
            hung_s
            for name, hung_s in self._hung_s_by_check.items()
            if not (self.accepts(name, "hangs") or shared.may_prove_shared(self._writer.run, self.name, name))
        )
        if deciding_s > limit_s:
            self.stopped = (SkipCause.HUNG, f"not run: the stack had already hung for {self.hung_s:.0f} s")

    def _runnable(self, requests: Sequence[Request]) -> list[Request]:
        runnable = []
        for request in requests:
            checks = [check for check in request.checks if self.can_run(check) and not self.always_hangs(check)]
            checks = [check for check in checks if check.name not in self._hung_enough]
            if checks:
                runnable.append(replace(request, checks=checks))
        return runnable

    def _follow(self, jobs: Sequence[RunningJob]) -> dict[RunningJob, list[LaunchResult]]:
        results: dict[RunningJob, list[LaunchResult]] = {job: [] for job in jobs}
        while not all(job.over for job in jobs):
            time.sleep(POLL_S)
            for job in [job for job in jobs if not job.over]:
                for launch in self.collect(job):
                    results[job].append(launch)
                    if launch.may_have_harmed_gpus:
                        self.after_kill(launch.trials[-1].check)
        return results

    def _run_once(self, requests: Sequence[Request], lanes: int) -> list[Request]:
        """Returns what is left: a launch that may have harmed a GPU ends its batch, and leaves checks unreached."""
        if requests[0].checks[0].is_workload:
            self._run_workload(requests[0])
            return list(requests[1:])
        # The launches of a batch all run on the same nodes.
        now = list(itertools.takewhile(lambda request: request.nodes == requests[0].nodes, requests))
        shares = [now[lane::lanes] for lane in range(min(lanes, len(now)))]
        jobs = [self.submit(share) for share in shares]
        results = self._follow(jobs)
        left = []
        for job, share in zip(jobs, shares, strict=True):
            for request, launch in zip(share, results[job], strict=False):
                unreached = [check for check in request.checks if check.name in launch.unreached]
                left.append(replace(request, checks=unreached))
            left += share[len(results[job]) :]
        return [*left, *requests[len(now) :]]

    def run(self, requests: Sequence[Request], lanes: int = 1) -> None:
        """Run and record these launches, `lanes` at a time."""
        requests = self._runnable(requests)
        while requests:
            try:
                requests = self._runnable(self._run_once(requests, lanes))
            except HarnessFault as fault:
                self.recover(fault, requests[0].checks[0].name)
                return

    def recover(self, fault: HarnessFault, check: str) -> None:
        """Record a failure of the harness, and go on with a new supervisor."""
        self._writer.add(Fault(stack=self.name, reason=f"during {check}, {fault}"))
        self._faults += 1
        self.supervisor.stop()
        self.stopped = (SkipCause.FAULT, "not run: the harness failed on this stack")
        if self._faults <= FAULTS_ALLOWED:
            try:
                self.supervisor.start()
                self.supervisor.wait_until_ready()
                self.stopped = None
            except (BrokenStack, HarnessFault):
                self.supervisor.stop()
        self.after_kill(check)
