"""Both ends of a launch's ranks on other nodes. A follower relays their files, with times on the leader's clock."""

import json
import shutil
import signal
import time
from typing import Dict, List, Optional

from stackproof_suites.api.registry import Json
from stackproof_suites.evidence import snapshot
from stackproof_suites.harness import events, node_links
from stackproof_suites.harness.local_ranks import LocalRanks
from stackproof_suites.harness.node_links import Beat, Link

# Ranks order themselves by signals as they start, so that is when relaying must be quick.
EAGER_FOR_S = 1.0
EAGER_POLL_S = 0.004
POLL_S = 0.04
LOOKUP_POLL_S = 0.3


def pause(began: float) -> None:
    signal.sigtimedwait([signal.SIGCHLD], EAGER_POLL_S if time.monotonic() - began < EAGER_FOR_S else POLL_S)


class Peers:
    """The leader's end. With no links, it does nothing."""

    def __init__(self, links: List[Link], local: LocalRanks) -> None:
        self._links = links
        self._local = local
        self._states: Dict[str, Json] = {link.name: {} for link in links}

    def start(self, ports: List[int]) -> None:
        for link in self._links:
            link.send("start", request=self._local.request, ports=ports)

    def catch_up(self) -> None:
        members = self._local.everyone
        for link in self._links:
            for news in link.take("news"):
                for index, suffix, text in news["files"]:
                    with open(members[index].stem + suffix, "a", encoding="utf-8") as stream:
                        stream.write(text)
                    snapshot.trim(members[index].stem + ".log")
                for index, code in news["state"]["ended"]:
                    members[index].code, members[index].gone = code, True
                for name in news["signals"]:
                    self._local.signal(name)
                self._states[link.name] = news["state"]
        names = self._local.new_signals() if self._links else []
        for link in self._links if names else ():
            link.send("signals", names=names)

    @property
    def looking_up(self) -> bool:
        return any(state.get("looking_up") for state in self._states.values())

    @property
    def starter_codes(self) -> List[Optional[int]]:
        return [state.get("starter_code") for state in self._states.values()]

    def ask(self, kind: str, **fields: object) -> None:
        for link in self._links:
            link.send(kind, **fields)

    def answers(self, kind: str, beat: Beat) -> List[Json]:
        answers = [link.wait(kind, beat) for link in self._links]
        for link in self._links if kind == "ended" else ():
            link.take("news")  # what was still on its way belongs to no later launch
        return answers


def _shifted(line: str, shift_s: float) -> str:
    event = json.loads(line)
    return json.dumps(dict(event, t=event["t"] + shift_s) if "t" in event else event)


def _serve(link: Link, local: LocalRanks, ports: List[int], shift_s: float) -> None:
    tails = {(m.index, suffix): events.Tail(m.stem + suffix) for m in local.members for suffix in (".events", ".log")}
    began = asked = time.monotonic()
    state: Json = {"looking_up": False}
    while not link.take("end"):
        pause(began)
        local.reap()
        for member in local.members:
            member.update()
        before, state = state, dict(state, starter_code=local.starter_code)
        state["ended"] = [[member.index, member.code] for member in local.members if member.ended_t]
        if time.monotonic() - asked > LOOKUP_POLL_S:
            asked, state["looking_up"] = time.monotonic(), local.looking_up()
        files = []
        for (index, suffix), tail in tails.items():
            lines = [_shifted(line, shift_s) for line in tail.lines()] if suffix == ".events" else tail.last_lines()
            files += [[index, suffix, "".join(line + "\n" for line in lines)]] if lines else []
        signals = local.new_signals()
        if files or signals or state != before:
            link.send("news", files=files, signals=signals, state=state)
        for name in (name for message in link.take("signals") for name in message["names"]):
            local.signal(name)
        for message in link.take("collect"):
            found = local.evidence(message["hung"], ports, lambda: None)
            for rank in found["ranks"]:
                rank["failed_t"] = rank["failed_t"] and rank["failed_t"] + shift_s
            link.send("evidence", **found)
    link.take("signals")


def follow(job: Json) -> int:
    """Run this node's part of each launch, until the leader has no more."""
    met = node_links.follow(job["team"])
    link: Link = met["link"]
    while True:
        order = link.wait("start", lambda: None)
        if not order["request"]:
            return 0
        local = LocalRanks(job, order["request"])
        try:
            local.start(order["ports"])
            _serve(link, local, order["ports"], met["shift_s"])
        finally:
            survivors = local.end()
            shutil.rmtree(local.folder, ignore_errors=True)
        link.send("ended", survivors=survivors)
