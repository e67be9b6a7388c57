"""The hosts of a job that is already running, for `attach`."""

import functools
import shlex
from collections.abc import Sequence

from stackproof.config import Ssh
from stackproof.errors import UsageError
from stackproof.runtimes.any_node import Reach, Reached
from stackproof.runtimes.ssh.host import LOGIN_ADVICE, Failed, Host, Unreachable, hosts_of, on_each, require_ssh
from stackproof.runtimes.ssh.survey import ENGINES


def _first_process(host: Host, as_root: Sequence[str], container: str) -> int:
    commands = [
        shlex.join([*as_root, engine, "container", "inspect", "--format={{.State.Pid}}", "--", container])
        for engine in ENGINES
    ]
    try:
        pid = int(host.run(" || ".join(f"{command} 2> /dev/null" for command in commands)).split()[-1])
    except Failed:
        pid = 0
    if not pid:
        raise UsageError(
            f"No container {container!r} is running on {host.name}. `docker ps` there lists those that are."
        )
    return pid


def hosts(settings: Ssh, command: Sequence[str], container: str | None, sudo: bool) -> Reach:
    require_ssh()
    as_root = ["sudo", "-n"] if sudo else []

    def reach(host: Host) -> Reached | str:
        try:
            host.run(shlex.join([*as_root, "true"]))
        except Unreachable as error:
            return f"{error}."
        except Failed as error:
            raise UsageError(
                f"sudo does not work on {host.name} without a password: {error}. Log in as root."
            ) from None
        pid = _first_process(host, as_root, container) if container else None
        return Reached(host.name, functools.partial(host.channel, [*as_root, *command]), pid)

    answers = on_each(hosts_of(settings), reach)
    reached = [answer for answer in answers if isinstance(answer, Reached)]
    lost = [answer for answer in answers if isinstance(answer, str)]
    if not reached:
        raise UsageError(f"{' '.join(lost)} {LOGIN_ADVICE}")
    return Reach(reached, lost)
