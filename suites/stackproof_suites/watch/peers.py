"""Both ends of a watched job's other nodes. They tell the first how they stand, and it alone decides."""

import base64
import time
from typing import Callable, List

from stackproof_suites.evidence import nodes
from stackproof_suites.harness.node_links import ANSWER_LIMIT_S, POLL_S, Heartbeat, Link, LostNode
from stackproof_suites.protocol import from_json, to_json
from stackproof_suites.system import files
from stackproof_suites.watch import questions
from stackproof_suites.watch.node import Node, Pulse
from stackproof_suites.watch.questions import Answer, Depth

LONGEST_LINE = 1 << 16


class WholeLines:
    """Keeps one node's output from landing in the middle of another's line."""

    def __init__(self, pass_on: Callable[[bytes], None]) -> None:
        self._pass_on = pass_on
        self._pending = b""

    def write(self, data: bytes) -> None:
        data = self._pending + data
        end = len(data) if len(data) > LONGEST_LINE else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._pending = data[end:]
        if end:
            self._pass_on(data[:end])

    def close(self) -> None:
        if self._pending:
            self.write(b"\n")


class Peers:
    """The leader's end. With no links, it does nothing."""

    def __init__(self, links: List[Link], pass_on: Callable[[bytes], None]) -> None:
        now = time.monotonic()
        self._links = links
        self._pass_on = pass_on
        self._pulses = {link.name: Pulse(now, now, now) for link in links}

    def tell(self, kind: str, **fields: object) -> None:
        for link in self._links:
            link.send(kind, **fields)

    def _listen(self, link: Link) -> None:
        for message in link.take("pulse"):
            self._pulses[link.name] = from_json(Pulse, message["pulse"])
        for message in link.take("output"):
            self._pass_on(base64.b64decode(message["data"]))

    def pulses(self) -> List[Pulse]:
        for link in self._links:
            self._listen(link)
        return list(self._pulses.values())

    def answers(self, heartbeat: Heartbeat) -> List[Answer]:
        return [from_json(Answer, link.wait("answer", heartbeat)["answer"]) for link in self._links]

    def wait_for_the_end(self, heartbeat: Heartbeat) -> None:
        limit = time.monotonic() + ANSWER_LIMIT_S
        for link in self._links:
            while not link.take("ended"):
                if time.monotonic() > limit:
                    raise LostNode(f"node {link.name} did not end its part of the job")
                self._listen(link)
                heartbeat()
                time.sleep(POLL_S)
            self._listen(link)
        self.tell("bye")


def output_to(leader: Link) -> WholeLines:
    return WholeLines(lambda data: leader.send("output", data=base64.b64encode(data).decode()))


def answer(node: Node, name: str, depth: Depth, heartbeat: Heartbeat) -> Answer:
    """Return what this node knows of the job."""
    reply = questions.ask(node.ranks, depth, node.py_spy, heartbeat)
    reply = reply._replace(evidence=nodes.on_node(reply.evidence, name or None), output=files.ending(node.tail))
    if depth in (Depth.LEFT, Depth.NATIVE):  # a report follows
        return reply._replace(training=node.training(heartbeat), refusal=node.refusal())
    return reply


def follow(node: Node, name: str, leader: Link, shift_s: float, output: WholeLines) -> None:
    """Run this node's part of the job, until the leader ends it."""
    while not leader.take("end"):
        leader.send("pulse", pulse=to_json(node.step().shifted(shift_s)))
        for message in leader.take("question"):
            reply = answer(node, name, Depth(message["depth"]), lambda: None)
            leader.send("answer", answer=to_json(reply.shifted(shift_s)))
    node.end()
    output.close()
    leader.send("ended")
    leader.wait("bye", lambda: None)
