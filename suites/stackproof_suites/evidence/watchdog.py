"""Recognises the lines with which torch's NCCL watchdog says that it will end a rank."""

import re

_CAUGHT_A_TIMEOUT = "Watchdog caught collective operation timeout"
# A user's job may print any text, so this is stricter than `_FAILURE`, which reads only the logs of checks.
_TIMEOUT = re.compile(_CAUGHT_A_TIMEOUT.encode() + rb"|\] Operation timed out after \d+ ms")
_FAILURE = re.compile(
    _CAUGHT_A_TIMEOUT + r"|Operation timed out after|Aborting process on rank"
    r"|watchdog got stuck for|NCCL error|nccl(?:Remote|System|Internal|UnhandledCuda)Error"
)


def reports_a_timeout(output: bytes) -> bool:
    return bool(_TIMEOUT.search(output))


def reports_a_failure(line: str) -> bool:
    """Tell whether torch aborts on purpose after this line, which is its way to raise an error on NCCL."""
    return bool(_FAILURE.search(line))
