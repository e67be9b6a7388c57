"""One host, reached through the system's OpenSSH with the user's own config, agent and known hosts."""

import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, TypeVar

from stackproof.config import Ssh
from stackproof.errors import HarnessFault, UsageError
from stackproof.runtimes.ssh import hostfile
from stackproof.system import debug
from stackproof.system.threads import in_parallel
from stackproof.transport.channel import AT_ONCE, Command

NO_CONNECTION = 255  # ssh's own exit code
QUERY_LIMIT_S = 120
LOGIN_LIMIT_S = 15
# None of them touches the checking of host keys. In batch mode an unknown key is refused, and not asked about.
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=2",
    "ServerAliveCountMax=5",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
)
LOGIN_ADVICE = "`ssh HOST true` must work without a question, so log in once by hand to accept a new host's key."
_AFTER_LOGIN = "stackproof-output\n"  # a login may print something of its own first
Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Unreachable(HarnessFault):
    pass


class Failed(Exception):
    """A command ran on the host, and failed. The message is the end of what it said."""


def last_words(output: str) -> str:
    return " ".join(output.split())[-400:].rstrip(".")


@dataclass(frozen=True)
class Host:
    login: str  # as ssh is given it
    options: Sequence[str] = ()

    @property
    def name(self) -> str:
        return hostfile.node_name(self.login)

    def command(self, words: Sequence[str]) -> list[str]:
        """Return the ssh command that runs these words. ssh takes an option's first value, so the user's own win."""
        ours = [f"-o{option}" for option in _OPTIONS]
        return ["ssh", *self.options, "-T", *ours, "--", self.login, shlex.join(words)]

    def channel(
        self, words: Sequence[str], log: IO[bytes], first: bytes = b"", troubles: Mapping[int, str] | None = None
    ) -> Command:
        """Open a channel to this command.

        Wait for the login to end, so that only a few logins are under way at once.
        """
        *ssh, line = self.command(words)
        troubles = {NO_CONNECTION: f"The connection to {self.name} was lost", **(troubles or {})}
        channel = Command([*ssh, f"echo; exec {line}"], log, first=first, troubles=troubles)
        channel.wait_for_output(LOGIN_LIMIT_S)
        return channel

    def run(self, script: str, limit_s: float | None = QUERY_LIMIT_S) -> str:
        """Run a script and return what it prints. `sh` reads it from its input, so the login shell may be any."""
        debug.log.debug("running on %s: %s", self.name, script)
        whole = f"printf '{_AFTER_LOGIN}'; {{ {script}\n}} < /dev/null"
        try:
            done = subprocess.run(
                self.command(["sh"]), input=whole, capture_output=True, text=True, errors="replace", timeout=limit_s
            )
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{self.name} did not answer for {limit_s} s") from None
        _, began, output = done.stdout.partition(_AFTER_LOGIN)
        if not began or (done.returncode == NO_CONNECTION and not output):
            raise Unreachable(f"{self.name} cannot be reached: {last_words(done.stderr or done.stdout)}")
        if done.returncode:
            raise Failed(last_words(done.stderr or output) or f"exit code {done.returncode}")
        return output


def hosts_of(settings: Ssh) -> list[Host]:
    hostfile.check(settings.hosts)
    if not settings.hosts:
        raise UsageError("--runtime ssh needs hosts. Add --hosts a,b or --hostfile FILE.")
    if (settings.nodes or 0) > len(settings.hosts):
        raise UsageError(f"--nodes is {settings.nodes}, and {len(settings.hosts)} hosts are named. Lower it.")
    return [Host(login, tuple(settings.options)) for login in settings.hosts[: settings.nodes]]


def require_ssh() -> None:
    if not shutil.which("ssh"):
        raise UsageError("There is no ssh on PATH. Install OpenSSH's client.")


def on_each(items: Iterable[Item], action: Callable[[Item], Answer]) -> list[Answer]:
    """Run the action on all items, with no more ssh connections opening at once than a jump host takes."""
    return in_parallel(items, action, AT_ONCE)
