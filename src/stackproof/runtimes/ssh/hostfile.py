"""Lists of hosts, as they are typed and as mpirun and DeepSpeed keep them."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stackproof.errors import UsageError
from stackproof.system.text import read_text

LARGEST_BYTES = 1 << 20
# It never begins with a dash, which ssh would take for an option.
_HOST = re.compile(r"(?:\w[\w.@-]*@)?(?:\w[\w.-]*|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*)", re.ASCII | re.IGNORECASE)
_LINE = re.compile(r"(?P<host>\S+)(?P<settings>(?:\s+[\w-]+\s*=\s*\S+)*)")
_SLOTS = ("slots", "cpu", "count")
_LIMITS = ("max_slots", "max-slots", "slots_max", "slots-max")


class Listed(NamedTuple):
    hosts: list[str]
    slots: int | None = None  # the fewest of any host, where the file gives them


def node_name(host: str) -> str:
    """Return a host's name without the user."""
    return host.rpartition("@")[2]


def check(hosts: Sequence[str]) -> None:
    for host in hosts:
        if not _HOST.fullmatch(host):
            raise UsageError(
                f"{host!r} is not a host. Write it like gpu1 or me@10.0.0.5, and put a port in ~/.ssh/config."
            )
    for name, count in Counter(map(node_name, hosts)).items():
        if count > 1:
            raise UsageError(f"The host {name} is named twice. Name each once.")


def parse_list(text: str) -> Listed:
    return Listed(text.replace(",", " ").split())


def _entry(line: str) -> tuple[str, int | None]:
    """Return a line's host and its slots."""
    match = _LINE.fullmatch(line)
    if not match:
        raise UsageError("this is not of the form HOST or HOST slots=8.")
    host = match["host"]
    settings = re.findall(r"([\w-]+)\s*=\s*(\S+)", match["settings"].lower())
    if host.count(":") == 1:  # as MPICH and Horovod write it
        host, _, count = host.partition(":")
        settings.append(("slots", count))
    check([host])
    slots = None
    for key, value in settings:
        if key not in (*_SLOTS, *_LIMITS):
            raise UsageError(f"{key}= is not read. Keep slots=, and put a user or a port in ~/.ssh/config.")
        if not re.fullmatch(r"0*[1-9][0-9]{0,5}", value):
            raise UsageError(f"{key} is {value!r}. Give a number from 1 up.")
        if key in _SLOTS:
            slots = int(value)
    return host, slots


def read(path: Path) -> Listed:
    entries: dict[str, list[int | None]] = {}
    for number, line in enumerate(read_text(path, LARGEST_BYTES, "Is it the hostfile?").splitlines(), 1):
        if content := line.partition("#")[0].strip():
            try:
                host, slots = _entry(content)
            except UsageError as error:
                raise UsageError(f"{path}, line {number}: {error}") from None
            entries.setdefault(host, []).append(slots)
    if not entries:
        raise UsageError(f"{path} names no host. Write one a line, like `gpu1 slots=8`.")
    # To mpirun, each line of a host that is listed again adds a slot.
    counted = [
        sum(slots or 1 for slots in slots_by_line) for slots_by_line in entries.values() if slots_by_line != [None]
    ]
    return Listed(list(entries), min(counted, default=None))
