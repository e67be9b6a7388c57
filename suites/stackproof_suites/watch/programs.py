"""The Python programs that a workload's command starts, and how each ends. A pipe or a script may hide that."""

import atexit
import contextlib
import os
import sys
import threading
from typing import Any, Dict, List

from stackproof_suites.protocol import Json, ProcessState
from stackproof_suites.system import events, procs

_PARENT_VARIABLE = "STACKPROOF_PROGRAM"


def _path(folder: str) -> str:
    return os.path.join(folder, "programs")


class _ExitRecorder:
    """The hooks that record a good end of the process. Python does not tell its exit handlers the status."""

    def __init__(self, writer: events.Writer) -> None:
        self._writer = writer
        self._pid = os.getpid()
        self._code: object = None
        self._exit, self._exit_at_once = sys.exit, os._exit

    def exit(self, code: Any = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self._code = code
        self._exit(code)

    def exit_at_once(self, status: int) -> None:
        self._code = status
        with contextlib.suppress(OSError):
            self.record()
        self._exit_at_once(status)

    def record(self) -> None:
        # Python leaves last_value behind when it has printed a traceback.
        if os.getpid() == self._pid and not self._code and not hasattr(sys, "last_value"):
            self._writer.emit("ended", pid=self._pid)


def announce(folder: str) -> None:
    """Record the start of this Python process, and its end unless another Python process started it."""
    pid = os.getpid()
    outermost = os.environ.setdefault(_PARENT_VARIABLE, str(pid)) == str(pid)
    writer = events.Writer(_path(folder))
    writer.emit("began", pid=pid, outermost=outermost, prefix=os.path.realpath(sys.prefix), python=sys.executable)
    if outermost:
        ending = _ExitRecorder(writer)
        vars(sys)["exit"] = ending.exit
        vars(os)["_exit"] = ending.exit_at_once
        atexit.register(ending.record)


def _events(folder: str, kind: str) -> List[Json]:
    history = events.History(_path(folder))
    history.update()
    return history.said(kind)


def interpreters(folder: str) -> Dict[str, str]:
    """Return each interpreter that ran, by the folder of its environment."""
    return {event["prefix"]: event["python"] for event in _events(folder, "began")}


def failures(folder: str) -> List[bool]:
    """Tell for each program whether it raised, was killed or exited with an error, in the order of their starts."""
    began = dict.fromkeys(event["pid"] for event in _events(folder, "began") if event["outermost"])
    gone = {pid for pid in began if procs.state(pid) is ProcessState.GONE}
    ended = {event["pid"] for event in _events(folder, "ended")}
    return [pid in gone - ended for pid in began]
