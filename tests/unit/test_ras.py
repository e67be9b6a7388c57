"""Checks, `watch` and `attach` ask NCCL's RAS only while no rank may be making a communicator."""

from types import SimpleNamespace

import pytest

from stackproof.live import look
from stackproof_suites.evidence import ras
from stackproof_suites.harness.launch import Launch
from stackproof_suites.protocol import (
    Batch,
    Context,
    Evidence,
    Features,
    LaunchRequest,
    Observed,
    Outcome,
    Phase,
    ProcessState,
    RankSnapshot,
    Tags,
    Team,
)
from stackproof_suites.watch.node import Pulse
from stackproof_suites.watch.questions import Answer
from stackproof_suites.watch.watcher import Watcher

STATUS = "NCCL's view"
WAITING = RankSnapshot(0, 2, Outcome.HANG, Phase.WORK, ProcessState.RUNNING, native=["cuStreamSynchronize"])
OTHER = WAITING._replace(rank=1)
IN_TORCH = ["all_reduce (/env/torch/distributed/distributed_c10d.py:1)"]
# The rank on a second node, and the status that the evidence then has.
CASES = {
    "it waits for its GPU": (OTHER, STATUS),
    "it starts": (OTHER._replace(phase=Phase.RENDEZVOUS), None),
    "it splits a communicator": (OTHER._replace(native=["ncclCommSplit"]), None),
    "it may be in a group's first call": (OTHER._replace(native=[], stack=IN_TORCH), None),
}
for_every_case = pytest.mark.parametrize(("other", "wanted"), CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def answering_ras(monkeypatch):
    monkeypatch.setattr(ras, "status", lambda port: STATUS)


@for_every_case
def test_a_check(tmp_path, other, wanted):
    context = Context("cuda", Features(gpus=2), True, str(tmp_path), "py-spy", Team(), False)
    launch = Launch(Batch([], {}, {}, 1), context, LaunchRequest(["init/startup"], 2, 1, Tags(), None, 0), [])
    launch._ports = [1]
    launch._local.here[0].history.pid = 1
    launch._local.evidence = lambda *_: Evidence([WAITING])
    launch._peers.evidence = lambda _: [Evidence([other])]
    assert launch._evidence(lambda: None).ras == wanted


def watched_status(ranks, held=None):
    def answers(ranks):
        return [Answer(Evidence([rank]), True, Observed()) for rank in ranks]

    failures = []
    watcher = Watcher.__new__(Watcher)  # without starting a command
    watcher._node = SimpleNamespace(ras_port=1)
    watcher._pulses = [Pulse(0, 0, 0, is_intact=not held)]
    watcher._held = answers(held) if held else None
    watcher._ask = lambda depth: answers(ranks)
    watcher._report = lambda answers, failure, notes: failures.append(failure)
    watcher._report_hang("no progress", 0)
    return failures[0].evidence.ras


@for_every_case
def test_watch(other, wanted):
    assert watched_status([WAITING, other]) == wanted


@for_every_case
def test_watch_after_a_launcher_has_restarted_a_rank(other, wanted):
    assert watched_status([WAITING, other], held=[WAITING, OTHER]) == wanted


@for_every_case
def test_attach(other, wanted):
    def part(rank):
        reader = SimpleNamespace(evidence=lambda _: Evidence([rank]), ras=lambda: STATUS)
        return look.Part(look.Target(reader), None)

    assert look._evidence(look.FoundJob([part(WAITING), part(other)], [])).ras == wanted
