"""Follows the user's command on every node, and decides when it has stalled."""

import contextlib
import os
import re
import time
from typing import List, NamedTuple, Optional

from stackproof_suites.evidence import ras
from stackproof_suites.harness import node_links
from stackproof_suites.harness.node_links import Link
from stackproof_suites.protocol import (
    ENDING_LINE,
    PHASES,
    Evidence,
    Failure,
    Job,
    Observed,
    Outcome,
    Ready,
    Setup,
    Team,
    WatchJob,
    WatchNote,
    WatchReport,
    from_json,
    to_json,
)
from stackproof_suites.system import events, network, procs
from stackproof_suites.watch import peers, questions, step_log
from stackproof_suites.watch.node import POLL_S, Node, Pulse, launch_variables
from stackproof_suites.watch.questions import Answer, Depth

BEAT_S = 10.0
STEADY_S = 1.0  # a job has recovered once it has made calls for this long
MESSAGE_CHARACTERS = 600
ASK_EVERY_S = 5.0
AHEAD_OF_TIMEOUT_S = 60.0  # at most; the evidence is taken this long before torch would end the wait
# An exception, which a job may catch.
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms for (?:recv|send) operation|timed out in blocking wait")


def _failure(outcome: Outcome, message: str, evidence: Evidence, after_s: float) -> Failure:
    phases = [rank.phase for rank in evidence.ranks if rank.outcome is not Outcome.OK]
    return Failure(outcome, min(phases, key=PHASES.index, default=None), message, round(after_s, 3), evidence)


def _observed(answers: List[Answer]) -> Observed:
    """Return what the first node that has loaded torch says of the stack."""
    with_torch = [answer for answer in answers if answer.observed.torch]
    return (with_torch or answers)[0].observed._replace(hosts=len(answers))


class _CommandEnd(NamedTuple):
    """How the command ended."""

    node: int  # the first on which the command failed, or else 0
    code: int
    errors: List[str]  # what the ranks raised, with the errors of that node first

    @property
    def failed(self) -> bool:
        return bool(self.code or self.errors)

    def message(self, node_name: str, output: str) -> str:
        """Say how the command failed. The last line of `output` stands in for an error that no rank recorded."""
        if self.code == 0:
            return "the command ended with status 0, but a rank failed: " + self.errors[0]
        how = f"was killed by signal {-self.code}" if self.code < 0 else f"ended with status {self.code}"
        where = f" on node {node_name}" if node_name else ""
        lines = [line for line in output.splitlines() if re.search(r"\w", line)]
        reasons = self.errors[:1] or lines[-1:]
        return ": ".join([f"the command {how}{where}", *reasons])


def _command_end(pulses: List[Pulse]) -> _CommandEnd:
    failed_nodes = [node for node, pulse in enumerate(pulses) if pulse.code]
    node = failed_nodes[0] if failed_nodes else 0
    errors = [error for pulse in (pulses[node], *pulses) for error in pulse.errors]
    return _CommandEnd(node, pulses[node].code or 0, errors)


