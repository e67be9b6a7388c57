"""Causes and experiments, on synthetic histories."""

import itertools

import pytest

from stackproof.diagnose import remedies
from stackproof.judge.experiments import Experiment
from stackproof.planning import links
from stackproof.store import Attempt, SettingChange, StackFacts
from support.histories import bench, judged, trials


@pytest.mark.parametrize("count", [2, 3, 8])
def test_a_tournament_has_every_pair_once_and_nobody_twice_in_a_round(count):
    rounds = links.tournament(count)
    assert sorted(pair for each in rounds for pair in each) == list(itertools.combinations(range(count), 2))
    assert all(len({member for pair in each for member in pair}) == 2 * len(each) for each in rounds)


def facts(stack, torch="2.7.1", nccl="2.26.2", transports=None, env=None, **choices):
    observed = {"torch": torch, "cuda": "12.6", "nccl_loaded": nccl, "env": env or {}}
    return StackFacts(
        stack=stack, observed=observed, nccl_choices={"transports": transports, **choices} if transports else None
    )


def why(judgement, check):
    return judgement.stacks[-1].checks[check].explanation


@pytest.mark.parametrize(
    ("old", "new", "at", "cause"),
    [
        ({"ok": 30}, {"nccl": "2.27.7"}, "NCCL", "nccl-version-bug"),
        ({"ok": 30}, {"torch": "2.8.0"}, "torch", "torch-version-bug"),
        ({"ok": 30}, {"torch": "2.8.0", "nccl": "2.27.7"}, "stack", "unknown"),
        ({"ok": 30}, {"torch": "2.8.0", "nccl": "2.27.7", "env": {"NCCL_VERSION": "2.27.7"}}, "stack", "unknown"),
        ({"ok": 30}, {"torch": "2.8.0", "env": {"NCCL_P2P_LEVEL": "SYS"}}, "mixed", "unknown"),
        ({"ok": 20, "hang": 10}, {"torch": "2.8.0"}, "host", "unknown"),
        ({"ok": 2}, {"torch": "2.8.0"}, None, "unknown"),
    ],
)
def test_the_matrix_points_at_the_host_or_the_stack(old, new, at, cause):
    histories = (trials("old", "init/reinit", **old), trials("new", "init/reinit", ok=20, hang=10))
    found = why(judged(facts("old"), facts("new", **new), *histories, device="cuda"), "init/reinit")
    assert (found.pointer and found.pointer.at, found.cause.id) == (at, cause)


@pytest.mark.parametrize(
    ("after", "factor", "verdict", "cause"),
    [
        ({"transports": ["NET/Socket"]}, 1, "regresses", "socket-fallback"),
        ({"transports": ["P2P/CUMEM"], "network": "Socket"}, 1, "pass", None),
        ({"transports": ["SHM"]}, 2, "regresses", "transport-downgrade"),
        ({"transports": ["P2P/CUMEM"], "env": {"NCCL_X": "1"}}, 2, "regresses", "unknown"),
    ],
)
def test_what_differs_between_the_stacks(after, factor, verdict, cause):
    stacks = (facts("old", transports=["P2P/CUMEM"], network="IB"), facts("new", **after))
    judgement = judged(*stacks, bench("old"), bench("new", factor))
    found = why(judgement, "bench/all_reduce")
    assert (judgement.stacks[1].verdict, found and found.cause.id) == (verdict, cause)
    assert not found or found.differences


def test_settings_that_mean_nothing_to_a_stack_are_skipped():
    def tried(device, **versions):
        run = judged(facts("old"), facts("new", **versions), device=device).run
        return [change.label for change in remedies.worth_trying(run, "new", [], "failure", None)]

    assert tried("cpu") == ["GLOO_SOCKET_IFNAME=lo", "USE_LIBUV=0"]
    assert tried("cpu", torch="2.16.0") == ["GLOO_SOCKET_IFNAME=lo"]
    assert tried("cpu", torch="2.3.1", env={"GLOO_SOCKET_IFNAME": "lo"}) == []
    assert tried("cuda", torch="1.2.0", nccl="2.4.7") == [
        f"NCCL_{name}"
        for name in ("P2P_DISABLE=1", "SHM_DISABLE=1", "IB_DISABLE=1", "NET_GDR_LEVEL=0", "SOCKET_IFNAME=lo")
    ]
    assert {"NCCL_CUMEM_HOST_ENABLE=0", "NCCL_NVLS_ENABLE=0", "USE_LIBUV=0"} <= set(tried("cuda", torch="2.4.0a0+07ce"))


@pytest.mark.parametrize(
    ("changed", "unchanged", "result"),
    [
        ("ooooo", "hhhhh", "verified"),
        ("oooo", "hhhh", "unproven"),
        ("ooooooooh", "hhhhhhhhh", "no cure"),
        ("o" * 30, "o" * 27 + "hhh", "unproven"),
        ("ooo", "ooo", "did not recur"),
    ],
)
def test_a_remedy_is_verified_only_by_enough_trials(changed, unchanged, result):
    def attempts(letters):
        common = {"stack": "s", "check": "c", "change": SettingChange(), "cures": "failure", "side": "changed"}
        return [Attempt(outcome={"o": "ok", "h": "hang"}[letter], **common) for letter in letters]

    assert Experiment(SettingChange(), "failure", 0.05, attempts(changed), attempts(unchanged)).result == result
