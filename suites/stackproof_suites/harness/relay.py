"""Where no folder is shared with the host: carries messages between standard input and output and a local folder.

The supervisor uses that folder as it would a shared one. stackproof.transport.stream is the other end.
"""

import base64
import contextlib
import json
import os
import queue
import select
import shutil
import subprocess
import sys
import threading
import time
from typing import Any, Callable, Dict, Optional

from stackproof_suites.harness import node_links
from stackproof_suites.protocol import Json
from stackproof_suites.system import events, procs

MARK = b"stackproof:"  # sets a message apart from whatever else is printed
POLL_S = 0.01
CHUNK_BYTES = 1 << 20
FIRST_MESSAGE_LIMIT_S = 90.0


def open_output(exchange: str) -> int:
    """Make the named pipe that takes a watched command's output, and open it for `read_output`."""
    path = os.path.join(exchange, "output")
    os.mkfifo(path)
    os.chmod(path, 0o666)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def read_output(pipe: int) -> bytes:
    try:
        return os.read(pipe, CHUNK_BYTES)
    except BlockingIOError:
        return b""


def tell_host(kind: str, **fields: Any) -> None:
    sys.stdout.buffer.write(b"\n" + MARK + events.encode(kind, **fields))
    sys.stdout.buffer.flush()


class _Inbox:
    """The host's messages on standard input."""

    def __init__(self) -> None:
        self.messages: "queue.Queue[Json]" = queue.Queue()  # noqa: UP037 - Python 3.6 cannot subscript it
        self._pending = bytearray()

    def read(self, lease_s: Optional[float]) -> bool:
        """Wait for more, and tell whether the host is still there: its input is open, and it spoke within the lease."""
        data = os.read(0, CHUNK_BYTES) if select.select([0], [], [], lease_s)[0] else b""
        self._pending += data
        if b"\n" in data:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                self.messages.put(json.loads(line.decode()))
        return bool(data)

    def follow(self, lease_s: float, when_gone: Callable[[], None]) -> None:
        """Read until the host has gone. This needs its own thread, since a write to a cut link may block the relay."""
        try:
            while self.read(lease_s):
                pass
        finally:
            when_gone()


class Relay:
    def __init__(self, exchange: str, settings: Json, node: int) -> None:
        self._exchange = exchange
        self._node = node
        self._nodes = settings["nodes"]
        self._mailbox = events.mailbox(exchange, node)
        self._greeted = False
        self._jobs_received = 0
        self._replies: Dict[int, events.Tail] = {}  # by job, for those that this node leads
        self._meetings_due: Dict[int, str] = {}  # by job, until the other nodes have been told where to meet
        self._meetings_received: Dict[str, float] = {}  # the files that other leaders sent, and when
        self._output: Optional[int] = open_output(exchange) if settings.get("watch") else None
        os.makedirs(self._mailbox, exist_ok=True)
        events.publish(os.path.join(exchange, "settings.json"), dict(settings, lifeline="input"))

    def receive(self, message: Json) -> None:
        if message["kind"] == "beat":
            return
        if message["kind"] == "meeting":
            path = os.path.join(self._exchange, message["name"])
            events.publish(path, message["place"])
            self._meetings_received[path] = time.monotonic()
            return
        stem = os.path.join(self._mailbox, f"job-{self._jobs_received}")
        self._jobs_received += 1
        if message["answers"]:
            open(stem + ".out", "wb").close()
            self._replies[message["id"]] = events.Tail(stem + ".out")
            team = message["job"]["team"]
            if len(team["names"] or self._nodes) > 1:
                self._meetings_due[message["id"]] = team["meeting"]
        events.publish(stem + ".json", message["job"])

    def _forward_greeting(self) -> None:
        path = os.path.join(self._mailbox, "ready.json")
        if not self._greeted and os.path.exists(path):
            tell_host("ready", node=self._node, greeting=events.load(path))
            self._greeted = True

    def _forward_meetings(self) -> None:
        for job_id, name in list(self._meetings_due.items()):
            with contextlib.suppress(FileNotFoundError):
                tell_host("meeting", id=job_id, name=name, place=events.load(os.path.join(self._exchange, name)))
                del self._meetings_due[job_id]
        for path, received_t in list(self._meetings_received.items()):
            if time.monotonic() - received_t > node_links.MEET_LIMIT_S:
                os.unlink(path)
                del self._meetings_received[path]

    def _forward_output(self) -> None:
        data = b"" if self._output is None else read_output(self._output)
        if data:
            tell_host("output", data=base64.b64encode(data).decode())

    def forward(self) -> None:
        """Send the host whatever is new in the folder."""
        self._forward_greeting()
        self._forward_meetings()
        replies = [(job_id, json.loads(line)) for job_id, tail in self._replies.items() for line in tail.lines()]
        # Read after the replies and sent before them, so that a report never overtakes the output before it.
        self._forward_output()
        for job_id, reply in replies:
            tell_host("reply", id=job_id, reply=reply)
            if reply["kind"] == "over":
                os.unlink(self._replies.pop(job_id).path)
                self._meetings_due.pop(job_id, None)


def _serve(exchange: str) -> int:
    inbox = _Inbox()
    while inbox.messages.empty():
        if not inbox.read(FIRST_MESSAGE_LIMIT_S):
            return 0
    first = inbox.messages.get()
    relay = Relay(exchange, first["settings"], first["node"])
    command = [*procs.ENTRY, "supervise", exchange, exchange, "--node-index={}".format(first["node"])]
    # Leaving this block closes the reaper's input, which ends the stack, and waits for that.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sys.stderr) as reaper:

        def end() -> None:
            reaper.terminate()
            reaper.wait()
            shutil.rmtree(exchange, ignore_errors=True)
            os._exit(0)

        threading.Thread(target=inbox.follow, args=(first["lease_s"], end), daemon=True).start()
        # The folder goes once the host has, which may be in the middle of a round.
        with contextlib.suppress(FileNotFoundError):
            while reaper.poll() is None:
                with contextlib.suppress(queue.Empty):
                    relay.receive(inbox.messages.get(timeout=POLL_S))
                relay.forward()
            relay.forward()
    return reaper.returncode


def main(exchange: str) -> int:
    try:
        return _serve(exchange)
    except BrokenPipeError:
        return 0
    finally:
        shutil.rmtree(exchange, ignore_errors=True)
