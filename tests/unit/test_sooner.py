"""--fail-fast, the time of the first table, and what is offered to settle a doubt, on a virtual host."""

import shlex

import pytest

from benchmark import settling
from stackproof.config import Acceptance
from stackproof.judge import commands
from stackproof.report.words import reasons
from stackproof.store import WorkloadEntry
from stackproof.system import invocation
from support.virtual_host import Host, Stack, minutes_per_stack, run

SOME = ["conform/*", "bench/all_reduce", "init/startup", "init/lazy", "init/pairs", "hazard/rank-stopped"]


def verdicts(judgement):
    return [stack.verdict for stack in judgement.stacks]


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [
        (Stack(hangs_in=("conform/broadcast",)), "hangs"),
        (Stack(slowdown={"bench/all_reduce": 1.3}), "regresses"),
        (Stack(start_hangs=0.05), "hangs"),
    ],
)
def test_fail_fast_ends_a_run_whose_only_candidate_has_a_finding(candidate, verdict):
    patient, hasty = Host(), Host()
    run(patient, Stack(), candidate, only=SOME)
    judgement = run(hasty, Stack(), candidate, only=SOME, fail_fast=True)
    assert (judgement.stacks[1].verdict, judgement.exit_code) == (verdict, 1)
    assert judgement.stacks[1].checks["hazard/rank-stopped"].skip_cause == "fail-fast"
    assert hasty.now < patient.now / 2


def test_fail_fast_goes_on_with_the_other_candidates():
    judgement = run(Host(), Stack(), Stack(hangs_in=("conform/broadcast",)), Stack(), only=SOME[:3], fail_fast=True)
    assert verdicts(judgement) == ["pass", "hangs", "pass"]
    assert len(judgement.run.of("b", "bench/all_reduce")) < len(judgement.run.of("c", "bench/all_reduce"))


def test_fail_fast_stops_for_no_finding_that_is_accepted_shared_or_the_hosts():
    hanging = Stack(hangs_in=("conform/broadcast",))
    rule = Acceptance(check="conform/broadcast", reason="known")
    accepted = run(Host(), Stack(), hanging, only=SOME[:3], fail_fast=True, accepted=[rule])
    shared = run(Host(), hanging, hanging, only=SOME[:3], fail_fast=True)
    assert [judgement.exit_code for judgement in (accepted, shared)] == [0, 0]
    on_a_bad_host = run(Host(bad_gpus=(2, 5)), Stack(), Stack(), only=SOME, fail_fast=True)
    assert on_a_bad_host.bad_gpus and not any(stack.rejected for stack in on_a_bad_host.stacks)


@pytest.mark.parametrize("start_s", [3, 9, 20])
def test_the_first_table_comes_within_three_minutes_a_stack(start_s):
    host = Host(start_s)
    judgement = run(host, Stack(), Stack(), profile="quick")
    assert host.shown_at[0] / 2 <= 180 and host.shown_at[0] / 2 < 60 * minutes_per_stack(host, judgement)


def doubt_at(noise, seed=0, check="bench/all_reduce"):
    host = Host(gpus=2, noise=noise, start_noise=noise, seed=seed)
    (reason,) = run(host, Stack(), Stack(), only=[check], rounds=6, budget=150).stacks[1].reasons
    return reason


def test_a_noisier_host_is_offered_more_rounds():
    rounds = [int(shlex.split(doubt_at(noise).settle)[-3]) for noise in (0.06, 0.12)]
    assert 12 <= rounds[0] < rounds[1] / 2


def test_a_host_that_is_too_noisy_is_told_so_and_offered_no_command():
    reason = doubt_at(0.8)
    assert reason.settle is None
    assert "too noisy to settle that: even with 200 rounds, the smallest change that it can" in reasons.text_of(reason)
    assert 0.15 < reason.fact.outlook.detectable < 0.8


def test_the_offered_command_settles_most_doubts():
    results = [settling.attempt(0.06, 1.0, seed) for seed in range(8)]
    assert results.count(True) >= 4 * results.count(False) and results.count(True) >= 3


def test_rounds_time_a_chosen_start_that_often_on_all_ranks():
    judgement = run(Host(), Stack(), only=["init/startup"], rounds=90)
    assert len({trial.round for trial in judgement.run.of("a", "init/startup") if trial.ranks == 8}) == 90


def test_no_command_is_offered_for_a_stack_that_is_rejected_anyway():
    host = Host(gpus=2, noise=0.08)
    only = ["bench/all_reduce", "conform/broadcast"]
    stack = run(host, Stack(), Stack(hangs_in=("conform/broadcast",)), only=only, rounds=6).stacks[1]
    assert [(reason.verdict, reason.settle) for reason in stack.reasons] == [("hangs", None), ("inconclusive", None)]


@pytest.fixture
def stored():
    stored = run(Host(gpus=2), Stack(), Stack(), only=["bench/all_reduce"], trials=1).run
    jobs = {"train": "python train.py", "serve": "python serve.py", "train-2": "python train.py --big"}
    stored.manifest.workloads = {f"workload/{name}": WorkloadEntry(command=text) for name, text in jobs.items()}
    stored.manifest.options = {"workload": list(jobs.values()), "duration": "1m", "sizes": "1M", "allow_busy": True}
    return stored


@pytest.mark.parametrize(
    ("check", "options"),
    [
        ("bench/all_reduce", "--sizes 1M"),
        ("workload/serve", "--workload 'python serve.py' --for 1m"),
        ("workload/train-2", "--workload 'python train.py' --workload 'python train.py --big' --for 1m"),
    ],
)
def test_a_command_carries_only_the_options_of_what_is_in_doubt(stored, check, options):
    stacks = "image:a,name=a image:b,name=b"
    expected = f"stackproof matrix {stacks} --only {check} --rounds 20 --device cuda --allow-busy {options}"
    assert commands.settling(stored, ["a", "b"], [check], "--rounds", 20) == expected


def test_a_run_that_nox_started_offers_commands_for_nox(stored):
    stored.manifest.through_nox = True
    assert commands.rerun(stored, ["a"], ["bench/all_reduce"]).startswith("nox -s matrix -- image:a,name=a --only")


@pytest.mark.parametrize(("session", "start"), [("matrix", "nox -s report -- RUN"), ("tests", "stackproof report RUN")])
def test_only_a_commands_own_session_counts_as_nox(monkeypatch, session, start):
    monkeypatch.setenv("NOX_CURRENT_SESSION", session)
    monkeypatch.setattr("sys.argv", ["stackproof", "matrix"])
    assert invocation.as_called("report", "RUN") == start
