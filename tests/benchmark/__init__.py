"""stackproof's own targets, measured by `nox -s benchmark`. Each figure is a ratio or a rate from one run."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    measured: str
    target: str
    met: bool | None  # None: it could not be measured here


def measured(folder, *arguments):
    """The seconds, the peak memory in MB and the output of one command."""
    began = time.monotonic()
    command = [sys.executable, "-m", "stackproof", *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        out = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6, out
