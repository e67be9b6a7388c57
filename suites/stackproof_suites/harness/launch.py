"""One launch: start the ranks, watch their progress, take the evidence, and end them all."""

import contextlib
import shutil
import signal
import time
from typing import Dict, List, Optional

from stackproof_suites.evidence import snapshot
from stackproof_suites.harness import outcome, remote_ranks
from stackproof_suites.harness.local_ranks import LocalRanks
from stackproof_suites.harness.node_links import Heartbeat, Link
from stackproof_suites.harness.rank_process import RankProcess
from stackproof_suites.protocol import (
    Batch,
    Context,
    Evidence,
    Failure,
    LaunchRequest,
    LaunchResult,
    Phase,
    TrialResult,
)
from stackproof_suites.system import files, network

GRACE_FACTOR = 4
EXPECTED_FACTOR = 5  # a large message adds this many times its expected time to the deadline
LOOKUP_LIMIT_S = 120.0
LOOKUP_AFTER_S = 0.3  # a shorter silence is not worth looking into
PORTS_PER_LAUNCH = 8
POLL_S = 0.05


class Launch:
    def __init__(self, batch: Batch, context: Context, request: LaunchRequest, links: List[Link]) -> None:
        self.disturbance: Optional[str] = None  # after `run`: why its failure is the machine's and not the stack's
        self._batch = batch
        self._request = request
        self._local = LocalRanks(batch, context, request)
        self._ranks = self._local.everyone  # includes the ranks on other nodes
        self._peers = remote_ranks.Peers(links, self._local)
        self._across_nodes = bool(links)
        self._deadlines_s = dict(batch.deadlines_s)
        self._notes: List[str] = []
        self._lookup_s = 0.0
        self._hung = False
        self._ports: List[int] = []

    def run(self, heartbeat: Heartbeat) -> LaunchResult:
        began = time.monotonic()
        with contextlib.ExitStack() as held:
            held.callback(shutil.rmtree, self._local.folder, ignore_errors=True)
            self._ports = network.reserve(PORTS_PER_LAUNCH, held)
            try:
                self._peers.start(self._ports)
                self._local.start(self._ports)
                quiet_s = self._watch(heartbeat)
                result = self._result(self._trials(quiet_s, heartbeat))
                self._peers.ask("end")
            finally:
                survivors = self._local.end()
            survivors += self._peers.survivors(heartbeat)
            if result.failures:
                self.disturbance = self._find_disturbance()
        return result._replace(survivors=survivors, seconds=time.monotonic() - began)

    def _failure(self, quiet_s: float) -> Optional[Failure]:
        if self._hung:
            return outcome.hang(self._ranks, quiet_s)
        if self._local.launcher_pid:
            ended = outcome.LauncherEnd(self._launcher_code(), self._local.launcher_log())
            return outcome.failure_under_launcher(self._ranks, ended)
        return outcome.failure_among(self._ranks)

    def _trials(self, quiet_s: float, heartbeat: Heartbeat) -> List[TrialResult]:
        if self._lookup_s:
            self._notes.append("a name lookup stalled; that wait is neither a hang nor timed")
        trials = outcome.trials(self._ranks, self._request.checks, self._failure(quiet_s), self._notes)
        if not any(trial.failure for trial in trials):
            return trials
        evidence = self._evidence(heartbeat)
        for index, trial in enumerate(trials):
            if trial.failure:
                trials[index] = trial._replace(failure=trial.failure._replace(evidence=evidence))
        return trials

    def _result(self, trials: List[TrialResult]) -> LaunchResult:
        nccl_log = ""
        if self._batch.keep_nccl_log:
            nccl_log = "\n".join(files.read(rank.stem + ".nccl") for rank in self._local.here)
        return LaunchResult(
            trials=trials,
            unreached=self._request.checks[len(trials) :],
            ranks=self._request.ranks,
            nodes=self._request.nodes,
            tags=self._request.tags,
            launcher=self._local.launcher,
            seconds=0.0,
            phases_s=outcome.phase_seconds(self._ranks, cold=self._local.launcher != "fork"),
            deadlines_s=self._deadlines_s,
            hung=self._hung,
            killed=self._hung or any(rank.ended_t is None for rank in self._ranks),
            lookup_stall=self._lookup_s > 0,
            nccl_log=nccl_log,
        )

    def _evidence(self, heartbeat: Heartbeat) -> Evidence:
        """Collect the evidence from every node, before any node ends a rank."""
        self._peers.ask("collect", hung=self._hung)
        by_node = [self._local.evidence(self._hung, heartbeat), *self._peers.evidence(heartbeat)]
        ranks = [rank for evidence in by_node for rank in evidence.ranks]
        launcher_log = "".join(evidence.launcher_log for evidence in by_node)
        ras = self._local.ras_status(self._ports, ranks)
        heartbeat()
        return Evidence(ranks=snapshot.thinned(ranks), launcher_log=launcher_log[-2 * files.TAIL_CHARACTERS :], ras=ras)

    def _launcher_code(self) -> Optional[int]:
        """Return the first status other than 0, or 0 once the launchers of all nodes have ended."""
        codes = [self._local.launcher_code, *self._peers.launcher_codes]
        failed = [code for code in codes if code]
        if failed:
            return failed[0]
        return None if None in codes else 0

    def _catch_up(self) -> bool:
        """Read what the ranks have done since the last call, and tell whether any made progress."""
        self._local.reap()
        # Tell the other nodes once the TCPStore listens. They could find out only by connecting, which disturbs it.
        still_starting = not self._ranks[0].history.groups
        if self._across_nodes and still_starting and not network.is_free(self._ports[0]):
            self._local.signal("store")
        self._peers.catch_up()
        progress = [rank.update() for rank in self._ranks]
        if any(rank.failed for rank in self._ranks):
            self._local.signal("failed")
        return any(progress)

    def _waiting(self) -> List[RankProcess]:
        return [rank for rank in self._ranks if rank.ended_t is None and rank.is_judged]

    def _is_over(self) -> bool:
        if self._local.launcher_pid:
            return self._launcher_code() is not None
        return not self._waiting()

    def _present_deadlines_s(self) -> Dict[Phase, float]:
        """Return the limit on silence for each phase that a rank is in."""
        extra_s = EXPECTED_FACTOR * max(rank.history.expect_s for rank in self._ranks)
        phases = [rank.history.phase for rank in self._waiting()] or [Phase.TEARDOWN]
        return {phase: self._deadlines_s[phase] + extra_s for phase in phases}

    def _pause(self, began: float) -> None:
        if self._across_nodes:
            remote_ranks.pause(began)
        else:
            signal.sigtimedwait([signal.SIGCHLD], POLL_S)

    def _extend_deadlines(self, phases: List[Phase], quiet_s: float) -> None:
        """Allow more time in phases that went on after their deadline, and so were slow and not hung."""
        for phase in phases:
            self._deadlines_s[phase] = max(self._deadlines_s[phase], 2 * quiet_s)
            self._notes.append(f"slow, not hung: {quiet_s:.0f} s without progress in {phase}")

    def _waits_for_a_lookup(self, quiet_s: float) -> bool:
        if quiet_s <= LOOKUP_AFTER_S or self._lookup_s >= LOOKUP_LIMIT_S:
            return False
        return self._peers.looking_up or self._local.looking_up()

    def _has_grace(self, quiet_s: float, deadline_s: float) -> bool:
        doomed = any(rank.failed for rank in self._ranks)
        return self._batch.grace and not doomed and quiet_s <= GRACE_FACTOR * deadline_s

    def _watch(self, heartbeat: Heartbeat) -> float:
        """Wait until the launch is over or hung, and return how long it had been silent."""
        began = progress_t = polled_t = time.monotonic()
        overdue: List[Phase] = []
        while True:
            self._pause(began)
            now = time.monotonic()
            if self._catch_up():
                if overdue:
                    self._extend_deadlines(overdue, now - progress_t)
                overdue = []
                progress_t = now
            if self._is_over():
                return now - progress_t
            heartbeat()
            if self._waits_for_a_lookup(now - progress_t):  # the clock stops
                self._lookup_s += now - polled_t
                progress_t += now - polled_t
            polled_t = now
            quiet_s = now - progress_t
            deadlines_s = self._present_deadlines_s()
            if quiet_s > max(deadlines_s.values()):
                overdue = list(deadlines_s)
                if not self._has_grace(quiet_s, max(deadlines_s.values())):
                    self._hung = True
                    return quiet_s

    def _find_disturbance(self) -> Optional[str]:
        check = self._local.check
        lines = [line for rank in self._ranks for line in rank.log]
        text = "\n".join([*lines, self._local.launcher_log()]).lower()
        port_in_use = "address already in use" in text or "eaddrinuse" in text
        if port_in_use:
            # A check that reuses its own port may cause that error itself. Then nobody else holds the ports now.
            caused_by_the_check = check.reuses_port and all(map(network.is_free, self._ports))
            if not caused_by_the_check:
                return "another program had taken the port"
        if self._lookup_s > self._batch.timeout_s / 2 and not check.fails_lookups:
            return "a name lookup used up torch's timeout"
        return None
