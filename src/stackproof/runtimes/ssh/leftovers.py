"""stackproof's own containers and images on the hosts, known by a label or a name that only we give."""

import functools
import shlex
from collections.abc import Sequence

from stackproof.config import Ssh
from stackproof.runtimes.docker.images import REPOSITORY
from stackproof.runtimes.leftover import Leftover
from stackproof.runtimes.ssh import survey
from stackproof.runtimes.ssh.containers import OWNER_LABEL
from stackproof.runtimes.ssh.host import Failed, Host, Unreachable, on_each
from stackproof.runtimes.ssh.survey import HostFacts
from stackproof.system import owner


def _engine(facts: HostFacts, *arguments: str) -> list[str]:
    try:
        return facts.host.run(shlex.join([str(facts.engine), *arguments])).split()
    except (Failed, Unreachable) as error:
        raise OSError(str(error)) from None


def _on_host(facts: HostFacts | Unreachable) -> list[Leftover]:
    if isinstance(facts, Unreachable):
        raise facts
    if not facts.engine:
        return []

    def leftover(kind: str, name: str, size: int, *removal: str) -> Leftover:
        return Leftover(kind, f"{name} on {facts.host.name}", size, functools.partial(_engine, facts, *removal, name))

    leftovers = []
    for name in _engine(facts, "ps", "--all", "--quiet", f"--filter=label={OWNER_LABEL}={owner.name()}"):
        leftovers.append(leftover("container", name, 0, "rm", "--force"))
    for tag in _engine(facts, "images", "--format={{.Repository}}:{{.Tag}}", REPOSITORY):
        (size,) = _engine(facts, "image", "inspect", "--format={{.Size}}", tag)
        leftovers.append(leftover("image", tag, int(size), "image", "rm"))
    return leftovers


def find(hosts: Sequence[Host], settings: Ssh) -> list[Leftover]:
    by_host = on_each(survey.look_at(hosts, settings, "cpu"), _on_host)
    return [leftover for leftovers in by_host for leftover in leftovers]
