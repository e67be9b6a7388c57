"""Ports for a trial, and the two ways in which the host's network can look like the stack's fault."""

import contextlib
import random
import socket
from typing import List

from stackproof_suites import procs

# Below the ephemeral range, so that no outgoing connection takes one between choice and use.
PORTS = range(15000, 28000)
_RANDOM = random.SystemRandom()


def is_free(port: int) -> bool:
    """False once something listens there. Unlike a test connection, this does not disturb a store."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


def reserve(count: int, holder: contextlib.ExitStack) -> List[int]:
    """Free ports that no other stackproof trial takes until `holder` closes."""
    ports: List[int] = []
    for _ in range(1000):
        port = _RANDOM.choice(PORTS)
        claim = holder.enter_context(socket.socket(socket.AF_UNIX))
        with contextlib.suppress(OSError):
            claim.bind(f"\0stackproof-port-{port}")
            if is_free(port):
                ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError(f"no free port between {PORTS[0]} and {PORTS[-1]}")


def _table(path: str) -> List[str]:
    try:
        with open(path) as stream:
            return stream.readlines()[1:]
    except OSError:
        return []


def waits_for_resolver(pids: List[int]) -> bool:
    """Whether one of these processes has a name lookup open."""
    rows = [row.split() for name in ("udp", "udp6") for row in _table("/proc/net/" + name)]
    lookups = {f"socket:[{row[9]}]" for row in rows if row[2].endswith(":0035")}
    return bool(lookups) and any(lookups.intersection(procs.open_files(pid)) for pid in pids)
