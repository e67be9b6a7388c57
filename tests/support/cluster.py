"""A real Slurm on this machine: a login node and compute nodes, each with a network namespace and a name of its own.

Nothing of it touches the host's network. One node's monotonic clock is a day ahead of the others'.
"""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from support.harness import wait_until

PROGRAMS = ("slurmctld", "slurmd", "srun", "munged", "ip", "tc", "nsenter")
NODES = ("node1", "node2", "node3")
CONFIG = """
ClusterName=test
SlurmctldHost=login(10.77.0.10)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
PropagateResourceLimits=NONE
MailProg=/bin/true
KillWait=3
ReturnToService=2
NodeName=node[1-3] NodeAddr=10.77.0.[1-3] CPUs=2 RealMemory=1000
PartitionName=test Nodes=ALL Default=YES
"""


class Cluster:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._daemons = []
        self._holders = {}

    def enter(self, name="login"):
        """The prefix that runs a command on a node."""
        clock = ["--time"] * (name == "node2")
        return ["nsenter", f"--target={self._holders[name]}", "--net", "--uts", "--mount", *clock, "--wd=."]

    def sh(self, script, on="login"):
        done = subprocess.run(
            [*self.enter(on), "sh", "-ec", script], env=os.environ | self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def _start(self, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._daemons.append(
            subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *command],
                env=os.environ | self.env,
                stdin=subprocess.PIPE,
                start_new_session=True,
                **quiet,
            )
        )

    def _node(self, name):
        clock = ["--time", "--monotonic=86400", "--fork"] * (name == "node2")
        mark = self.folder / f"{name}.holder"
        script = f"hostname {name}; mount --bind {self.folder}/hosts /etc/hosts; "
        script += f"ip link set lo up; echo $$ > {mark}; exec cat"
        self._start("unshare", "--net", "--uts", "--mount", *clock, "sh", "-ec", script)
        wait_until(lambda: mark.exists() and mark.read_text())
        self._holders[name] = int(mark.read_text())

    def _wire(self, number, name):
        for link, net in (("eth0", 77), ("stackproof-data", 78)):
            peer = f"peer name {link} netns {self._holders[name]}"
            self.sh(
                f"ip link add name n{net}-{number} type veth {peer}; ip link set n{net}-{number} master net{net} up"
            )
            self.sh(f"ip address add 10.{net}.0.{number}/24 dev {link}; ip link set {link} up", name)
        self.sh(
            "ip link add name docker0 type bridge; ip address add 172.17.0.1/16 dev docker0; ip link set docker0 up",
            name,
        )

    def start(self):
        hosts = [f"10.77.0.{number} {name}" for number, name in [*enumerate(NODES, 1), (10, "login")]]
        (self.folder / "hosts").write_text("\n".join(["127.0.0.1 localhost", *hosts, ""]))
        (self.folder / "slurm.conf").write_text(CONFIG.format(folder=self.folder))
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        for name in ("login", *NODES):
            self._node(name)
        self.sh(
            "for n in 77 78; do ip link add name net$n up type bridge; ip address add 10.$n.0.10/24 dev net$n; done"
        )
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        self._start("munged", "--foreground", "--force", f"--socket={self.folder}/munge.socket", *files)
        wait_until((self.folder / "munge.socket").exists)
        self._start(*self.enter(), "slurmctld", "-D")
        for number, name in enumerate(NODES, 1):
            self._wire(number, name)
            self._start(*self.enter(name), "slurmd", "-D", "-N", name)
        self.wait_until_idle()

    def wait_until_idle(self):
        wait_until(lambda: self.sh("sinfo --noheader --format='%D %T' || true") == "3 idle")

    def jobs(self):
        return self.sh("squeue --noheader --states=pending,running --format=%i").split()

    def stop(self):
        with contextlib.suppress(Exception):
            self.sh("scancel --partition=test")
            self.wait_until_idle()
        for daemon in reversed(self._daemons):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(daemon.pid, signal.SIGKILL)
            daemon.communicate()