class Watcher:
    """The first node's view of the whole job. It alone decides, and answers the host."""

    def __init__(
        self, job: WatchJob, team: Team, links: List[Link], exchange: str, scratch: str, ras_port: int
    ) -> None:
        self._job = job
        self._names = [str(name) for name in team.names] if links else [""]
        self._out = events.Writer(os.path.join(exchange, "job-0.out"))
        self._relay = open(os.path.join(exchange, "output"), "wb")  # noqa: SIM115
        self._own_lines = peers.WholeLines(self._pass_on)
        self._beat_t = time.monotonic()
        pass_on = self._own_lines.write if links else self._pass_on
        self._node = Node(job, exchange, scratch, ras_port, pass_on, self._beat)
        self._peers = peers.Peers(links, self._pass_on)
        self._pulses = self._peers.pulses()  # this node's comes first, from the first step on
        self._began = self._asked_t = self._node.began_t
        self._stalled_t: Optional[float] = None  # when a stall was reported that has not ended
        self._still_since_t = self._began  # when that stall began
        self._resumed_t: Optional[float] = None  # when every rank had moved again
        self._recovered_t = float("-inf")
        self._held: Optional[List[Answer]] = None  # taken ahead of torch's timeout
        self._held_t = float("-inf")
        self._overdue = False  # the time limit has passed, and the job is not moving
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
        """Ask every node at once."""
        self._peers.tell("question", depth=depth)
        answers = [peers.answer(self._node, self._names[0], depth, self._beat), *self._peers.answers(self._beat)]
        self._pulses[1:] = self._peers.pulses()  # so that no report overtakes the output before it
        return answers

    def _ranks_wait(self) -> bool:
        return questions.ranks_wait(self._ask(Depth.COUNTS))

    def _report(self, answers: List[Answer], failure: Optional[Failure], notes: List[str]) -> None:
        evidence = failure.evidence if failure else questions.evidence(answers)
        training = step_log.together([answer.training for answer in answers])
        refusals = [answer.refusal for answer in answers if answer.refusal]
        report = WatchReport(
            ranks=len(evidence.ranks),
            observed=_observed(answers),
            used_nccl=evidence.used_nccl,
            failure=failure,
            notes=notes,
            training=training._replace(wall_s=round(self._polled_t - self._began, 3), cut=self._cut),
            refusal=refusals[0] if refusals else None,
        )
        self._out.emit("launch", result=to_json(report))

    def _report_ok(self, *notes: str) -> None:
        self._report(self._ask(Depth.LEFT), None, list(notes))

    def _report_hang(self, message: str, since_t: float) -> None:
        self._still_since_t = since_t
        still_s = time.monotonic() - since_t
        # Once torch has begun to end the ranks, the answers from before its timeout say more.
        is_intact = all(pulse.is_intact for pulse in self._pulses)
        if self._held and not is_intact:
            fullest = self._held
            latest = self._ask(Depth.LEFT)
        else:
            fullest = latest = self._ask(Depth.NATIVE)
        # The latest ranks count too, since a launcher may have started new ones after the earlier answers.
        ranks = [rank for answer in (*fullest, *latest) for rank in answer.evidence.ranks]
        status = ras.status_if_safe(self._node.ras_port, ranks)
        evidence = questions.evidence(fullest)._replace(ras=status, launcher_log=questions.output(latest))
        self._report(latest, _failure(Outcome.HANG, message, evidence, still_s), [])
        self._stalled_t = time.monotonic()

    def _note(self, text: str, recovered: bool) -> None:
        """Tell the host what became of the stall."""
        stalled_s = round((self._resumed_t or time.monotonic()) - self._still_since_t, 3)
        self._out.emit("launch", result=to_json(WatchNote(text, stalled_s if recovered else None)))

    def _report_failed_command(self, ending: _CommandEnd) -> None:
        answers = self._ask(Depth.LEFT)
        output = answers[ending.node].output
        timed_out = any(map(_TIMED_OUT.search, ending.errors or [output]))
        if timed_out or self._watchdog_fired:
            self._report_hang("torch's timeout ended the wait", self._called_t)
            return
        outcome = Outcome.CRASH if ending.code < 0 else Outcome.ERROR
        message = ending.message(self._names[ending.node], output)[:MESSAGE_CHARACTERS]
        evidence = questions.evidence(answers)._replace(launcher_log=questions.output(answers))
        self._report(answers, _failure(outcome, message, evidence, time.monotonic() - self._began), [])

    def _report_end(self) -> None:
        ending = _command_end(self._pulses)
        if self._stalled_t:
            what = "ended" if ending.failed else "went on, and ended"
            self._note(f"The stalled job {what} with status {ending.code}.", recovered=not ending.failed)
        elif ending.failed:
            self._report_failed_command(ending)
        else:
            self._report_ok()

    def _hold_evidence(self) -> None:
        """Take the stacks shortly before torch's timeout ends the ranks, and keep them in case it does."""
        if self._called_t < self._held_t:  # the ranks have been asked during this wait
            return
        self._held = None
        timeouts_s = [pulse.timeout_s for pulse in self._pulses if pulse.timeout_s]
        if not timeouts_s:
            return
        timeout_s = min(timeouts_s)
        margin_s = min(timeout_s / 3, AHEAD_OF_TIMEOUT_S)
        if time.monotonic() - self._called_t > timeout_s - margin_s:
            self._held_t = time.monotonic()
            if self._ranks_wait():
                self._held = self._ask(Depth.STACKS)

    def _has_stalled(self) -> bool:
        """Tell whether the job has stalled. Output from elsewhere keeps it alive only while no rank waits."""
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
        """End the stall once every rank goes on making calls. A job that is being ended moves and prints, too."""
        if not all(pulse.all_moved_t and pulse.all_moved_t > stalled_t for pulse in self._pulses):
            self._resumed_t = None
        elif not self._resumed_t:
            self._resumed_t = time.monotonic()
        elif self._called_t > self._resumed_t + STEADY_S:
            self._note("The stalled job went on.", recovered=True)
            self._stalled_t = self._resumed_t = None
            self._recovered_t = time.monotonic()

    def _time_is_up(self) -> bool:
        """Tell whether --for ends the watch now, and report a job as healthy only once it has moved after that."""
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
        self._node.pack_checkpoint()
        self._own_lines.close()
        self._peers.wait_for_the_end(self._beat)
        self._out.emit("over", code=0)


