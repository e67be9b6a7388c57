"""One launch: start the ranks, watch their progress, take the evidence, and end them all."""

import contextlib
import shutil
import signal
import time
from typing import Dict, List, Optional

from stackproof_suites.api.registry import Json
from stackproof_suites.evidence import snapshot
from stackproof_suites.harness import outcome, remote_ranks
from stackproof_suites.harness.local_ranks import LocalRanks
from stackproof_suites.harness.node_links import Beat, Link
from stackproof_suites.harness.rank_process import RankProcess
from stackproof_suites.system import network

GRACE_FACTOR = 4
LOOKUP_LIMIT_S = 120.0
PORTS_PER_LAUNCH = 8
POLL_S = 0.05


class Launch:
    def __init__(self, job: Json, request: Json, links: List[Link]) -> None:
        self.job = job
        self.request = request
        self.local = LocalRanks(job, request)
        self.members = self.local.everyone
        self.notes: List[str] = []
        self.lookup_s = 0.0
        self.hung = False
        self._peers = remote_ranks.Peers(links, self.local)
        self._across = bool(links)

    def run(self, beat: Beat) -> Json:
        began = time.monotonic()
        with contextlib.ExitStack() as holder:
            holder.callback(shutil.rmtree, self.local.folder, ignore_errors=True)
            self._ports = network.reserve(PORTS_PER_LAUNCH, holder)
            try:
                self._peers.start(self._ports)
                self.local.start(self._ports)
                result = outcome.summarise(self, self._watch(beat))
                failed = [trial for trial in result["trials"] if trial["outcome"] not in ("ok", "skipped")]
                found = self._evidence(beat) if failed else None
                if self.job.get("keep_nccl_log"):
                    result["nccl_log"] = "\n".join(snapshot.read(m.stem + ".nccl") for m in self.local.members)
                result["killed"] = self.hung or any(m.ended_t is None for m in self.members)
                self._peers.ask("end")
            finally:
                survivors = self.local.end()
            result["survivors"] = survivors + [
                p for each in self._peers.answers("ended", beat) for p in each["survivors"]
            ]
            for trial in failed:
                trial["evidence"] = found
            result["disturbance"] = self._disturbance() if failed else None
        return dict(result, seconds=time.monotonic() - began)

    def _evidence(self, beat: Beat) -> Json:
        """From every node, before any of them ends a rank."""
        self._peers.ask("collect", hung=self.hung)
        found = self.local.evidence(self.hung, self._ports, beat)
        for theirs in self._peers.answers("evidence", beat):
            found["ranks"] += theirs["ranks"]
            found["launcher_log"] = (found["launcher_log"] + theirs["launcher_log"])[-2 * snapshot.TAIL_CHARACTERS :]
        snapshot.thin(found["ranks"])
        return found

    @property
    def starter_code(self) -> Optional[int]:
        """The first status other than 0, or 0 once the launchers of all nodes have ended."""
        codes = [self.local.starter_code, *self._peers.starter_codes]
        return next((code for code in codes if code), None if None in codes else 0)

    def _catch_up(self) -> bool:
        self.local.reap()
        if self._across and not self.members[0].history.groups and not network.is_free(self._ports[0]):
            self.local.signal("store")  # other nodes cannot see that without disturbing it
        self._peers.catch_up()
        progress = [member.update() for member in self.members]
        if any(m.outcome() in ("error", "crash") for m in self.members):
            self.local.signal("failed")
        return any(progress)

    def waiting(self) -> List[RankProcess]:
        return [m for m in self.members if m.ended_t is None and m.counts]

    def _over(self) -> bool:
        return self.starter_code is not None if self.local.starter else not self.waiting()

    def _deadlines(self) -> Dict[str, float]:
        """The limit on silence for each phase that a rank is in."""
        limits = self.job["deadlines_s"]
        expected = 5 * max(m.history.expect_s for m in self.members)
        phases = [m.history.phase for m in self.waiting()] or ["teardown"]
        return {phase: limits[phase] + expected for phase in phases}

    def _watch(self, beat: Beat) -> float:
        """Wait until the launch is over or hung. Returns how long it had been silent."""
        began = progress_t = before = time.monotonic()
        overdue: Dict[str, float] = {}
        while True:
            if self._across:
                remote_ranks.pause(began)
            else:
                signal.sigtimedwait([signal.SIGCHLD], POLL_S)
            now = time.monotonic()
            quiet_s = now - progress_t
            if self._catch_up():
                progress_t = now
                for phase in overdue:
                    self.job["deadlines_s"][phase] = max(self.job["deadlines_s"][phase], 2 * quiet_s)
                    self.notes.append(f"slow, not hung: {quiet_s:.0f} s without progress in {phase}")
                overdue = {}
            if self._over():
                return quiet_s
            beat()
            may_stall = now - progress_t > 0.3 and self.lookup_s < LOOKUP_LIMIT_S
            if may_stall and (self._peers.looking_up or self.local.looking_up()):
                self.lookup_s += now - before
                progress_t += now - before
            before = now
            deadlines = self._deadlines()
            if now - progress_t > max(deadlines.values()):
                overdue = deadlines
                doomed = any(m.outcome() in ("error", "crash") for m in self.members)
                if not self.job["grace"] or doomed or now - progress_t > GRACE_FACTOR * max(deadlines.values()):
                    self.hung = True
                    return now - progress_t

    def _disturbance(self) -> Optional[str]:
        """Why a failure is the host's and not the stack's, if it is."""
        text = "\n".join([line for m in self.members for line in m.log] + [self.local.launcher_log()]).lower()
        in_use = "address already in use" in text or "eaddrinuse" in text
        if in_use and not (self.local.check.reuses_port and all(map(network.is_free, self._ports))):
            return "another program had taken the port"
        if self.lookup_s > self.job["timeout_s"] / 2 and not self.local.check.fails_lookups:
            return "a name lookup used up torch's timeout"
        return None
