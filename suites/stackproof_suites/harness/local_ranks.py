"""The ranks of one launch that run on this node."""

import functools
import os
import tempfile
from typing import Callable, List, Optional, Set

from stackproof_suites.api.rank import signal_path
from stackproof_suites.api.registry import Check, Json, all_checks
from stackproof_suites.evidence import snapshot
from stackproof_suites.harness import events, launchers, rank_main
from stackproof_suites.harness.rank_process import RankProcess
from stackproof_suites.system import network, procs


def place(check: Check, ranks: int, job: Json) -> List[Json]:
    """Give each slot its node and its GPU. Where GPUs are too few, NCCL is told that each rank is a host of its own."""
    slots, gpus, names = check.layout(ranks), job["features"]["gpus"], job["team"]["names"]
    nodes = [index * len(names) // len(slots) for index in range(len(slots))]
    shared = 0 < gpus < sum(slot.gpu is None for slot, node in zip(slots, nodes) if not node)
    placed = []
    for index, (slot, node) in enumerate(zip(slots, nodes)):
        local = index - nodes.index(node)
        env = {"NCCL_HOSTID": f"stackproof-{index}"}
        env.update({"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"} if len(names) == 1 else {})
        gpu = local % max(gpus, 1) if slot.gpu is None else slot.gpu
        placed.append(dict(slot._asdict(), gpu=gpu, device=job["device"], env=env if shared else {}))
        placed[-1].update(node=node, host=names[node], local=local)
    return placed


class LocalRanks:
    def __init__(self, job: Json, request: Json) -> None:
        self.job = job
        self.request = request
        self.check = all_checks()[request["checks"][0]]
        self.launcher = "cold" if self.check.launcher == "fork" and not job["can_fork"] else self.check.launcher
        self.folder = tempfile.mkdtemp(dir=job["scratch"])
        slots = place(self.check, request["ranks"], job)
        node = job["team"]["node"]
        self.everyone = [
            RankProcess(self.folder, index, slot, slot["node"] != node) for index, slot in enumerate(slots)
        ]
        self.members = [member for member in self.everyone if not member.remote]
        self.starter: Optional[int] = None  # the launcher's process, if there is one
        self.starter_code: Optional[int] = None
        self._signals: Set[str] = set()
        self._launcher_log = os.path.join(self.folder, "launcher.log")

    def start(self, ports: List[int]) -> None:
        plan: Json = dict(self.request, slots=[m.slot for m in self.everyone], ports=ports, folder=self.folder)
        plan.update({key: self.job[key] for key in ("timeout_s", "env", "features", "team")})
        plan.update(runner=os.getpid(), launcher=self.launcher, path=os.path.join(self.folder, "plan.json"))
        if self.launcher == "fork":
            for member in self.members:
                member.child = procs.fork(functools.partial(rank_main.run, plan, member.index), member.stem + ".log")
            return
        events.publish(plan["path"], plan)
        starts = [functools.partial(procs.become, c, {}) for c in launchers.COMMANDS[self.launcher](plan)]
        if self.launcher == "cold":
            for member in self.members:
                member.child = procs.fork(starts[member.index], member.stem + ".log")
        else:
            self.starter = procs.fork(starts[0], self._launcher_log)

    def reap(self) -> None:
        codes = procs.reap()
        if self.starter in codes:
            self.starter_code = codes[self.starter]
        for member in self.members:
            if member.child in codes:
                member.code = codes[member.child]
                self.signal(f"ended-{member.index}")
        for path in (self._launcher_log, *(m.stem + suffix for m in self.members for suffix in (".log", ".nccl"))):
            snapshot.trim(path)

    def signal(self, name: str) -> None:
        open(signal_path(self.folder, name), "a").close()

    def new_signals(self) -> List[str]:
        prefix = os.path.basename(signal_path("", ""))
        new = {name[len(prefix) :] for name in os.listdir(self.folder) if name.startswith(prefix)} - self._signals
        self._signals |= new
        return sorted(new)

    def launcher_log(self) -> str:
        return snapshot.tail(self._launcher_log)

    def looking_up(self) -> bool:
        pids = [member.pid for member in self.members] + [self.starter]
        return network.waits_for_resolver([pid for pid in pids if pid])

    def evidence(self, hung: bool, ports: List[int], beat: Callable[[], None]) -> Json:
        return dict(snapshot.collect(self.members, hung, self.job, ports, beat), launcher_log=self.launcher_log())

    def end(self) -> List[int]:
        """Returns the processes that would not die."""
        survivors = procs.kill_descendants()
        if self.check.undo:
            self.check.undo()
        return survivors
