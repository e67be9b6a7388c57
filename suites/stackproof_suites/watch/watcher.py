"""Follows the user's command on every node, and decides when it has stalled."""

import contextlib
import os
import re
import time
from typing import List, Optional

from stackproof_suites.evidence import calls, snapshot
from stackproof_suites.harness import node_links
from stackproof_suites.harness.node_links import Link
from stackproof_suites.protocol import (
    ENDING_LINE,
    PHASES,
    Evidence,
    Failure,
    Job,
    Outcome,
    Ready,
    Setup,
    Team,
    WatchJob,
    WatchNote,
    WatchReport,
    WorkloadRules,
    from_json,
    to_json,
)
from stackproof_suites.system import events, network, procs
from stackproof_suites.watch import peers, questions, step_log
from stackproof_suites.watch.node import POLL_S, Node, launch_variables
from stackproof_suites.watch.questions import Answer, Depth

BEAT_S = 10.0
STEADY_S = 1.0
ASK_EVERY_S = 5.0
AHEAD_OF_TIMEOUT_S = 60.0  # at most; the evidence is taken this long before torch would end the wait
# An exception, which a job may catch.
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms for (?:recv|send) operation|timed out in blocking wait")


class Watcher:
    def __init__(
        self, job: WatchJob, team: Team, links: List[Link], exchange: str, scratch: str, ras_port: int
    ) -> None:
        self._job = job
        self._names = [str(name) for name in team.names] if links else [""]
        self._out = events.Writer(os.path.join(exchange, "job-0.out"))
        self._relay = open(os.path.join(exchange, "output"), "wb")  # noqa: SIM115
        self._own_lines = peers.WholeLines(self._pass_on)
        self._node = Node(job, exchange, scratch, ras_port, self._own_lines.write if links else self._pass_on)
        self._peers = peers.Peers(links, self._pass_on)
        self._pulses = self._peers.pulses()  # this node's comes first, from the first step on
        self._began = self._beat_t = self._asked_t = self._node.began_t
        self._stalled_t: Optional[float] = None  # when a stall was reported that has not ended
        self._still_since_t = self._began  # when that stall began
        self._resumed_t: Optional[float] = None  # when every rank had moved again
        self._recovered_t = float("-inf")
        self._held: Optional[List[Answer]] = None  # taken ahead of torch's timeout
        self._held_t = float("-inf")
        self._overdue = False
        self._cut = False  # the time limit has ended the job
        self._polled_t = self._began

    @property
    def _called_t(self) -> float:
        return max(pulse.called_t for pulse in self._pulses)

    @property
    def _worked_t(self) -> float:
        return max(pulse.worked_t for pulse in self._pulses)

    @property
    def _still_s(self) -> float:
        return time.monotonic() - self._worked_t

    @property
    def _watchdog_fired(self) -> bool:
        return any(pulse.watchdog_t and pulse.watchdog_t > self._recovered_t for pulse in self._pulses)

    def _pass_on(self, data: bytes) -> None:
        self._relay.write(data)
        self._relay.flush()

    def _tell(self, text: str) -> None:
        self._pass_on(f"\n{text}\n".encode())

    def _beat(self) -> None:
        if time.monotonic() - self._beat_t > BEAT_S:
            self._beat_t = time.monotonic()
            self._out.emit("beat")

    def _ask(self, depth: Depth) -> List[Answer]:
        """Every node at once."""
        self._peers.tell("question", depth=depth)
        answers = [peers.answer(self._node, self._names[0], depth, self._beat), *self._peers.answers(self._beat)]
        self._pulses[1:] = self._peers.pulses()  # so that no report overtakes the output before it
        return answers

    def _ranks_wait(self) -> bool:
        return questions.ranks_wait(self._ask(Depth.COUNTS))

    def _report(self, answers: List[Answer], failure: Optional[Failure], notes: List[str]) -> None:
        evidence = failure.evidence if failure else questions.evidence(answers)
        observed = next((each.observed for each in answers if each.observed.torch), answers[0].observed)
        observed = observed._replace(hosts=len(answers))
        training = step_log.together([each.training for each in answers])
        training = training._replace(wall_s=round(self._polled_t - self._began, 3), cut=self._cut)
        refusal = next(filter(None, (each.refusal for each in answers)), None)
        report = WatchReport(len(evidence.ranks), observed, evidence.used_nccl, failure, notes, training, refusal)
        self._out.emit("launch", result=to_json(report))

    def _report_ok(self, *notes: str) -> None:
        self._report(self._ask(Depth.LEFT), None, list(notes))

    def _failure(self, outcome: Outcome, message: str, evidence: Evidence, after_s: float) -> Failure:
        phases = [rank.phase for rank in evidence.ranks if rank.outcome is not Outcome.OK]
        return Failure(outcome, min(phases, key=PHASES.index, default=None), message, round(after_s, 3), evidence)

    def _report_hang(self, message: str, since_t: float) -> None:
        self._still_since_t = since_t
        still_s = time.monotonic() - since_t
        # Once torch has begun to end the ranks, what was taken before says more.
        held = None if all(pulse.is_intact for pulse in self._pulses) else self._held
        now = self._ask(Depth.LEFT if held else Depth.NATIVE)
        # Not from the merged evidence, where most of a large job's ranks have lost their native frames.
        ranks = [rank for answer in held or now for rank in answer.evidence.ranks]
        ras = snapshot.ras_status(self._node.ras_port) if calls.ras_is_safe(ranks) else None
        evidence = questions.evidence(held or now)._replace(ras=ras, launcher_log=questions.output(now))
        self._report(now, self._failure(Outcome.HANG, message, evidence, still_s), [])
        self._stalled_t = time.monotonic()

    def _note(self, text: str, recovered: bool) -> None:
        """What became of the stall."""
        stalled_s = round((self._resumed_t or time.monotonic()) - self._still_since_t, 3)
        self._out.emit("launch", result=to_json(WatchNote(text, stalled_s if recovered else None)))

    def _report_end(self) -> None:
        place = next((place for place, pulse in enumerate(self._pulses) if pulse.code), 0)
        code = self._pulses[place].code or 0
        errors = [error for pulse in (self._pulses[place], *self._pulses) for error in pulse.errors]
        if self._stalled_t:
            went_on = "went on, and ended" if not (code or errors) else "ended"
            self._note(f"The stalled job {went_on} with status {code}.", recovered=not (code or errors))
            return
        if not (code or errors):
            self._report_ok()
            return
        answers = self._ask(Depth.LEFT)
        tail = answers[place].output
        if self._watchdog_fired or any(map(_TIMED_OUT.search, errors or [tail])):
            self._report_hang("torch's timeout ended the wait", self._called_t)
            return
        how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        where = f" on node {self._names[place]}" if self._names[place] else ""
        lines = [line for line in tail.splitlines() if re.search(r"\w", line)]
        message = ": ".join([f"the command {how}{where}", *(errors[:1] or lines[-1:])])
        if not code:
            message = "the command ended with status 0, but a rank failed: " + errors[0]
        outcome = Outcome.CRASH if code < 0 else Outcome.ERROR
        evidence = questions.evidence(answers)._replace(launcher_log=questions.output(answers))
        self._report(answers, self._failure(outcome, message[:600], evidence, time.monotonic() - self._began), [])

    def _hold_evidence(self) -> None:
        """torch's timeout ends the ranks, stacks and all. A wait that is nearly that long may still end well."""
        called_t = self._called_t
        if called_t > self._held_t:
            self._held = None
        timeout_s = min((pulse.timeout_s for pulse in self._pulses if pulse.timeout_s), default=None)
        if not timeout_s or called_t < self._held_t:
            return
        if time.monotonic() - called_t > timeout_s - min(timeout_s / 3, AHEAD_OF_TIMEOUT_S):
            self._held_t = time.monotonic()
            if self._ranks_wait():
                self._held = self._ask(Depth.STACKS)

    def _has_stalled(self) -> bool:
        """Output from elsewhere keeps a job alive only while no rank waits for another."""
        now = time.monotonic()
        if self._still_s <= self._job.stall_s:
            return False
        if self._overdue or now - max(pulse.printed_t for pulse in self._pulses) > self._job.stall_s:
            return True
        if now - self._asked_t < ASK_EVERY_S:
            return False
        self._asked_t = now
        return self._ranks_wait()

    def _look_for_a_stall(self) -> None:
        self._hold_evidence()
        if self._watchdog_fired:
            self._report_hang("torch's watchdog ended the wait", self._called_t)
        elif self._has_stalled():
            self._report_hang(f"no progress for {self._still_s:.0f} s", self._worked_t)

    def _look_for_a_recovery(self, stalled_t: float) -> None:
        """Every rank must make calls again, and go on doing so: a job that is being ended moves and prints, too."""
        if not all(pulse.all_moved_t and pulse.all_moved_t > stalled_t for pulse in self._pulses):
            self._resumed_t = None
        elif not self._resumed_t:
            self._resumed_t = time.monotonic()
        elif self._called_t > self._resumed_t + STEADY_S:
            self._note("The stalled job went on.", recovered=True)
            self._stalled_t = self._resumed_t = None
            self._recovered_t = time.monotonic()

    def _time_is_up(self) -> bool:
        """Whether --for ends the watch now. A job must move once more to be called healthy; otherwise it will stall."""
        if not self._job.for_s or time.monotonic() - self._began <= self._job.for_s:
            return False
        if self._stalled_t:
            return True
        if self._worked_t > self._began + self._job.for_s:
            self._cut = True
            self._report_ok(f"ended by --for after {time.monotonic() - self._began:.0f} s")
            return True
        if not self._overdue and self._still_s > min(BEAT_S, self._job.stall_s):
            self._overdue = True
            self._tell("--for is over, but the job is not moving. stackproof waits until it moves or stalls.")
        return False

    def run(self) -> None:
        """Follow the job until it ends, stalls or has run for long enough, and report which."""
        while True:
            self._pulses = [self._node.step(), *self._peers.pulses()]
            self._polled_t = time.monotonic()
            self._beat()
            if any(pulse.is_refused for pulse in self._pulses):
                self._report_ok()
                return
            # One node's failure ends the job, as one rank's ends torchrun.
            if all(pulse.is_over for pulse in self._pulses) or any(pulse.code for pulse in self._pulses):
                self._report_end()
                return
            if self._stalled_t:
                self._look_for_a_recovery(self._stalled_t)
            else:
                self._look_for_a_stall()
            if (self._stalled_t and self._job.kill) or self._time_is_up():
                return

    def end_the_job(self) -> None:
        if any(pulse.code is None for pulse in self._pulses):
            self._tell(ENDING_LINE)
        self._peers.tell("end")
        self._node.end()
        self._own_lines.close()
        self._peers.wait_for_the_end(self._beat)
        self._out.emit("over", code=0)


