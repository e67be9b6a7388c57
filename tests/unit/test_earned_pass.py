"""Neither skipping a promised check nor merging runs ever turns another verdict into `pass`."""

import itertools
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from stackproof.app.compare import merged
from stackproof.config import Acceptance
from stackproof.judge.verdicts import FINDINGS, VERDICTS, judge
from stackproof.report.words import decision
from stackproof.report.words.answer import answer
from stackproof.store import End, Manifest, Pair, Run, Skip, StackEntry
from support.histories import REINIT, bench, declared, judged, trials

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
CHECKS = ("bench/all_reduce", "conform/reduce", "init/reinit", "hazard/missing-rank", REINIT)
NAMES = ("old", "new", "newer")
# What a stack may show in each check. The healthy way comes first, and is the most common.
WAYS = {
    "bench/all_reduce": ("fast", "slow", "noisy", "error"),
    "conform/reduce": ("ok", "wrong", "missing", "hang"),
    "init/reinit": ("ok", "hang", "error"),
    "hazard/missing-rank": ("error", "hang", "hang once"),
    REINIT: ("ok", "error"),
}
behaviours = st.fixed_dictionaries({c: st.sampled_from([ways[0]] * 6 + list(ways)) for c, ways in WAYS.items()})
HEALTHY = {check: ways[0] for check, ways in WAYS.items()}
cuts = st.tuples(st.sampled_from(NAMES), st.sampled_from(CHECKS), st.sampled_from(["budget", "hung", "fault", None]))


def records(stack, check, way):
    if way == "missing":
        return [Skip(stack=stack, check=check, reason="no reduce", cause="missing")]
    if way in ("fast", "slow", "noisy"):
        return bench(stack, 1.5 if way == "slow" else 1, sd=0.3 if way == "noisy" else 0.005)
    return trials(stack, check, hang=1) if way == "hang once" else trials(stack, check, **{way: 10})


def stored(stacks, checks=CHECKS, cut=(), number=0, accepted=()):
    entries = [StackEntry(name=name, spec=name) for name in stacks]
    about = {"id": f"run-{number}", "started": "2026-01-01", "accepted": list(accepted)}
    run = Run(
        Path(), declared(Manifest(device="cpu", ranks=2, stacks=entries, checks=dict.fromkeys(checks, ""), **about))
    )
    causes = {(stack, check): cause for stack, check, cause in cut}
    for stack, ways in stacks.items():
        for check in checks:
            if (stack, check) not in causes:
                for record in records(stack, check, ways[check]):
                    run.add(record)
            elif cause := causes[stack, check]:
                run.add(Skip(stack=stack, check=check, reason="not run", cause=cause))
    run.add(End(seconds=1))
    return run


def compared(runs):
    manifest, joined = merged(runs)
    run = Run(Path(), manifest)
    for record in joined:
        run.add(record)
    return judge(run)


def verdicts(judgement):
    return {stack.name: stack.verdict for stack in judgement.stacks}


@seeded
@given(st.lists(behaviours, min_size=3, max_size=3), st.lists(cuts, min_size=1, max_size=3))
@example([HEALTHY, HEALTHY | {"hazard/missing-rank": "hang"}, HEALTHY], [("old", "hazard/missing-rank", "budget")])
@example([HEALTHY, HEALTHY | {"conform/reduce": "missing"}, HEALTHY], [("old", "conform/reduce", "hung")])
def test_skipping_a_promised_check_makes_no_pass(ways, cut):
    stacks = dict(zip(NAMES, ways, strict=True))
    whole, short = verdicts(judge(stored(stacks))), verdicts(judge(stored(stacks, cut=cut)))
    assert all(whole[name] == "pass" for name, verdict in short.items() if verdict == "pass")
    assert all(short[stack] != "pass" for stack, _, _ in cut)


@st.composite
def runs(draw, number):
    names = draw(st.lists(st.sampled_from(NAMES), min_size=1, unique=True))
    checks = [CHECKS[2], *draw(st.lists(st.sampled_from(CHECKS[:2] + CHECKS[3:]), unique=True))]
    return stored({name: draw(behaviours) for name in names}, checks, draw(st.lists(cuts, max_size=1)), number)


@seeded
@given(runs(1), runs(2))
def test_merging_runs_betters_no_verdict_and_names_no_rejected_stack_as_safe(first, second):
    judgement = compared([first, second])
    own = {f"{s.name} @ {run.manifest.id}": s.verdict for run in (first, second) for s in judge(run).stacks}
    assert all(VERDICTS.index(verdict) <= VERDICTS.index(own[name]) for name, verdict in verdicts(judgement).items())
    rejected = {name.partition(" @ ")[0] for name, verdict in own.items() if verdict in FINDINGS}
    assert (decision.newest_safe(judgement) or "").partition(" @ ")[0] not in rejected


