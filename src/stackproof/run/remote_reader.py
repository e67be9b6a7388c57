"""Reads a running job on another machine: the suites are sent there, and answer each step through a channel."""

import queue
import tempfile
import threading
import time
from contextlib import ExitStack
from typing import Any

from stackproof.errors import HarnessFault
from stackproof.run import messages
from stackproof.store import Json
from stackproof.transport import stream
from stackproof.transport.channel import Opener
from stackproof_suites.attach.jobs import Refusal
from stackproof_suites.attach.reader import Found
from stackproof_suites.attach.sighting import Sighting
from stackproof_suites.protocol import Evidence
from stackproof_suites.system import events, files

ANSWER_LIMIT_S = 120.0
END_LIMIT_S = 5.0
_ANY_PYTHON = """
for python in python3 python; do
  if $python -c 'import sys; sys.exit(sys.version_info < (3, 6))' 2>/dev/null; then exec $python "$@"; fi
done
echo "there is no Python 3.6 or later on its PATH"
"""
COMMAND = ["sh", "-c", _ANY_PYTHON, "sh", *stream.python_arguments("attach")]


class RemoteReader:
    def __init__(self, node: str, open_channel: Opener, cleanup: ExitStack) -> None:
        """Send the suites to a node. The channel must lead to COMMAND there."""
        self._node = node
        self._answers: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self._log = cleanup.enter_context(tempfile.NamedTemporaryFile("ab", buffering=0, prefix="stackproof-"))  # noqa: SIM115
        self._ended = threading.Event()
        self._pipe = stream.Pipe(open_channel(self._log), self._log, self._answers.put, self._ended)
        cleanup.callback(self._pipe.wait, END_LIMIT_S)
        cleanup.callback(self._pipe.end)
        self._pipe.write(stream.archive())

    def _ask(self, step: str, *arguments: object, takes_s: float = 0) -> Any:
        self._pipe.write(events.encode(step, arguments=arguments))
        limit = time.monotonic() + takes_s + ANSWER_LIMIT_S
        while self._answers.empty() and not self._ended.is_set() and time.monotonic() < limit:
            time.sleep(0.05)
        if self._answers.empty():
            output = " ".join(files.tail(self._log.name).split())[-400:]
            why = output or self._pipe.channel.trouble() or "it does not answer"
            raise HarnessFault(f"{self._node} cannot be read: {why}")
        answer = self._answers.get()
        if answer["kind"] == "refusal":
            raise Refusal(answer["value"])
        return answer["value"]

    def find(self, pid: int | None, slurm_job: str | None) -> Found:
        return messages.validate(Found, self._ask("find", pid, slurm_job))

    def look(self, seconds: int) -> list[Sighting]:
        return [messages.validate(Sighting, sighting) for sighting in self._ask("look", seconds, takes_s=seconds)]

    def evidence(self, first_rank: int) -> Evidence:
        return messages.validate(Evidence, self._ask("evidence", first_rank))

    def ras(self) -> str | None:
        report: str | None = self._ask("ras")
        return report
