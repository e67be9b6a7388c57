"""The Python programs that a workload's command starts, and how each ends. A pipe or a script may hide that."""

import atexit
import os
import sys
from typing import Dict, List

from stackproof_suites.protocol import Json
from stackproof_suites.system import events

_PARENT_VARIABLE = "STACKPROOF_PROGRAM"


def _path(folder: str) -> str:
    return os.path.join(folder, "programs")


def announce(folder: str) -> None:
    """In each Python process. Those that another one starts, such as workers, are its own to answer for."""
    pid = os.getpid()
    outermost = os.environ.setdefault(_PARENT_VARIABLE, str(pid)) == str(pid)
    writer = events.Writer(_path(folder))
    writer.emit("began", pid=pid, outermost=outermost, prefix=os.path.realpath(sys.prefix), python=sys.executable)

    def end() -> None:
        # Python leaves last_value behind when it has printed a traceback.
        if os.getpid() == pid and not hasattr(sys, "last_value"):
            writer.emit("ended", pid=pid)

    atexit.register(end)


def _said(folder: str, kind: str) -> List[Json]:
    history = events.History(_path(folder))
    history.update()
    return history.said(kind)


def interpreters(folder: str) -> Dict[str, str]:
    """Each one that ran, by the folder of its environment."""
    return {event["prefix"]: event["python"] for event in _said(folder, "began")}


def died(folder: str) -> int:
    began = {event["pid"] for event in _said(folder, "began") if event["outermost"]}
    return len(began - {event["pid"] for event in _said(folder, "ended")})