def test_a_candidate_that_regresses_in_both_runs_fails_their_comparison_unless_that_is_accepted():
    stacks = {"old": HEALTHY, "new": HEALTHY | {"bench/all_reduce": "slow"}}
    judgement = compared([stored(stacks, number=1), stored(stacks, number=2)])
    assert (list(verdicts(judgement).values()), judgement.exit_code) == (["pass", "regresses"] * 2, 1)
    assert decision.newest_safe(judgement) == "old @ run-2"
    assert answer(judgement, []) == ("Run 2 has findings, as run 1 had", "Still rejected: new @ run-2.")
    rules = [Acceptance(check="bench/*", reason="known")]
    assert compared([stored(stacks, number=1), stored(stacks, number=2, accepted=rules)]).exit_code == 0


def test_a_failed_first_start_outside_the_chosen_checks_survives_a_comparison():
    first, second = (stored({"old": HEALTHY}, ["conform/reduce"], number=number) for number in (1, 2))
    second.add(trials("old", "init/startup", hang=1)[0])
    judgement = compared([first, second])
    assert (list(verdicts(judgement).values()), judgement.exit_code) == (["pass", "hangs"], 1)
    assert judgement.stacks[1].failing_checks[0].check == "init/startup"


def test_accepted_hangs_that_left_checks_unrun_do_not_open_the_gate():
    rules = [Acceptance(check="init/reinit", kind="hang", reason="known")]
    run = stored({"old": HEALTHY | {"init/reinit": "hang"}}, cut=[("old", "conform/reduce", "hung")], accepted=rules)
    judgement = judge(run)
    assert judgement.exit_code == 3
    assert decision.sentence(judgement, judgement.stacks[0]).startswith("No decision on old")


def test_a_comparison_still_blames_the_bad_node_and_not_the_stack():
    def on_four_nodes(number):
        run = stored({"old": HEALTHY | {"init/reinit": "hang"}}, ["init/reinit"], number=number)
        for pair in itertools.combinations(range(4), 2):
            hosts = [f"n{node}" for node in pair]
            outcome = "hang" if 3 in pair else "ok"
            run.add(Pair(stack="old", check="init/reinit", members=pair, hosts=hosts, outcome=outcome))
        return run

    judgement = compared([on_four_nodes(1), on_four_nodes(2)])
    assert list(judgement.bad_nodes) == ["n3"]
    assert set(verdicts(judgement).values()) == {"inconclusive"}
    assert "node n3 is at fault" in decision.sentence(judgement, judgement.stacks[1])


@pytest.mark.parametrize(
    ("before", "after", "warning"),
    [("1.0", "1.0", None), ("1.0", "1.1", "1.0 \u2192 1.1"), (None, "1.1", "not recorded \u2192 1.1")],
)
def test_a_comparison_warns_of_another_version_of_stackproof(before, after, warning):
    first, second = (stored({"old": HEALTHY}, number=number) for number in (1, 2))
    first.manifest.stackproof_version = before
    second.manifest.stackproof_version = after
    *caveats, _ = compared([first, second]).run.manifest.caveats
    assert len(caveats) == bool(warning)
    assert all(f"version of stackproof differs in run 2: {warning}" in caveat for caveat in caveats)


@pytest.mark.parametrize(("outcome", "verdict"), [("wrong", "wrong"), ("hang", "hangs")])
def test_what_fails_on_the_control_has_failed_on_the_baseline(outcome, verdict):
    check = "conform/all_reduce"
    judgement = judged(trials("old", check, ok=1), trials("control", check, **{outcome: 1}), stacks=("old", "control"))
    assert (judgement.stacks[0].verdict, judgement.exit_code, decision.newest_safe(judgement)) == (verdict, 1, None)
    assert decision.sentence(judgement, judgement.stacks[0]).startswith("The baseline old is not safe: as the control")


@pytest.mark.parametrize(("factor", "verdict"), [(1.1, "inconclusive"), (3, "regresses")])
def test_a_control_that_differs_excuses_only_a_slowdown_of_its_own_size(factor, verdict):
    judgement = judged(bench("old"), bench("new", factor), bench("control", 0.93), stacks=("old", "new", "control"))
    assert judgement.stacks[1].verdict == verdict


@pytest.mark.parametrize("outcomes", [{"error": 9, "hang": 3}, {"error": 29, "wrong": 1}])
def test_a_hazard_outcome_that_the_baseline_never_showed_is_no_pass(outcomes):
    check = "hazard/rank-killed"
    judgement = judged(trials("old", check, error=sum(outcomes.values())), trials("new", check, **outcomes))
    assert (judgement.stacks[1].verdict, judgement.stacks[1].known_hazards) == ("inconclusive", [])


@pytest.mark.parametrize(("way", "verdict"), [("slow", "regresses"), ("fast", "pass")])
def test_a_stack_that_was_slower_in_the_first_run_is_compared_with_that_runs_baseline(way, verdict):
    first = stored({"old": HEALTHY, "new": HEALTHY | {"bench/all_reduce": "slow"}})
    second = stored({"new": HEALTHY | {"bench/all_reduce": way}}, number=1)
    assert verdicts(compared([first, second]))["new @ run-1"] == verdict


def test_a_doubt_keeps_its_command_in_a_comparison():
    first = stored({"old": HEALTHY, "new": HEALTHY | {"hazard/missing-rank": "hang once"}})
    (reason,) = compared([first, stored({"old": HEALTHY}, number=1)]).stacks[1].reasons
    assert reason.settle.startswith("stackproof matrix old new --only hazard/missing-rank")
