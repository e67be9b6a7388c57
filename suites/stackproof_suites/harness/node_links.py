"""The connections between the processes that run one batch on several nodes. The first node leads."""

import hmac
import json
import os
import socket
import time
from typing import Any, Callable, Dict, List, Tuple

from stackproof_suites.protocol import Json, Team
from stackproof_suites.system import events

MEET_LIMIT_S = 80.0
ANSWER_LIMIT_S = 80.0
GREETING_LIMIT_S = 5.0
POLL_S = 0.002
Heartbeat = Callable[[], None]  # called while waiting, to show the host that this supervisor is alive


class LostNode(Exception):
    """A node stopped answering. That says nothing about the stack, so the batch ends and no trial is recorded."""


class Link:
    """A connection that carries lines of JSON, which can be read without waiting."""

    def __init__(self, connection: socket.socket, name: str) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(None)
        self.connection = connection
        self.name = name
        self._pending = b""
        self._inbox: List[Json] = []

    def send(self, kind: str, **fields: Any) -> None:
        try:
            self.connection.sendall(events.encode(kind, **fields))
        except OSError as error:
            raise LostNode(f"node {self.name} was lost: {error}") from None

    def take(self, kind: str) -> List[Json]:
        """Remove and return the messages of this kind that have arrived."""
        closed = False
        try:
            while not closed:
                data = self.connection.recv(1 << 20, socket.MSG_DONTWAIT)
                self._pending += data
                closed = not data
        except OSError as error:
            closed = not isinstance(error, BlockingIOError)
        *lines, self._pending = self._pending.split(b"\n")
        self._inbox += [json.loads(line.decode()) for line in lines]
        wanted = [message for message in self._inbox if message["kind"] == kind]
        self._inbox = [message for message in self._inbox if message["kind"] != kind]
        if closed and not wanted and not self._inbox:
            raise LostNode(f"node {self.name} was lost")
        return wanted

    def wait(self, kind: str, heartbeat: Heartbeat, limit_s: float = ANSWER_LIMIT_S) -> Json:
        limit = time.monotonic() + limit_s
        while time.monotonic() < limit:
            messages = self.take(kind)
            if messages:
                return messages[0]
            heartbeat()
            time.sleep(POLL_S)
        raise LostNode(f"node {self.name} did not answer for {limit_s:.0f} s")


def _greeted(connection: socket.socket, token: str, heartbeat: Heartbeat) -> Json:
    link = Link(connection, "unknown")
    try:
        hello = link.wait("hello", heartbeat, GREETING_LIMIT_S)
        if hmac.compare_digest(str(hello["token"]), token):
            return dict(hello, link=link)
    except (LostNode, ValueError, KeyError, TypeError):
        pass  # a port scanner, or some other stranger
    connection.close()
    return {}


def lead(team: Team, heartbeat: Heartbeat) -> List[Link]:
    """Wait for the other nodes, and return a link to each, in the order of the nodes."""
    names = [str(name) for name in team.names]
    links: Dict[int, Link] = {}
    with socket.socket(socket.AF_INET6 if ":" in team.address else socket.AF_INET) as server:
        server.bind(("", 0))
        server.listen(len(names))
        server.settimeout(0.5)
        events.publish(team.meeting, {"port": server.getsockname()[1]})
        limit = time.monotonic() + MEET_LIMIT_S
        while len(links) + 1 < len(names):
            heartbeat()
            try:
                hello = _greeted(server.accept()[0], team.token, heartbeat)
            except socket.timeout:
                hello = {}
            if hello:
                link = links[hello["node"]] = hello["link"]
                link.name = names[hello["node"]]
                link.send("welcome")
                link.wait("ping", heartbeat)
                link.send("pong", t=time.monotonic())
            elif time.monotonic() > limit:
                absent = [name for node, name in enumerate(names) if node and node not in links]
                raise LostNode("{} did not reach {} at {}".format(", ".join(absent), names[0], team.address))
    os.unlink(team.meeting)
    return [links[node] for node in sorted(links)]


def follow(team: Team) -> Tuple[Link, float]:
    """Return a link to the leader, and what to add to this node's clock to get the leader's."""
    limit = time.monotonic() + MEET_LIMIT_S
    while not events.exists(team.meeting):
        if time.monotonic() > limit:
            raise LostNode(f"node {team.names[0]} did not start the job")
        time.sleep(0.01)
    address = (team.address, events.load(team.meeting)["port"])
    link = Link(socket.create_connection(address, timeout=MEET_LIMIT_S), str(team.names[0]))
    link.send("hello", node=team.node, token=team.token)
    link.wait("welcome", lambda: None)
    asked_t = time.monotonic()
    link.send("ping")
    leader_t = link.wait("pong", lambda: None)["t"]
    return link, leader_t - (asked_t + time.monotonic()) / 2
