"""Puts what was read of a running job into the evidence that a watched job leaves."""

import os
import re
from typing import List, Optional, Sequence

from stackproof_suites.attach import ranks as roles
from stackproof_suites.attach.jobs import Process
from stackproof_suites.attach.ranks import Rank
from stackproof_suites.attach.spy import Dump
from stackproof_suites.evidence import source
from stackproof_suites.evidence.recording import Recording
from stackproof_suites.protocol import START_PHASES, Evidence, Observed, Outcome, Phase, ProcessState, RankSnapshot
from stackproof_suites.system import files, procs

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def _phase(process: Process, dump: Dump) -> Phase:
    if dump.is_in("init_process_group"):
        return Phase.RENDEZVOUS
    if dump.is_in("destroy_process_group") or dump.is_in("_shutdown"):
        return Phase.TEARDOWN
    has_met_others = any(each.is_connected for each in process.sockets)
    return Phase.WORK if has_met_others else Phase.IMPORT


def _snapshot(process: Process, dump: Dump) -> RankSnapshot:
    return RankSnapshot(
        rank=None,
        world=None,
        outcome=Outcome.HANG,
        phase=_phase(process, dump),
        state=procs.state(process.pid),
        wchan=procs.read(process.pid, "wchan"),
        stack=list(map(str, dump.stack)),
        in_user_job=True,
        pid=process.pid,
        program=os.path.basename(process.command[0]) if process.command else "",
    )


def of_rank(rank: Rank, dump: Dump, native: List[str], recording: Optional[Recording]) -> RankSnapshot:
    taken = _snapshot(rank.process, dump)
    # Unless the ranks meet on loopback, one that is not here may be on another host.
    may_have_others = rank.process.env.get("MASTER_ADDR") not in _LOOPBACK
    return taken._replace(
        rank=rank.number,
        world=rank.place.world,
        joined=taken.phase not in START_PHASES or may_have_others,
        native=native,
        flight_recorder=recording.entries if recording else [],
        recorded=recording.groups if recording else None,
    )


def of_worker(worker: Process, rank: Rank, dump: Dump) -> RankSnapshot:
    return _snapshot(worker, dump)._replace(of_rank=rank.number)


def _of_ended(number: int, other: RankSnapshot) -> RankSnapshot:
    gone = RankSnapshot(number, other.world, Outcome.OK, Phase.TEARDOWN, ProcessState.GONE)
    return gone._replace(finished=True, joined=True, in_user_job=True)


def _output(ranks: Sequence[Rank]) -> str:
    """The end of the files to which the ranks print. Reading a pipe would take the text from its reader."""
    links = (f"/proc/{rank.pid}/fd/{fd}" for rank in ranks for fd in (1, 2))
    by_file = {os.path.realpath(link): link for link in links if os.path.isfile(link)}
    return files.ending("\n".join(map(files.tail, by_file.values())).encode())


def collect(ranks: Sequence[Rank], taken: List[RankSnapshot], workers: List[RankSnapshot]) -> Evidence:
    everyone = [*taken, *(_of_ended(number, taken[0]) for number in roles.ended(ranks))]
    return Evidence(
        ranks=sorted(everyone, key=lambda rank: rank.rank or 0),
        launcher_log=_output(ranks),
        processes=workers,
        source=source.lines_of([*taken, *workers]),
    )


def observed(process: Process) -> Observed:
    """The versions in the torch that the process has loaded."""
    library = re.search(r" (/.*)/lib/libtorch_python\.so", procs.read(process.pid, "maps"))
    text = files.read(f"/proc/{process.pid}/root{library[1]}/version.py") if library else ""
    versions = dict(re.findall(r"^(__version__|cuda)\b.*= '(.+)'$", text, re.MULTILINE))
    return Observed(torch=versions.get("__version__"), cuda=versions.get("cuda"))