class _Ports(NamedTuple):
    ras: int
    master: int  # only the first node's is used


def _with_launch_variables(job: WatchJob, team: Team, port: int) -> WatchJob:
    return job._replace(env={**launch_variables(team, port), **job.env})


def _lead(job: WatchJob, team: Team, exchange: str, scratch: str, ports: _Ports) -> None:
    links = node_links.lead(team, lambda: None) if len(team.names) > 1 else []
    for link in links:
        link.send("start", port=ports.master)
    watcher = Watcher(_with_launch_variables(job, team, ports.master), team, links, exchange, scratch, ports.ras)
    watcher.run()
    watcher.end_the_job()


def _follow(job: WatchJob, team: Team, exchange: str, scratch: str, ports: _Ports) -> None:
    leader, shift_s = node_links.follow(team)
    job = _with_launch_variables(job, team, leader.wait("start", lambda: None)["port"])
    output = peers.output_to(leader)
    node = Node(job, exchange, scratch, ports.ras, output.write)
    peers.follow(node, str(team.names[team.node]), leader, shift_s, output)


def _for_this_python(job: WatchJob) -> WatchJob:
    """Escape what is not ASCII, which Python 3.6 cannot otherwise pass to the system in a container's C locale."""

    def escaped(texts: List[str]) -> List[str]:
        return [os.fsdecode(text.encode("utf-8", "surrogateescape")) for text in texts]

    rules = job.workload
    if rules:
        rules = rules._replace(
            mounts=escaped(rules.mounts),
            writable=escaped(rules.writable),
            outputs=escaped(rules.outputs),
            checkpoint=escaped([rules.checkpoint])[0] if rules.checkpoint else None,
        )
    cwd = escaped([job.cwd])[0] if job.cwd else None
    return job._replace(command=escaped(job.command), cwd=cwd, workload=rules)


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
    if not job.cwd or (setup.nodes and not os.path.isdir(job.cwd)):
        job = job._replace(cwd=cwd)
    team = sent.team.as_seen_from(exchange, setup)
    run_node = _follow if node else _lead
    with contextlib.ExitStack() as holder:
        ras_port, master_port = network.reserve(2, holder)
        try:
            run_node(job, team, exchange, scratch, _Ports(ras_port, master_port))
        except node_links.LostNode as error:
            print(error, flush=True)
            return 1
    # The host takes a node that ends before the leader's last word for one that was lost.
    while len(team.names) > 1:
        time.sleep(BEAT_S)
    return 0
