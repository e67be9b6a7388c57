"""Starts on pairs, and whose fault their failures are: the real planner and judge on a virtual host."""

import itertools
from collections import Counter
from pathlib import Path

import pytest

from stackproof.app import compare
from stackproof.judge import gpu_faults
from stackproof.judge.verdicts import judge
from stackproof.report.summarise import summarise
from stackproof.store import Run
from stackproof_suites.api.registry import all_checks
from stackproof_suites.harness.local_ranks import place
from stackproof_suites.protocol import Context, Features, Team, Timing
from support.virtual_host import Host, Stack, cut, minutes_per_stack, run

PAIRS = ["init/pairs"]


def summary_of(judgement):
    return summarise(judgement, Path("index.html"))


def outcome(judgement):
    return [stack.verdict for stack in judgement.stacks], judgement.exit_code


def overlapping(host):
    launches = sorted(host.launches, key=lambda launch: launch.began)
    for index, first in enumerate(launches):
        for second in itertools.takewhile(lambda later: later.began < first.ended, launches[index + 1 :]):  # noqa: B023
            yield first, second


@pytest.fixture(scope="module")
def standard():
    host = Host(seed=3)
    return host, run(host, Stack(), Stack())


def test_twenty_minutes_hold_every_check_and_rule_out_one_percent_on_pairs(standard):
    host, judgement = standard
    stack = summary_of(judgement).stacks[1]
    assert (cut(judgement), outcome(judgement)) == ([], (["pass", "pass"], 0))
    assert minutes_per_stack(host, judgement) <= 20.2
    assert (stack.pair_starts.trials, stack.pair_starts.pairs, stack.pair_starts.bound < 0.01) == (300, 28, True)
    assert 30 <= stack.starts.trials < 60
    assert host.shown_at[0] / 2 <= 180 and len(host.shown_at) > 10


def test_launches_that_overlap_share_no_gpu_and_none_is_timed(standard):
    host, _ = standard
    together = list(overlapping(host))
    assert not any(first.gpus & second.gpus for first, second in together)
    names = {name for pair in together for launch in pair for name in launch.checks if len(launch.gpus) <= 4}
    assert {"init/pairs", "train/ddp", "packages/import", "hazard/rank-killed"} <= names
    # Beside others, init/startup only proves the GPUs of a failed trial.
    timed = {
        name
        for pair in together
        for launch in pair
        for name in launch.checks
        if all_checks()[name].timing != Timing.NONE
    }
    assert timed == {"init/startup"}
    assert not any(trial.overlapped for trial in standard[1].run.of("b", "init/startup"))


def test_a_candidate_beside_other_launches_still_reads_the_baselines_checkpoint():
    judgement = run(Host(), Stack(), Stack(cannot_read=("a",)), only=["train/*", "init/pairs"])
    assert [reason.check for reason in judgement.stacks[1].reasons] == ["train/checkpoint-upgrade"]


@pytest.mark.parametrize(("options", "ranks"), [({}, 4), ({"profile": "soak"}, 8), ({"ranks_are_given": True}, 8)])
def test_training_takes_four_of_eight_gpus_unless_more_are_asked_for(options, ranks):
    judgement = run(Host(), Stack(), only=["train/ddp"], trials=1, **options)
    assert [trial.ranks for trial in judgement.run.of("a", "train/ddp")] == [ranks]


def test_five_minutes_keep_all_gpus_busy_and_the_links_take_turns():
    host = Host()
    judgement = run(host, Stack(), only=PAIRS, budget=300)
    by_link = Counter(frozenset(trial.pair) for trial in gpu_faults.starts_of(judgement.run, "a"))
    assert host.now <= 300 and by_link.total() >= 230
    assert len(by_link) == 28 and min(by_link.values()) >= 4


@pytest.mark.parametrize(("gpus", "profile", "cause"), [(2, "standard", "unsupported"), (8, "quick", "profile")])
def test_pairs_are_left_out_of_quick_and_on_two_gpus(gpus, profile, cause):
    judgement = run(Host(3, gpus), Stack(), profile=profile, trials=1)
    assert judgement.stacks[0].checks["init/pairs"].skip_cause == cause


@pytest.mark.parametrize("seed", range(3))
def test_a_hang_that_follows_one_stack_is_the_stacks(seed):
    judgement = run(Host(seed=seed), Stack(), Stack(start_hangs=0.03), only=PAIRS)
    assert (outcome(judgement), judgement.bad_gpus) == ((["pass", "hangs"], 1), [])


