"""Real sshd servers on the test network. The hosts share no /tmp and no processes with the login node.

root has a home of its own here, so the machine's ~/.ssh is never read.
"""

import subprocess
import uuid

from support.harness import wait_until
from support.network import NODES, Network, remove_cgroups

PROGRAMS = ("ssh", "ssh-keygen", "ip", "tc", "nsenter", "sudo")
_SSHD = """
HostKey /run/host-key
AuthorizedKeysFile /run/authorized
StrictModes no
PidFile none
"""
_DOCKERD = "--bridge=none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false"


class Hosts(Network):
    def __init__(self, folder):
        super().__init__(folder)
        self.known_hosts = self.folder / ".ssh" / "known_hosts"
        self._cgroup = f"stackproof-test-{uuid.uuid4().hex[:8]}"

    def _key(self, path):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
        return path.with_suffix(".pub").read_text()

    def _users(self, name, home):
        path = self.folder / f"{name}.passwd"
        users = [f"root:x:0:0::{home}:/bin/sh", "sshd:x:99:99::/run:/bin/false"]
        users += ["admin:*:2001:2001::/tmp:/bin/sh", "guest:*:2002:2002::/tmp:/bin/sh"]
        path.write_text("\n".join(users) + "\n")
        self.sh(f"mount --bind {path} /etc/passwd", name)

    def _allow_sudo(self, name):
        """Of the two plain users, only admin may become root."""
        rules = "Defaults !fqdn\nadmin ALL=(ALL) NOPASSWD: ALL\n"
        self.sh("cat > /run/sudoers; chmod 440 /run/sudoers; mount --bind /run/sudoers /etc/sudoers", name, text=rules)

    def _separate_folders(self, name, shared):
        """Give a host its own /var and /tmp. What is installed for the tests stays in place, even below those."""
        (self.folder / name / "empty").mkdir(parents=True)
        for number, path in enumerate(shared):
            self.sh(f"mkdir /run/shared{number}; mount --rbind {path} /run/shared{number}", name)
        # Debian's sshd wants /run/sshd, and conda-forge's /var/empty.
        script = f"mkdir /run/sshd; cd {self.folder}; cp host-key sshd.conf /run; "
        script += f"cp .ssh/id_ed25519.pub /run/authorized; mount --bind {name} /var; "
        script += "mkdir -p /var/lib /var/tmp; ln -s /run /var/run; mount -t tmpfs tmpfs /tmp"
        self.sh(script, name)
        for number, path in enumerate(shared):
            self.sh(f"mkdir -p {path}; mount --rbind /run/shared{number} {path}", name)

    def start(self, sshd, shared):
        self.connect(apart=True)
        self.known_hosts.parent.mkdir()
        self._key(self.folder / ".ssh" / "id_ed25519")
        self.known_hosts.write_text(f"node? {self._key(self.folder / 'host-key')}")
        # The third is known only through the config, and is reached by way of the first.
        (self.folder / ".ssh" / "config").write_text("Host far\n  HostName node3\n  ProxyJump node1\n")
        (self.folder / "sshd.conf").write_text(_SSHD)
        self._users("login", self.folder)
        for name in NODES:
            self._users(name, "/tmp")
            self._allow_sudo(name)
            self._separate_folders(name, shared)
            self._start(*self.enter(name), sshd, "-D", "-e", "-f", "/run/sshd.conf", log=name)
            wait_until(lambda name=name: self.sh("ss -ltnH", name))

    def start_docker(self, name):
        """An engine of the host's own, with no images."""
        self.sh("echo {} > /run/daemon.json", name)
        options = [*_DOCKERD.split(), "--config-file=/run/daemon.json", f"--cgroup-parent=/{self._cgroup}"]
        self._start(*self.enter(name), "dockerd", *options, log=f"{name}-docker")
        wait_until(lambda: self.sh("docker ps 2> /dev/null || true", name))

    def stop(self):
        super().stop()
        remove_cgroups(self._cgroup)
