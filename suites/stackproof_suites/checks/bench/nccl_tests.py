"""Runs the stack's own nccl-tests binaries. The host reads their output."""

import os
import re
import subprocess
import sys
import threading
from typing import Callable, Dict, List, Optional, Tuple

from stackproof_suites.api.rank import Rank, Unsupported
from stackproof_suites.api.registry import Slot
from stackproof_suites.protocol import Phase
from stackproof_suites.system import files, mpi, procs

PROGRAMS = {
    "all_reduce": "all_reduce_perf",
    "all_gather": "all_gather_perf",
    "reduce_scatter": "reduce_scatter_perf",
    "broadcast": "broadcast_perf",
    "all_to_all": "alltoall_perf",
    "sendrecv": "sendrecv_perf",
}
# nccl-tests takes three buffers of the largest size, whatever is free, and NCCL needs room beside them.
SHARES_OF_MEMORY = 4
_OUT_OF_MEMORY = re.compile(r"cuda failure.*out of memory", re.IGNORECASE)
# The program's header, a failure that it reports, or a line of NCCL's.
_HAS_BEGUN = re.compile(r"^#|Test (?:\w+ )?failure|NCCL WARN", re.MULTILINE)


def _linked_libraries(binary: str) -> str:
    try:
        listed = subprocess.run(["ldd", binary], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return listed.stdout.decode(errors="replace")


def _uses_stack_nccl(binary: str, nccl_files: List[str]) -> bool:
    """Tell whether a binary uses this stack's NCCL. Outside a container, PATH also leads to the host's binaries."""
    libraries = _linked_libraries(binary)
    if "=> not found" in libraries:
        return False
    linked = re.search(r"(/\S*libnccl\.so\S*) \(0x", libraries)
    if linked:
        return os.path.realpath(linked.group(1)) in nccl_files
    # A script, or a static build: only its place can tell.
    return binary.startswith(os.path.join(sys.prefix, ""))


def find_binaries(find: Callable[[str], Optional[str]], nccl_files: List[str]) -> Dict[str, str]:
    """Return the stack's own binaries by collective. `nccl_files` are the NCCL libraries that torch has loaded."""
    binaries = {}
    for name, program in PROGRAMS.items():
        for path in (find(program + "_mpi"), find(program)):
            if path and _uses_stack_nccl(path, nccl_files):
                binaries[name] = path
                break
    return binaries


def layout(ranks: int) -> List[Slot]:
    return [Slot(0, ranks)]


class _NotMeasured(Exception):
    """The program could not run, for a reason that lies outside NCCL."""


class _OutOfMemory(_NotMeasured):
    """Other processes have taken the GPU memory that was free when the stack was probed."""


class _DidNotBegin(_NotMeasured):
    """The program ended or stalled before it printed anything, so while starting MPI and before calling NCCL."""


def _commands(rank: Rank, binary: str, sizes: List[int]) -> List[List[str]]:
    """Return the commands that can run a binary, the best first."""
    sweep = ["-b", str(min(sizes)), "-e", str(max(sizes)), "-f", "2", "-g", "1", "-w", "5", "-n", "20", "-c", "1"]
    features = rank.plan.features
    commands = []
    if binary.endswith("_mpi") and features.mpirun and not features.mpirun_problem:
        commands.append([*mpi.mpirun(features.mpirun, rank.size), binary, *sweep])
    without_mpi = re.sub("_mpi$", "", binary)
    threaded = without_mpi if os.access(without_mpi, os.X_OK) else binary
    if threaded == without_mpi or not commands:  # a thread per GPU is the nearest to a process per GPU
        commands.append([*mpi.outside_the_job(), threaded, "-t", str(rank.size), *sweep])
    return commands


def _follow(rank: Rank, name: str, command: List[str]) -> Tuple[int, List[str]]:
    """Run a command, and return its status and its lines. The command is killed if it does not begin in time."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert process.stdout
    start_timer = threading.Timer(mpi.START_LIMIT_S, procs.kill_descendants)
    start_timer.daemon = True
    start_timer.start()
    lines = []
    for raw in process.stdout:
        line = raw.decode(errors="replace").rstrip()
        lines.append(line)
        if _HAS_BEGUN.search(line):
            start_timer.cancel()
        rank.events.emit("output", collective=name, line=line)
        cells = line.split()
        if cells and cells[0].isdigit():  # a row of the table
            rank.phase(Phase.WORK)
        if "Out of bounds values" in line and "FAILED" in line:
            rank.wrong(f"{PROGRAMS[name]}: {line.lstrip('# ')}")
    start_timer.cancel()
    return process.wait(), lines


def _run_program(rank: Rank, name: str, command: List[str]) -> None:
    """Run one program. Raise _NotMeasured if it could not run, and RuntimeError if it ran and failed."""
    # The program prints nothing while it starts and warms up, which takes as long as a cold start.
    rank.phase(Phase.IMPORT)
    nccl_log = os.environ["NCCL_DEBUG_FILE"]
    open(nccl_log, "w").close()  # of the program before
    status, lines = _follow(rank, name, command)
    output = "\n".join([*lines, files.tail(nccl_log)])
    if status and _OUT_OF_MEMORY.search(output):
        raise _OutOfMemory("it ran out of GPU memory")
    if not _HAS_BEGUN.search(output):
        with_words = [line.strip() for line in lines if re.search(r"\w", line)]
        last = with_words[-1] if with_words else "it printed nothing"
        raise _DidNotBegin(f"it ended before it called NCCL: {last[:200]}")
    if status:
        raise RuntimeError(f"{PROGRAMS[name]} ended with status {status}")


def _measure(rank: Rank, name: str, sizes: List[int]) -> None:
    *preferred, last = _commands(rank, rank.plan.features.nccl_tests[name], sizes)
    for command in preferred:
        try:
            _run_program(rank, name, command)
            return
        except _DidNotBegin as error:
            rank.note(f"{PROGRAMS[name]} ran with threads, because under mpirun {error}")
    _run_program(rank, name, last)


def run(rank: Rank) -> None:
    binaries = rank.plan.features.nccl_tests
    wanted = {name: sizes for name, sizes in rank.params.nccl_tests.items() if name in binaries}
    if not wanted:
        raise Unsupported("this stack has no nccl-tests binary for the chosen collectives")
    room = rank.plan.features.free_bytes // SHARES_OF_MEMORY
    measured = False
    obstacle = "the GPUs have too little free memory for the chosen sizes"
    for name, sizes in sorted(wanted.items()):
        fitting = [size for size in sizes if size <= room]
        too_large = [size for size in sizes if size > room]
        if too_large:
            rank.note(f"sizes from {min(too_large)} bytes up do not fit in free memory")
        if not fitting:
            continue
        try:
            _measure(rank, name, fitting)
            measured = True
        except _NotMeasured as error:
            obstacle = str(error)
            rank.note(f"{PROGRAMS[name]} left out: {error}")
    if not measured:
        raise Unsupported(f"nccl-tests could not run: {obstacle}")
