"""The nodes of a run: the allocation that we are in, or one that we ask for and give back."""

import contextlib
import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from stackproof.config import Slurm
from stackproof.errors import HarnessFault, UsageError
from stackproof.runtimes.interface import Node
from stackproof.system import children, debug, interrupts
from stackproof.system.progress import Progress

QUERY_LIMIT_S = 60
SPARE_MINUTES = 15
# salloc runs this here. It ends, and the allocation with it, when our end of its input closes, however we die.
HOLD = ["sh", "-c", 'echo "$SLURM_JOB_ID"; exec cat']
# The rest describe the step or the job that we were started in, and would shape ours.
_KEPT = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_ACCOUNT")
_LOST_STATES = re.compile(r"DOWN|FAIL|NOT_RESPONDING|\*")


def environment() -> dict[str, str]:
    """Return this process's variables, without those of the Slurm job or step that it runs in."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_KEPT) or not name.startswith(("SLURM_", "SRUN_"))
    }


def query(*command: str, limit_s: float = QUERY_LIMIT_S) -> str:
    debug.command(command)
    try:
        done = children.run(command, limit_s, environment())
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HarnessFault(f"{command[0]} does not answer: {error}") from None
    if done.returncode:
        raise HarnessFault(f"{command[0]} failed: {' '.join((done.stderr or done.stdout).split())[-400:]}")
    return done.stdout


def node_count(settings: Slurm) -> int:
    return settings.nodes or int(os.environ.get("SLURM_JOB_NUM_NODES", 2))


class Allocation:
    def __init__(self, settings: Slurm) -> None:
        self.settings = settings
        self.job = os.environ.get("SLURM_JOB_ID")
        self.count = node_count(settings)
        self.inside = bool(self.job)
        self.nodes: list[Node] = []

    def salloc(self, seconds: float) -> list[str]:
        """Return the command that asks for the nodes, for checks that may take this long."""
        minutes = math.ceil(seconds / 60) + SPARE_MINUTES
        settings = self.settings
        values = {"nodes": self.count, "partition": settings.partition, "account": settings.account}
        values |= {"time": settings.time or minutes, "gpus-per-node": settings.gpus_per_node}
        options = [f"--{name}={value}" for name, value in values.items() if value]
        if not any(option.startswith("--mem") for option in settings.options):
            options.append("--mem=0")  # all of it, which --exclusive does not give
        return ["salloc", "--job-name=stackproof", "--exclusive", *options, *settings.options, *HOLD]

    def srun(self, name: str, nodes: Sequence[Node] = ()) -> list[str]:
        """Return the command for one task on each node.

        Steps overlap, as each stack's supervisors stay between turns.
        """
        names = [node.name for node in nodes or self.nodes]
        count = len(names) or self.count
        place = [f"--jobid={self.job or 'JOB'}", f"--nodelist={','.join(names) or 'NODES'}", f"--nodes={count}"]
        tasks = [f"--ntasks={count}", "--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none", "--mpi=none"]
        gpus = [f"--gpus-per-node={self.settings.gpus_per_node}"] if self.settings.gpus_per_node else []
        return [
            "srun",
            f"--job-name={name}",
            *place,
            *tasks,
            *gpus,
            "--kill-on-bad-exit=1",
            "--export=ALL",
            "--chdir=/",
        ]

    def _read_nodes(self) -> None:
        listed = query("squeue", "--noheader", f"--jobs={self.job}", "--format=%N").strip()
        names = query("scontrol", "show", "hostnames", listed).split() if listed else []
        if len(names) < self.count:
            raise UsageError(f"Job {self.job} has {len(names)} nodes, not {self.count}. Lower --nodes, or get more.")
        for line in query("scontrol", "--oneliner", "show", "node", ",".join(names[: self.count])).splitlines():
            fields = dict(re.findall(r"\b(Node\w+)=(\S+)", line))
            self.nodes.append(Node(fields["NodeName"], fields["NodeAddr"], fields["NodeHostName"]))

    def _wait_for(self, process: subprocess.Popen[bytes], output: Path, progress: Progress) -> None:
        while True:
            text = output.read_text(errors="replace")
            granted = re.search(r"^\d+$", text, re.MULTILINE)
            if granted:
                self.job = granted[0]
                return
            if process.poll() is not None:
                reason = " ".join(output.read_text(errors="replace").split())
                raise UsageError(
                    f"Slurm gave no allocation: {reason}. Check --partition, --account, --time and --nodes."
                )
            progress.doing("waiting for Slurm: " + (text.strip().splitlines() or ["salloc"])[-1])
            time.sleep(0.1)

    def _give_back(self, process: subprocess.Popen[bytes], output: Path) -> None:
        with interrupts.deferred():
            if process.stdin:
                process.stdin.close()
            if not self.job:
                process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()
            for job in {*re.findall(r"job allocation (\d+)", output.read_text(errors="replace"))}:
                with contextlib.suppress(HarnessFault):  # the Slurm job has usually ended already
                    query("scancel", job)

    @contextlib.contextmanager
    def held(self, seconds: float, progress: Progress) -> Iterator[None]:
        with contextlib.ExitStack() as cleanup:
            if not self.inside:
                with interrupts.deferred():
                    log = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="stackproof-"))
                    command = self.salloc(seconds)
                    debug.command(command)
                    # SIGHUP always makes salloc give up. On SIGTERM it may spin, if its command has just ended.
                    process = children.start(command, environment(), log, lifeline=True, dies_with_us=True)
                    cleanup.callback(self._give_back, process, Path(log.name))
                self._wait_for(process, Path(log.name), progress)
            self._read_nodes()
            yield

    def trouble(self) -> str | None:
        """Say why nothing more can run here, if that is so."""
        try:
            state = query("squeue", "--noheader", "--states=all", f"--jobs={self.job}", "--format=%T").strip()
            listed = query(
                "sinfo", "--noheader", "--Node", "--format=%N %T", f"--nodes={','.join(n.name for n in self.nodes)}"
            )
        except HarnessFault as fault:
            return f"Slurm job {self.job} cannot be found: {fault}"
        rows = [line.split() for line in listed.upper().splitlines()]
        lost = {row[0] for row in rows if _LOST_STATES.search(row[-1])}
        if lost:
            names = [node.name for node in self.nodes if node.name.upper() in lost]
            return f"Node {', '.join(names)} was lost"
        return None if state == "RUNNING" else f"Slurm job {self.job} is {state.lower() or 'over'}"

    def cancel_step(self, name: str) -> None:
        """Kill the step of this name, and keep the allocation."""
        with contextlib.suppress(HarnessFault):
            for line in query("squeue", "--noheader", "--steps", f"--jobs={self.job}", "--format=%i %j").splitlines():
                if line.split()[1:] == [name]:
                    query("scancel", "--signal=KILL", line.split()[0])


def require_slurm() -> None:
    for program in ("srun", "salloc", "squeue", "sinfo", "scontrol", "scancel"):
        if not shutil.which(program):
            raise UsageError(f"--runtime slurm needs {program}, which is not on PATH. Run this on a login node.")
    version = query("srun", "--version").strip()
    release = re.search(r"(\d+)\.(\d+)", version)
    if release and (int(release[1]), int(release[2])) < (22, 5):
        raise UsageError(
            f"This is {version}, and before 22.05 two steps cannot hold the same GPUs, as stacks that take turns must. "
            "Upgrade Slurm, or run stackproof on one of the nodes."
        )
