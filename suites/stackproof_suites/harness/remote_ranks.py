"""Both ends of a launch's ranks on other nodes. A follower relays their files, with times on the leader's clock."""

import json
import shutil
import signal
import time
from typing import Dict, List, NamedTuple, Optional, Tuple

from stackproof_suites.evidence import nodes
from stackproof_suites.harness.local_ranks import LocalRanks
from stackproof_suites.harness.node_links import Heartbeat, Link
from stackproof_suites.protocol import Batch, Context, Evidence, Json, LaunchRequest, from_json, to_json
from stackproof_suites.system import events, files

# Ranks order themselves by signals as they start, so that is when relaying must be quick.
EAGER_FOR_S = 1.0
EAGER_POLL_S = 0.004
POLL_S = 0.04
LOOKUP_POLL_S = 0.3


class NodeState(NamedTuple):
    ended: List[Tuple[int, Optional[int]]]  # each rank's slot and exit code
    launcher_code: Optional[int] = None
    looking_up: bool = False


class News(NamedTuple):
    """What has happened on a follower since it last spoke."""

    appended: List[Tuple[int, str, str]]  # a slot, the suffix of one of its files, and the new text
    signals: List[str]
    state: NodeState


def pause(began: float) -> None:
    eager = time.monotonic() - began < EAGER_FOR_S
    signal.sigtimedwait([signal.SIGCHLD], EAGER_POLL_S if eager else POLL_S)


class Peers:
    """The leader's end. With no links, it does nothing."""

    def __init__(self, links: List[Link], local: LocalRanks) -> None:
        self._links = links
        self._local = local
        self._states = {link.name: NodeState([]) for link in links}

    def start(self, ports: List[int]) -> None:
        self.ask("start", request=to_json(self._local.request), ports=ports)

    def _apply(self, news: News) -> None:
        ranks = self._local.everyone
        for index, suffix, text in news.appended:
            with open(ranks[index].stem + suffix, "a", encoding="utf-8") as stream:
                stream.write(text)
            files.trim(ranks[index].stem + ".log")
        for index, code in news.state.ended:
            ranks[index].code = code
            ranks[index].gone = True
        for name in news.signals:
            self._local.signal(name)

    def catch_up(self) -> None:
        """Take in the followers' news, and pass every new signal on to all of them."""
        if not self._links:
            return
        for link in self._links:
            for message in link.take("news"):
                news = from_json(News, message["news"])
                self._apply(news)
                self._states[link.name] = news.state
        names = self._local.new_signals()
        if names:
            self.ask("signals", names=names)

    @property
    def looking_up(self) -> bool:
        return any(state.looking_up for state in self._states.values())

    @property
    def launcher_codes(self) -> List[Optional[int]]:
        return [state.launcher_code for state in self._states.values()]

    def ask(self, kind: str, **fields: object) -> None:
        for link in self._links:
            link.send(kind, **fields)

    def evidence(self, heartbeat: Heartbeat) -> List[Evidence]:
        return [from_json(Evidence, link.wait("evidence", heartbeat)["evidence"]) for link in self._links]

    def survivors(self, heartbeat: Heartbeat) -> List[int]:
        """Wait until every follower has ended its ranks, and return the processes that would not die."""
        pids = []
        for link in self._links:
            pids += link.wait("ended", heartbeat)["survivors"]
            link.take("news")  # what was still on its way belongs to no later launch
        return pids


class Follower:
    """A following node's end, for one launch."""

    def __init__(self, link: Link, local: LocalRanks, shift_s: float) -> None:
        self._link = link
        self._local = local
        self._shift_s = shift_s  # from this node's clock to the leader's
        self._events = {rank.index: events.Tail(rank.stem + ".events") for rank in local.here}
        self._logs: Dict[int, events.Tail] = {rank.index: events.Tail(rank.stem + ".log") for rank in local.here}
        self._state = NodeState([])
        self._looked_t = time.monotonic()

    def serve(self) -> None:
        began = time.monotonic()
        while not self._link.take("end"):
            pause(began)
            self._send_news()
            for message in self._link.take("signals"):
                for name in message["names"]:
                    self._local.signal(name)
            for message in self._link.take("collect"):
                self._link.send("evidence", evidence=to_json(self._evidence(message["hung"])))
        self._link.take("signals")

    def _present_state(self) -> NodeState:
        self._local.reap()
        for rank in self._local.here:
            rank.update()
        looking_up = self._state.looking_up
        if time.monotonic() - self._looked_t > LOOKUP_POLL_S:
            self._looked_t = time.monotonic()
            looking_up = self._local.looking_up()
        ended = [(rank.index, rank.code) for rank in self._local.here if rank.ended_t]
        return NodeState(ended, self._local.launcher_code, looking_up)

    def _shifted(self, line: str) -> str:
        event: Json = json.loads(line)
        if "t" in event:
            event["t"] += self._shift_s
        return json.dumps(event)

    def _send_news(self) -> None:
        # The state is read first, so that a rank's last words are never sent after its end.
        state = self._present_state()
        appended = []
        for index, tail in self._events.items():
            new_lines = {
                ".events": [self._shifted(line) for line in tail.lines()],
                ".log": self._logs[index].last_lines(),
            }
            for suffix, lines in new_lines.items():
                if lines:
                    appended.append((index, suffix, "\n".join(lines) + "\n"))
        signals = self._local.new_signals()
        if appended or signals or state != self._state:
            self._link.send("news", news=to_json(News(appended, signals, state)))
        self._state = state

    def _evidence(self, hung: bool) -> Evidence:
        return nodes.shifted(self._local.evidence(hung, lambda: None), self._shift_s)


def follow(batch: Batch, context: Context, link: Link, shift_s: float) -> None:
    """Run this node's part of each launch, until the leader has no more."""
    while True:
        order = link.wait("start", lambda: None)
        if not order["request"]:
            return
        local = LocalRanks(batch, context, from_json(LaunchRequest, order["request"]))
        try:
            local.start(order["ports"])
            Follower(link, local, shift_s).serve()
        finally:
            survivors = local.end()
            shutil.rmtree(local.folder, ignore_errors=True)
        link.send("ended", survivors=survivors)