@pytest.mark.parametrize("rate", [0.03, 0.2, 0.6])
def test_a_hang_that_every_stack_has_on_any_pair_is_not_the_hosts(rate):
    judgement = run(Host(), Stack(start_hangs=rate), Stack(start_hangs=rate), only=PAIRS)
    assert (outcome(judgement), judgement.bad_gpus) == ((["hangs", "hangs"], 1), [])


def test_a_link_that_fails_on_one_stack_alone_is_that_stacks_and_is_named():
    judgement = run(Host(), Stack(), Stack(broken_link=(2, 5)), only=PAIRS, trials=60)
    assert (outcome(judgement), judgement.bad_gpus) == ((["pass", "hangs"], 1), [])
    (check,) = [check for check in summary_of(judgement).checks if (check.stack, check.check) == ("b", "init/pairs")]
    assert check.diagnosis.pairs == "1 of 28 pairs of GPUs show it: 2+5."


@pytest.mark.parametrize("stacks", [1, 2])
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"bad_gpus": (2, 5)}, "the link between GPUs 2 and 5"),
        ({"bad_gpus": (2, 5), "bad_outcome": "error"}, "the link between GPUs 2 and 5"),
        ({"bad_gpus": (2, 5), "bad_chance": 0.6}, "the link between GPUs 2 and 5"),
        ({"bad_gpus": (3,)}, "GPU 3"),
        ({"bad_gpus": (3,), "bad_chance": 0.4}, "GPU 3"),
        ({"bad_gpus": (3,), "bad_outcome": "error", "bad_alone": True}, "GPU 3"),
        ({"bad_gpus": (3,), "gpus": 4, "bad_outcome": "wrong"}, "GPU 3"),
        ({"bad_gpus": (3,), "gpus": 4, "bad_outcome": "error"}, "GPU 3"),
        ({"bad_gpus": (2, 5), "takes_turns": True}, "the link between GPUs 2 and 5"),
        ({"bad_gpus": (3, 11), "nodes": 2}, "the link between GPU 3 of node0 and GPU 3 of node1"),
    ],
    ids=str,
)
def test_failures_that_follow_a_gpu_or_a_link_are_the_hosts(fault, named, stacks):
    judgement = run(Host(**fault), *[Stack()] * stacks, only=PAIRS)
    summary = summary_of(judgement)
    assert outcome(judgement) == (["inconclusive"] * stacks, 1)
    assert (summary.answer, summary.stacks[0].cause) == (f"The host is at fault: {named}", "gpu-or-link-faulty")
    assert [stack.pair_starts.failures for stack in summary.stacks] == [0] * stacks


def test_a_stacks_own_hang_still_counts_on_a_host_with_a_broken_link():
    judgement = run(Host(bad_gpus=(2, 5)), Stack(), Stack(start_hangs=0.03), only=PAIRS)
    assert outcome(judgement) == (["inconclusive", "hangs"], 1)
    assert [part.gpus for part in summary_of(judgement).bad_gpus] == [[2, 5]]


def test_a_broken_link_ends_a_whole_run_early_and_spends_no_experiment():
    host = Host(bad_gpus=(2, 5))
    judgement = run(host, Stack(), Stack(), experiment_budget=600)
    assert (outcome(judgement), judgement.run.attempts) == ((["incomplete"] * 2, 1), {})
    assert judgement.stacks[1].checks["train/ddp"].skip_cause == "host"
    assert minutes_per_stack(host, judgement) < 10


def test_a_first_start_that_hangs_leaves_the_budget_to_find_the_link():
    judgement = run(Host(bad_gpus=(2, 5)), Stack(), only=PAIRS, budget=300)
    assert summary_of(judgement).stacks[0].pair_starts.trials >= 150


def test_a_pair_that_hangs_holds_up_no_other_and_its_gpus_are_proved_before_their_next_start():
    host = Host(seed=1)
    run(host, Stack(start_hangs=0.02), only=PAIRS)
    hung = [launch for launch in host.launches if launch.outcome == "hang" and launch.checks == PAIRS]
    assert len(hung) > 2
    meanwhile = [launch for launch in host.launches if hung[0].began < launch.began < hung[0].ended]
    assert len(meanwhile) >= 2 * (hung[0].ended - hung[0].began) / 4.5  # as if two other pairs never paused
    for launch in hung:
        for gpu in launch.gpus:
            following = next(later for later in host.launches if later.began >= launch.ended and gpu in later.gpus)
            assert (following.checks, following.gpus) == (["init/startup"], {gpu})


def test_across_nodes_pairs_lie_within_a_node_or_join_the_gpus_in_one_place():
    host = Host(nodes=4, gpus=2)
    judgement = run(host, Stack(), only=PAIRS, trials=40)
    pairs = {tuple(trial.pair) for trial in gpu_faults.starts_of(judgement.run, "a")}
    across = [(first, second) for first, second in pairs if first.node != second.node]
    assert (len(pairs) - len(across), len(across)) == (4, 12)
    assert all(first.index == second.index for first, second in across)
    assert not any(first.gpus & second.gpus for first, second in overlapping(host))


