"""The life of one rank's process."""

import faulthandler
import os
import sys
import traceback
from typing import List

from stackproof_suites.api import device, without_numpy
from stackproof_suites.api.lazy import load, torch
from stackproof_suites.api.rank import Abandoned, Rank, Unsupported
from stackproof_suites.api.registry import Check, named
from stackproof_suites.evidence import flight_recorder, ras, snapshot
from stackproof_suites.harness import launchers, own_checks, rank_process
from stackproof_suites.protocol import Phase, PlacedSlot, RankPlan, Skipped, from_json, to_json
from stackproof_suites.system import affinity, events, procs


def _prepare(plan: RankPlan, slot: PlacedSlot, stem: str) -> None:
    """Set the rank's variables, which NCCL and c10d read on first use, and make it ready to be questioned."""
    os.environ.update(plan.env, **slot.env)
    os.environ["LOCAL_RANK"] = str(slot.gpu if slot.device == "cuda" else slot.local)
    os.environ["NCCL_DEBUG_FILE"] = stem + ".nccl"
    os.environ[ras.ADDRESS_VARIABLE] = ras.address(ras.port_for(plan.ports, slot.job))
    os.environ.update(flight_recorder.dump_variables(stem))
    procs.allow_tracing_by(plan.watcher_pid)
    faulthandler.enable()
    faulthandler.register(snapshot.STACK_SIGNAL, os.open(stem + ".stack", os.O_WRONLY | os.O_CREAT, 0o644))
    flight_recorder.answer_on(snapshot.RECORDER_SIGNAL, stem)


def _pin(rank: Rank) -> None:
    """Pin a rank near its GPU, or its wandering between sockets would be timed too. NCCL pins it only in init."""
    ranks_here = sum(slot.node == rank.slot.node for slot in rank.plan.slots)
    rank.device.synchronize()  # the driver answers once CUDA has started
    reason = affinity.pin_near_gpu(rank.slot.gpu, least_cpus=ranks_here)
    if reason:
        rank.note(f"not pinned near its GPU: {reason}")


def _set_up(rank: Rank, checks: List[Check]) -> None:
    # NGC's images turn TF32 on and wheels do not. It is several times as fast, and rounds by about our tolerance.
    if any(check.trains and not check.alone for check in checks) and not rank.plan.own_checks:
        device.forbid_tf32()
    if rank.slot.device == "cuda" and checks[0].runs_in_rounds:
        _pin(rank)
    if checks[0].joined:
        rank.start(master_first=True)
    elif checks[0].alone:
        rank.phase(Phase.WORK)


def _run_body(rank: Rank, check: Check) -> None:
    with rank.in_body():
        returned: object = check.body(rank)
    if returned is not None:
        raise TypeError(f"{check.name} returned {returned!r:.80}, which decides nothing. Use rank.expect or rank.wrong")


def _run_checks(rank: Rank, names: List[str]) -> None:
    checks = [named(name) for name in names]
    without_numpy.decode_objects(rank.note)
    for check in checks:
        rank.begin(check.name)
        if check is checks[0]:
            _set_up(rank, checks)
        try:
            _run_body(rank, check)
        except Unsupported as error:
            rank.events.emit("skip", value=to_json(Skipped(error.cause, str(error))))
        rank.events.emit("end", check=check.name)
    if checks[0].joined:
        rank.device.release()
        rank.leave()


def run(plan: RankPlan, index: int) -> int:
    stem = rank_process.stem(plan.folder, index)
    writer = events.Writer(stem + ".events")
    _prepare(plan, plan.slots[index], stem)
    writer.emit("hello", pid=os.getpid())
    try:
        load("torch")
        # As torchrun does: ranks that each take every core would time the scheduler.
        torch.set_num_threads(1)
        if plan.own_checks:
            own_checks.load(plan.own_checks)
        _run_checks(Rank(plan, index, writer), plan.checks)
    except Abandoned:
        writer.emit("excused")
        os._exit(0)
    except Exception as error:
        writer.emit("error", message=f"{type(error).__name__}: {error}")
        traceback.print_exc()
        sys.stderr.flush()
        flight_recorder.publish(stem, with_stacks=False)
        # Skips the destructors, so that the outcome is this error and not what follows from it.
        os._exit(1)
    writer.emit("finished")
    return 0


def main(path: str, options: List[str]) -> int:
    """Run a rank in a fresh interpreter, which learns its number from an option or its launcher's variables."""
    plan = from_json(RankPlan, events.load(path))
    given = [os.environ[name] for name in launchers.RANK_VARIABLES.get(plan.launcher, ()) if name in os.environ]
    given += [option.partition("=")[2] for option in options]
    if not given:
        sys.exit("the launcher did not say which rank this process is")
    index = int(given[0])
    os.dup2(os.open(rank_process.stem(plan.folder, index) + ".log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), 2)
    return run(plan, index)
