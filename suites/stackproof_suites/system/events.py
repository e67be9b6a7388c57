"""The record that a rank leaves as it goes, and the reader that follows it from outside."""

import json
import os
import time
from typing import Any, Dict, List, NamedTuple, Optional

from stackproof_suites.protocol import GroupProgress, Json, Phase, Timeline

TIMELINE_MARKS = 50
FLOOD_BYTES = 1 << 16


def encode(kind: str, **fields: Any) -> bytes:
    return (json.dumps(dict(fields, kind=kind)) + "\n").encode()


def publish(path: str, document: Json) -> None:
    """Write a whole file at once, so that a reader never sees half of it."""
    with open(path + ".part", "w", encoding="utf-8") as stream:
        json.dump(document, stream)
    os.chmod(path + ".part", 0o644)
    os.rename(path + ".part", path)


def exists(path: str) -> bool:
    """Tell whether a file exists by listing its folder, because NFS remembers that a name was not there."""
    try:
        return os.path.basename(path) in os.listdir(os.path.dirname(path))
    except FileNotFoundError:
        return False


def mailbox(exchange: str, node: int) -> str:
    """Return the folder through which the host talks to one node's supervisor."""
    return os.path.join(exchange, f"node-{node}") if node else exchange


def load(path: str) -> Json:
    with open(path, encoding="utf-8") as stream:
        document: Json = json.load(stream)
    return document


class Writer:
    """An unbuffered writer, so that an event survives whatever happens to the process next."""

    def __init__(self, path: str, shared: bool = False) -> None:
        """Open the file. A `shared` file is read on another host, which sees only what has been synced."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        if shared:
            flags |= os.O_DSYNC
        self.fd = os.open(path, flags, 0o644)

    def emit(self, kind: str, **fields: Any) -> None:
        os.write(self.fd, encode(kind, t=time.monotonic(), **fields))


class Tail:
    """The complete lines that a file has gained since the last read."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._offset = 0

    def last_lines(self) -> List[str]:
        """Return only the end of what is new, since a rank may flood its log."""
        try:
            size = os.path.getsize(self.path)
        except FileNotFoundError:
            return []
        if self._offset > size:  # the log has been trimmed
            self._offset = 0
        self._offset = max(self._offset, size - FLOOD_BYTES)
        return self.lines(FLOOD_BYTES)

    def lines(self, most: int = -1) -> List[str]:
        try:
            with open(self.path, "rb") as stream:
                stream.seek(self._offset)
                data = stream.read(most)
        except FileNotFoundError:
            return []
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return data.decode(errors="replace").split("\n")[:-1]


class Error(NamedTuple):
    t: float
    message: str


class History:
    """What one rank has said so far."""

    def __init__(self, path: str) -> None:
        self._tail = Tail(path)
        self.pid: Optional[int] = None
        self.last_t = time.monotonic()
        self.phase = Phase.IMPORT
        self.marks = [(Phase.IMPORT, self.last_t)]
        self.expect_s = 0.0  # how long its present step should take
        self.groups: Dict[str, GroupProgress] = {}
        self.check: Optional[str] = None
        self.ended: List[str] = []  # the checks that it has been through
        self.error: Optional[Error] = None
        self.excused = False
        self.finished = False
        self._others: Dict[str, List[Json]] = {}

    def update(self) -> bool:
        """Read the new events, and tell whether there were any."""
        lines = self._tail.lines()
        for line in lines:
            self._apply(json.loads(line))
        return bool(lines)

    def said(self, kind: str) -> List[Json]:
        """Return the events of a kind that does not change the rank's state, each with the check that was running."""
        return self._others.get(kind, [])

    def timeline(self, began_t: float) -> Timeline:
        marks = [(phase, round(t - began_t, 4)) for phase, t in self.marks[-TIMELINE_MARKS:]]
        return Timeline(marks, round(self.last_t - began_t, 4), round(time.monotonic() - began_t, 4))

    def _apply(self, event: Json) -> None:
        kind = event["kind"]
        if kind == "error":  # no progress, so the time stays
            self.error = Error(event["t"], event["message"])
            return
        self.last_t = event.get("t", self.last_t)
        if kind in ("group", "entered", "queued", "done"):
            self._count(kind, event)
        elif kind == "hello":
            self._begin(event["pid"])
        elif kind == "expect":
            self.expect_s = event["seconds"]
        elif kind == "phase":
            self.phase = Phase(event["name"])
            self.marks.append((self.phase, self.last_t))
        elif kind == "begin":
            self.check = event["check"]
        elif kind == "end":
            self.ended.append(event["check"])
        elif kind == "excused":
            self.excused = True
        elif kind == "finished":
            self.finished = True
        else:
            self._others.setdefault(kind, []).append(dict(event, check=self.check))

    def _begin(self, pid: int) -> None:
        if self.pid:  # a launcher has started the rank again
            self.excused = False
            self.expect_s = 0.0
            self.groups = {}
            self.phase = Phase.IMPORT
            self.marks.append((self.phase, self.last_t))
        self.pid = pid

    def _count(self, kind: str, event: Json) -> None:
        name = event["group"]
        if kind == "group":
            self.groups[name] = GroupProgress(event["members"])
        elif kind == "entered":
            self.groups[name] = self.groups[name]._replace(entered=event["count"], op=event["op"])
            self.expect_s = event["expect_s"]
        elif kind == "queued":
            self.groups[name] = self.groups[name]._replace(queued=event["count"])
        else:
            self.groups[name] = self.groups[name]._replace(done=event["count"])