@pytest.mark.parametrize(("nodes", "places"), [(["a"], [(0, 2), (0, 5)]), (["a", "b"], [(0, 2), (1, 5)])])
def test_each_rank_of_a_pair_takes_the_gpu_that_the_host_chose(nodes, places):
    context = Context("cuda", Features(gpus=8), True, "", "", Team(names=nodes), shared=False)
    slots = place(all_checks()["init/pairs"], 2, context, [2, 5])
    assert [(slot.node, slot.gpu) for slot in slots] == places


def test_a_resumed_run_adds_only_the_starts_that_it_lacks():
    short = run(Host(), Stack(), only=PAIRS, budget=100)
    assert 0 < len(gpu_faults.starts_of(short.run, "a")) < 100
    assert len(gpu_faults.starts_of(run(Host(), Stack(), only=PAIRS, resuming=short.run).run, "a")) == 300


def test_a_resumed_soak_goes_on_past_what_it_needs():
    first = run(Host(), Stack(), only=PAIRS, profile="soak", budget=1500)
    before = len(gpu_faults.starts_of(first.run, "a"))
    resumed = run(Host(), Stack(), only=PAIRS, profile="soak", budget=200, resuming=first.run)
    assert len(gpu_faults.starts_of(resumed.run, "a")) > before + 100 > 1100


def test_a_budget_that_leaves_links_untried_is_incomplete_and_names_one_that_would_do():
    judgement = run(Host(), Stack(), Stack(), only=PAIRS, budget=25)
    summary = summary_of(judgement)
    assert (outcome(judgement), judgement.run.unfinished) == ((["incomplete"] * 2, 3), True)
    assert "of the links had had a start; --budget" in summary.stacks[1].reasons[0]
    assert outcome(run(Host(), Stack(), Stack(), only=PAIRS, budget=summary.enough_budget_s)) == (["pass"] * 2, 0)


def test_stacks_that_take_turns_share_the_budget():
    summary = summary_of(run(Host(takes_turns=True), Stack(), Stack(), only=PAIRS, budget=200))
    first, second = (stack.pair_starts.trials for stack in summary.stacks)
    assert min(first, second) > 100 and abs(first - second) <= 55


@pytest.mark.parametrize("seed", range(3))
def test_a_stack_that_fails_often_and_proves_its_own_gpus_gets_none_blamed(seed):
    judgement = run(Host(takes_turns=True, seed=seed), Stack(), Stack(start_hangs=0.4), only=PAIRS)
    assert (outcome(judgement), judgement.bad_gpus) == ((["pass", "hangs"], 1), [])
    assert len(gpu_faults.starts_of(judgement.run, "a")) >= 300


def test_a_link_that_fails_on_the_first_stack_to_take_its_turn_is_still_tried_by_the_next():
    judgement = run(Host(takes_turns=True), Stack(broken_link=(2, 5)), Stack(), only=PAIRS)
    assert ([stack.verdict for stack in judgement.stacks], judgement.bad_gpus) == (["hangs", "pass"], [])


def test_a_stack_that_never_reaches_a_broken_link_does_not_keep_it_from_being_blamed():
    judgement = run(Host(bad_gpus=(2, 5)), Stack(), Stack(hangs_in=("init/pairs",)), only=PAIRS)
    assert (outcome(judgement), len(judgement.bad_gpus)) == ((["inconclusive", "hangs"], 1), 1)


@pytest.mark.parametrize("fault", [{"bad_gpus": (2, 5)}, {"bad_gpus": (3,), "bad_outcome": "error", "bad_alone": True}])
@pytest.mark.parametrize("broken_in", [0, 1])
def test_a_comparison_of_runs_holds_a_bad_host_against_no_stack_and_no_other_run(fault, broken_in):
    runs = [run(Host(**fault if number == broken_in else {}), Stack(), only=PAIRS, trials=60).run for number in (0, 1)]
    for number, stored in enumerate(runs):
        stored.manifest.id = f"run-{number}"
    manifest, records = compare.merged(runs)
    joined = Run(Path(), manifest)
    for record in records:
        joined.add(record)
    judgement = judge(joined)
    assert not (judgement.bad_gpus or any(stack.rejected for stack in judgement.stacks))
    assert judgement.stacks[broken_in].verdict != "pass"
    assert any(f"In run run-{broken_in}, the host was at fault" in text for text in manifest.caveats)
