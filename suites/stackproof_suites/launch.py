"""One launch: start the ranks, watch their progress, take the evidence, and end them all."""

import contextlib
import functools
import os
import shutil
import signal
import tempfile
import time
from typing import Callable, Dict, List, Optional

from stackproof_suites import events, evidence, launchers, network, outcome, procs, worker
from stackproof_suites.member import Member
from stackproof_suites.rank import signal_path
from stackproof_suites.registry import Check, Json, all_checks

GRACE_FACTOR = 4
LOOKUP_LIMIT_S = 120.0
PORTS_PER_LAUNCH = 8
POLL_S = 0.05


def place(check: Check, ranks: int, device: str, gpus: int) -> List[Json]:
    """Give each slot its GPU. Where there are too few, NCCL is told that each rank is a host of its own."""
    slots = check.layout(ranks)
    shared = 0 < gpus < sum(slot.gpu is None for slot in slots)
    placed = []
    for index, slot in enumerate(slots):
        gpu = index % max(gpus, 1) if slot.gpu is None else slot.gpu
        env = {"NCCL_HOSTID": f"stackproof-{index}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        placed.append(dict(slot._asdict(), gpu=gpu, device=device, env=env if shared else {}))
    return placed


class Launch:
    def __init__(self, job: Json, request: Json) -> None:
        self.job = job
        self.request = request
        self.check = all_checks()[request["checks"][0]]
        self.launcher = self.check.launcher
        if self.launcher == "fork" and not job["can_fork"]:
            self.launcher = "cold"
        self.folder = tempfile.mkdtemp(dir=job["scratch"])
        slots = place(self.check, request["ranks"], job["device"], job["features"]["gpus"])
        self.members = [Member(self.folder, index, slot) for index, slot in enumerate(slots)]
        self.starter: Optional[int] = None  # the launcher's process, if there is one
        self.starter_code: Optional[int] = None
        self.notes: List[str] = []
        self.lookup_s = 0.0
        self.hung = False

    def run(self, beat: Callable[[], None]) -> Json:
        began = time.monotonic()
        with contextlib.ExitStack() as holder:
            holder.callback(shutil.rmtree, self.folder, ignore_errors=True)
            ports = network.reserve(PORTS_PER_LAUNCH, holder)
            self._start(ports)
            quiet_s = self._watch(beat)
            result = outcome.summarise(self, quiet_s)
            failed = [trial for trial in result["trials"] if trial["outcome"] not in ("ok", "skipped")]
            if failed:
                ranks = evidence.collect(self.members, self.hung, self.job, ports, beat)
                for trial in failed:
                    trial["evidence"] = dict(ranks, launcher_log=self.launcher_log())
            if self.job.get("keep_nccl_log"):
                result["nccl_log"] = "\n".join(evidence.read(m.stem + ".nccl") for m in self.members)
            result["killed"] = self.hung or any(m.ended_t is None for m in self.members)
            result["survivors"] = procs.kill_descendants()
            result["disturbance"] = self._disturbance(ports) if failed else None
        return dict(result, seconds=time.monotonic() - began)

    def launcher_log(self) -> str:
        return evidence.tail(os.path.join(self.folder, "launcher.log"))

    def _start(self, ports: List[int]) -> None:
        plan: Json = dict(self.request, slots=[m.slot for m in self.members], ports=ports, folder=self.folder)
        plan.update({key: self.job[key] for key in ("timeout_s", "env", "features")})
        plan.update(runner=os.getpid(), launcher=self.launcher, path=os.path.join(self.folder, "plan.json"))
        if self.launcher == "fork":
            for index, member in enumerate(self.members):
                member.child = procs.fork(functools.partial(worker.run, plan, index), member.stem + ".log")
            return
        events.publish(plan["path"], plan)
        starts = [functools.partial(procs.become, c, {}) for c in launchers.COMMANDS[self.launcher](plan)]
        if self.launcher == "cold":
            for member, start in zip(self.members, starts):
                member.child = procs.fork(start, member.stem + ".log")
        else:
            self.starter = procs.fork(starts[0], os.path.join(self.folder, "launcher.log"))

    def _catch_up(self) -> bool:
        codes = procs.reap()
        if self.starter in codes:
            self.starter_code = codes[self.starter]
        for index, member in enumerate(self.members):
            if member.child in codes:
                member.code = codes[member.child]
                open(signal_path(self.folder, f"ended-{index}"), "a").close()
        progress = [member.update() for member in self.members]
        if any(m.outcome() in ("error", "crash") for m in self.members):
            open(signal_path(self.folder, "failed"), "a").close()
        return any(progress)

    def waiting(self) -> List[Member]:
        return [m for m in self.members if m.ended_t is None and m.counts]

    def _over(self) -> bool:
        return self.starter_code is not None if self.starter else not self.waiting()

    def _deadlines(self) -> Dict[str, float]:
        """The limit on silence for each phase that a rank is in."""
        limits = self.job["deadlines_s"]
        expected = 5 * max(m.history.expect_s for m in self.members)
        phases = [m.history.phase for m in self.waiting()] or ["teardown"]
        return {phase: limits[phase] + expected for phase in phases}

    def _watch(self, beat: Callable[[], None]) -> float:
        """Wait until the launch is over or hung. Returns how long it had been silent."""
        progress_t = beat_t = before = time.monotonic()
        overdue: Dict[str, float] = {}
        while True:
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
            if now - beat_t > 1:
                beat_t = now
                beat()
            if now - progress_t > 0.3 and self.lookup_s < LOOKUP_LIMIT_S and self._looking_up():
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

    def _looking_up(self) -> bool:
        pids = [m.pid for m in self.members] + [self.starter]
        return network.waits_for_resolver([pid for pid in pids if pid])

    def _disturbance(self, ports: List[int]) -> Optional[str]:
        """Why a failure is the host's and not the stack's, if it is."""
        text = "\n".join([line for m in self.members for line in m.log] + [self.launcher_log()]).lower()
        in_use = "address already in use" in text or "eaddrinuse" in text
        if in_use and not (self.check.reuses_port and all(map(network.is_free, ports))):
            return "another program had taken the port"
        if self.lookup_s > self.job["timeout_s"] / 2:
            return "a name lookup used up torch's timeout"
        return None
