"""Asks NCCL's RAS for its view of a job. Call `status` only where `calls.ras_is_safe` allows it for all ranks."""

import contextlib
import socket
import time
from typing import List, Optional, Sequence

from stackproof_suites.evidence import calls
from stackproof_suites.protocol import RankSnapshot
from stackproof_suites.system.files import TAIL_CHARACTERS

ADDRESS_VARIABLE = "NCCL_RAS_ADDR"
DEFAULT_PORT = 28028
SILENCE_LIMIT_S = 8.0
READ_LIMIT_S = 10.0
_HOST = "127.0.0.1"


def address(port: int) -> str:
    return f"{_HOST}:{port}"


def port_for(ports: List[int], job: int) -> int:
    """Return the port of one job of a launch. On the shared default port, another job might answer."""
    return ports[-1 - job]


def status(port: int) -> Optional[str]:
    chunks: List[bytes] = []
    limit = time.monotonic() + READ_LIMIT_S
    with contextlib.suppress(OSError), socket.create_connection((_HOST, port), SILENCE_LIMIT_S) as connection:
        connection.sendall(b"TIMEOUT 3\n")
        connection.recv(64)
        connection.sendall(b"VERBOSE STATUS\n")
        for chunk in iter(lambda: connection.recv(65536), b""):
            chunks.append(chunk)
            if time.monotonic() > limit:
                break
    return b"".join(chunks).decode(errors="replace")[:TAIL_CHARACTERS] or None


def status_if_safe(port: int, ranks: Sequence[RankSnapshot]) -> Optional[str]:
    """Return the status, unless the question could crash one of these ranks."""
    return status(port) if calls.ras_is_safe(ranks) else None
