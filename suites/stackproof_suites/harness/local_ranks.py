"""The ranks of one launch that run on this node."""

import functools
import os
import tempfile
from typing import Callable, Dict, List, Optional, Sequence, Set

from stackproof_suites.api.rank import signal_path
from stackproof_suites.api.registry import Check, named, stand_in
from stackproof_suites.evidence import ras, snapshot
from stackproof_suites.harness import launchers, own_checks, rank_main
from stackproof_suites.harness.rank_process import RankProcess
from stackproof_suites.protocol import (
    Batch,
    Context,
    Evidence,
    LaunchRequest,
    PlacedSlot,
    ProcessState,
    RankPlan,
    RankSnapshot,
    to_json,
)
from stackproof_suites.system import events, files, network, procs


def _sharing_env(index: int, nodes: int) -> Dict[str, str]:
    """Return the variables with which ranks can share a GPU: NCCL must take each for a host of its own."""
    # On a GB200 it would then look for NVLink between those hosts, and fail for want of an IMEX channel.
    env = {"NCCL_HOSTID": f"stackproof-{index}", "NCCL_MNNVL_ENABLE": "0"}
    if nodes == 1:
        env.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return env


def place(check: Check, ranks: int, context: Context, chosen_gpus: Sequence[int] = ()) -> List[PlacedSlot]:
    """Give each of a check's processes its node and its GPU."""
    slots = check.layout(ranks)
    if chosen_gpus:
        slots = [slot._replace(gpu=gpu) for slot, gpu in zip(slots, chosen_gpus)]
    gpus = context.features.gpus
    hosts = context.team.names
    nodes = [index * len(hosts) // len(slots) for index in range(len(slots))]
    wanting_a_gpu = sum(slot.gpu is None for slot, node in zip(slots, nodes) if node == 0)
    shared = 0 < gpus < wanting_a_gpu
    placed = []
    for index, (slot, node) in enumerate(zip(slots, nodes)):
        local = index - nodes.index(node)
        placed.append(
            PlacedSlot(
                rank=slot.rank,
                world=slot.world,
                job=slot.job,
                device=context.device,
                gpu=local % max(gpus, 1) if slot.gpu is None else slot.gpu,
                node=node,
                host=hosts[node],
                local=local,
                env=_sharing_env(index, len(hosts)) if shared else {},
            )
        )
    return placed


class LocalRanks:
    def __init__(self, batch: Batch, context: Context, request: LaunchRequest) -> None:
        self.request = request
        self.check = stand_in(request.checks[0]) if batch.own_checks else named(request.checks[0])
        self.launcher = self.check.launcher
        if self.launcher == "fork" and not (context.can_fork and batch.fork):
            self.launcher = "cold"
        self.folder = tempfile.mkdtemp(dir=context.scratch)
        self.everyone = [
            RankProcess(self.folder, index, slot, remote=slot.node != context.team.node)
            for index, slot in enumerate(place(self.check, request.ranks, context, request.gpus))
        ]
        self.here = [rank for rank in self.everyone if not rank.remote]
        self.launcher_pid: Optional[int] = None  # of a program such as torchrun, where one starts the ranks
        self.launcher_code: Optional[int] = None
        self._batch = batch
        self._context = context
        self._signals: Set[str] = set()
        self._launcher_log = os.path.join(self.folder, "launcher.log")

    def _plan(self, ports: List[int]) -> RankPlan:
        return RankPlan(
            checks=self.request.checks,
            params=self.request.params,
            seed=self.request.seed,
            slots=[rank.slot for rank in self.everyone],
            ports=ports,
            timeout_s=self._batch.timeout_s,
            env=self._batch.env,
            features=self._context.features,
            team=self._context.team,
            launcher=self.launcher,
            folder=self.folder,
            watcher_pid=os.getpid(),
            own_checks=own_checks.save(self._batch.own_checks, self.folder) if self._batch.own_checks else None,
        )

    def start(self, ports: List[int]) -> None:
        plan = self._plan(ports)
        if self.launcher == "fork":
            for rank in self.here:
                rank.child = procs.fork(functools.partial(rank_main.run, plan, rank.index), rank.stem + ".log")
            return
        path = os.path.join(self.folder, "plan.json")
        events.publish(path, to_json(plan))
        if self.launcher == "cold":
            for rank in self.here:
                command = launchers.one_rank(path, rank.index)
                rank.child = procs.fork(functools.partial(procs.become, command, {}), rank.stem + ".log")
        else:
            command = launchers.COMMANDS[self.launcher](plan, path)
            self.launcher_pid = procs.fork(functools.partial(procs.become, command, {}), self._launcher_log)

    def reap(self) -> None:
        """Note which processes have ended, and cut back the logs of any that flood theirs."""
        codes = procs.reap()
        if self.launcher_pid in codes:
            self.launcher_code = codes[self.launcher_pid]
        files.trim(self._launcher_log)
        for rank in self.here:
            if rank.child in codes:
                rank.code = codes[rank.child]
                self.signal(f"ended-{rank.index}")
            files.trim(rank.stem + ".log")
            files.trim(rank.stem + ".nccl")

    def signal(self, name: str) -> None:
        open(signal_path(self.folder, name), "a").close()

    def new_signals(self) -> List[str]:
        prefix = os.path.basename(signal_path("", ""))
        given = {name[len(prefix) :] for name in os.listdir(self.folder) if name.startswith(prefix)}
        new = given - self._signals
        self._signals |= new
        return sorted(new)

    def launcher_log(self) -> str:
        return files.tail(self._launcher_log)

    def looking_up(self) -> bool:
        pids = [rank.pid for rank in self.here] + [self.launcher_pid]
        return network.waits_for_resolver([pid for pid in pids if pid])

    def evidence(self, hung: bool, beat: Callable[[], None]) -> Evidence:
        # First what costs nothing and disturbs nothing: a signal can wake a rank from its wait.
        began_t = min((rank.history.marks[0][1] for rank in self.here), default=0)
        snapshots = []
        alive = []
        for rank in self.here:
            undisturbed = rank.snapshot(began_t)
            log = files.tail(rank.stem + ".log")
            snapshots.append(undisturbed._replace(log=log, nccl_log=files.tail(rank.stem + ".nccl")))
            if undisturbed.state is not ProcessState.GONE and rank.history.pid:
                alive.append(snapshot.Target(rank.history.pid, rank.stem))
        py_spy = self._context.py_spy if hung and self._batch.native_stacks else None
        snapshot.question(alive, py_spy, beat)
        ranks = [snapshot.with_answers(before, rank.pid, rank.stem) for before, rank in zip(snapshots, self.here)]
        return Evidence(ranks=ranks, launcher_log=self.launcher_log())

    def ras_status(self, ports: List[int], snapshots: List[RankSnapshot]) -> Optional[str]:
        """Return NCCL's view of the launch's first job. `snapshots` are those of the ranks on every node."""
        any_alive = any(rank.ended_t is None and rank.history.pid for rank in self.here)
        if self._context.device != "cuda" or not any_alive:
            return None
        return ras.status_if_safe(ras.port_for(ports, job=0), snapshots)

    def end(self) -> List[int]:
        """Kill what is left, and return the processes that would not die."""
        survivors = procs.kill_descendants()
        if self.check.undo:
            self.check.undo()
        return survivors