def _placed(job: WatchJob, team: Team, port: int) -> WatchJob:
    return job._replace(env={**launch_variables(team, port), **job.env})


def _lead(job: WatchJob, team: Team, exchange: str, scratch: str, ports: List[int]) -> None:
    links = node_links.lead(team, lambda: None) if len(team.names) > 1 else []
    for link in links:
        link.send("start", port=ports[1])
    watcher = Watcher(_placed(job, team, ports[1]), team, links, exchange, scratch, ports[0])
    watcher.run()
    watcher.end_the_job()


def _follow(job: WatchJob, team: Team, exchange: str, scratch: str, ports: List[int]) -> None:
    leader, shift_s = node_links.follow(team)
    job = _placed(job, team, leader.wait("start", lambda: None)["port"])
    output = peers.output_to(leader)
    node = Node(job, exchange, scratch, ports[0], output.write)
    peers.follow(node, str(team.names[team.node]), leader, shift_s, output)


def _for_this_python(job: WatchJob) -> WatchJob:
    """In a container's C locale, Python 3.6 passes only ASCII to the system, or else bytes that it has escaped."""

    def escaped(texts: List[str]) -> List[str]:
        return [os.fsdecode(text.encode("utf-8", "surrogateescape")) for text in texts]

    rules = job.workload
    if rules:
        rules = WorkloadRules(rules.protect, escaped(rules.mounts), escaped(rules.writable), escaped(rules.outputs))
    return job._replace(command=escaped(job.command), cwd=job.cwd and escaped([job.cwd])[0], workload=rules)


def serve(exchange: str, node: int, scratch: str, setup: Setup) -> int:
    cwd = os.getcwd()
    os.chdir(scratch)
    procs.adopt_orphans()
    mailbox = events.mailbox(exchange, node)
    events.publish(os.path.join(mailbox, "ready.json"), to_json(Ready()))
    path = os.path.join(mailbox, "job-0.json")
    while not os.path.exists(path):
        time.sleep(POLL_S)
    sent = from_json(Job, events.load(path))
    assert sent.watch
    job = _for_this_python(sent.watch)
    # Another machine may lack the host's folder, and have the job in its user's home.
    lacks_it = setup.nodes and not os.path.isdir(job.cwd or "")
    job = job._replace(cwd=cwd if lacks_it else job.cwd or cwd)
    team = sent.team.as_seen_from(exchange, setup)
    with contextlib.ExitStack() as holder:
        try:
            (_follow if node else _lead)(job, team, exchange, scratch, network.reserve(2, holder))
        except node_links.LostNode as error:
            print(error, flush=True)
            return 1
    # The host takes a node that ends before the leader's last word for one that was lost.
    while len(team.names) > 1:
        time.sleep(BEAT_S)
    return 0
