"""A transport through the standard input and output of one program per node, such as one behind ssh.

The program is a stack's Python with PYTHON_ARGUMENTS. That receives the suites, and starts their relay.
"""

import base64
import contextlib
import functools
import io
import itertools
import json
import queue
import resource
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from stackproof.store import Json
from stackproof.transport import payload
from stackproof.transport.channel import AT_ONCE, Channel, Opener
from stackproof_suites.harness import relay
from stackproof_suites.protocol import Setup, to_json
from stackproof_suites.system import events, files
from stackproof_suites.system.procs import KILL_LIMIT_S

# A cut link closes nothing. So the host speaks this often, and a stack that hears nothing for a lease ends itself.
BEAT_S = 1.0
LEASE_S = 10.0
# It reads no further than the archive, since the rest of the input is for the relay.
_BOOTSTRAP = f"""
import io, os, select, sys, tarfile, tempfile
def read(size):
    data = b""
    while len(data) < size:
        data += select.select([0], [], [], 90)[0] and os.read(0, size - len(data)) or sys.exit("the host has gone")
    return data
archive = tarfile.open(fileobj=io.BytesIO(read(int(read(16)))))
archive.extraction_filter = getattr(tarfile, "data_filter", None)
folder = tempfile.mkdtemp(prefix="stackproof-")
archive.extractall(folder)
os.execv(sys.executable, [sys.executable, os.path.join(folder, "{payload.ENTRY}"), sys.argv[1], folder])
"""
OPEN_FILES = 65536


def python_arguments(role: str) -> tuple[str, ...]:
    """Return the arguments that make a Python read the suites from its input, and take this role in them."""
    return "-c", _BOOTSTRAP, role


PYTHON_ARGUMENTS = python_arguments("relay")


def allow_many_channels() -> None:
    """Raise the limit on open files, which is usually 1024. Each channel takes a few."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


@functools.cache
def archive() -> bytes:
    """Return the suites as a tar file, after its size. This is the first thing that the bootstrap reads."""
    data = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=data, mode="w:gz", compresslevel=1) as tar:
        payload.copy_to(Path(folder))
        for path in Path(folder).iterdir():
            tar.add(path, path.name)
    return b"%16d" % len(data.getvalue()) + data.getvalue()


class Pipe:
    """One node's channel. Threads write and read, so that a node which is stuck never blocks the host."""

    def __init__(
        self, channel: Channel, log: IO[bytes], deliver: Callable[[Json], None], ended: threading.Event
    ) -> None:
        """Start the threads. `ended` is set after the node's last message."""
        self.channel = channel
        self._ended = ended
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=(channel.stdout, log, deliver), daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, args=(channel.stdin,), daemon=True).start()

    def _write(self, stdin: IO[bytes]) -> None:
        with contextlib.suppress(OSError), stdin:
            for data in iter(self._outbox.get, b""):
                stdin.write(data)
                stdin.flush()

    def _read(self, stdout: IO[bytes], log: IO[bytes], deliver: Callable[[Json], None]) -> None:
        with ExitStack() as after, contextlib.suppress(OSError), stdout:
            after.callback(self._ended.set)
            for line in stdout:
                # An entrypoint or a login may print a banner, and a lost connection leaves half a line.
                if line.startswith(relay.MARK) and line.endswith(b"\n"):
                    deliver(json.loads(line[len(relay.MARK) :]))
                elif line.strip():
                    log.write(line)

    def write(self, data: bytes) -> None:
        self._outbox.put(data)

    def end(self) -> None:
        """Close the channel's input, which tells the stack to end."""
        self._outbox.put(b"")

    def wait(self, limit_s: float) -> None:
        self.channel.wait(limit_s)
        self._reader.join(1)


class _ReplyQueue:
    def __init__(self, followers: Sequence[int], close: Callable[[], object]) -> None:
        self.followers = followers
        self.messages: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self._close = close

    def read(self) -> list[Json]:
        return [self.messages.get() for _ in range(self.messages.qsize())]

    def close(self) -> None:
        self._close()


class Stream:
    def __init__(self, openers: Sequence[Opener], setup: Setup, cleanup: ExitStack, lease_s: float = LEASE_S) -> None:
        """Open one channel for each node, in the order of the nodes. `cleanup` ends them."""
        self._greetings: dict[int, Json] = {}
        self._jobs: dict[int, _ReplyQueue] = {}
        self._job_ids = itertools.count()
        # While a chunk is unread the watched command waits, as on any full pipe, and no reply overtakes it by much.
        self._output: queue.Queue[bytes] = queue.Queue(maxsize=1)
        self._closing = threading.Event()
        self._any_ended = threading.Event()
        self._pipes: dict[int, Pipe] = {}
        self._last_log = ""
        self._log = cleanup.enter_context(tempfile.NamedTemporaryFile("ab", buffering=0, prefix="stackproof-"))  # noqa: SIM115
        cleanup.callback(self._keep_log)
        cleanup.callback(self._close)
        allow_many_channels()
        suites, settings = archive(), to_json(setup)

        def open_pipe(node: int) -> None:
            pipe = Pipe(openers[node](self._log), self._log, self._deliver, self._any_ended)
            pipe.write(suites)
            pipe.write(events.encode("settings", settings=settings, node=node, lease_s=lease_s))
            self._pipes[node] = pipe

        threading.Thread(target=self._beat, daemon=True).start()
        with ThreadPoolExecutor(AT_ONCE) as threads:
            list(threads.map(open_pipe, range(len(openers))))

    def _beat(self) -> None:
        beat = events.encode("beat")
        while not self._closing.wait(BEAT_S):
            for pipe in list(self._pipes.values()):
                pipe.write(beat)

    def _close(self) -> None:
        self._closing.set()
        for pipe in self._pipes.values():
            pipe.end()
        limit = time.monotonic() + KILL_LIMIT_S + 10
        for pipe in self._pipes.values():
            pipe.wait(max(limit - time.monotonic(), 0))

    def _keep_log(self) -> None:
        self._last_log = self.log()

    def _pass_on(self, output: bytes) -> None:
        """Queue a watched command's output. Drop it when closing, or a node that waits to send it could not end."""
        while not self._closing.is_set():
            with contextlib.suppress(queue.Full):
                return self._output.put(output, timeout=0.1)

    def _deliver(self, message: Json) -> None:
        kind = message["kind"]
        if kind == "ready":
            self._greetings[message["node"]] = message["greeting"]
        elif kind == "reply":
            self._jobs[message["id"]].messages.put(message["reply"])
        elif kind == "output":
            self._pass_on(base64.b64decode(message["data"]))
        elif kind == "meeting":
            for node in self._jobs[message["id"]].followers:
                self._pipes[node].write(events.encode("meeting", name=message["name"], place=message["place"]))

    def alive(self) -> bool:
        return not self._any_ended.is_set()

    def greeting(self, node: int) -> Json | None:
        return self._greetings.get(node)

    def send(self, jobs: Mapping[int, Json]) -> _ReplyQueue:
        job_id = next(self._job_ids)
        leader, *followers = jobs
        replies = _ReplyQueue(followers, lambda: self._jobs.pop(job_id))
        self._jobs[job_id] = replies
        for node, job in jobs.items():
            self._pipes[node].write(events.encode("job", id=job_id, job=job, answers=node == leader))
        return replies

    def read_output(self) -> bytes:
        return b"" if self._output.empty() else self._output.get()

    def log(self) -> str:
        return self._last_log or files.tail(self._log.name)

    def trouble(self) -> str | None:
        return next(filter(None, (pipe.channel.trouble() for pipe in self._pipes.values())), None)
