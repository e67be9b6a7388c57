"""A fault that the baseline shares is no regression, but some faults are never excused."""

from pathlib import Path

import pytest

from stackproof.app.compare import merged
from stackproof.report import summarise
from stackproof.report.render import junit
from stackproof.store import Trial
from stackproof_suites.protocol import Evidence, Outcome, Phase, ProcessState, RankSnapshot
from support.histories import bench, judged, trials
from support.virtual_host import Host, Stack, run

PIPELINE = "train/pipeline"


def failing(
    stack, check=PIPELINE, outcome="error", message="RuntimeError: no peer on port 4711", phase="work", count=1
):
    return [Trial(stack=stack, check=check, outcome=outcome, message=message, phase=phase, ranks=2)] * count


def verdicts(*records, **settings):
    judgement = judged(*records, **settings)
    return [stack.verdict for stack in judgement.stacks], judgement.exit_code


@pytest.mark.parametrize("outcome", ["error", "crash", "hang"])
def test_it_is_a_caveat_on_both_stacks_and_is_never_green(outcome):
    other_port = "RuntimeError: no peer on port 815"
    judgement = judged(failing("old", outcome=outcome), failing("new", outcome=outcome, message=other_port))
    summary = summarise(judgement, Path())
    assert [(stack.verdict, stack.shared_faults) for stack in summary.stacks] == [("pass", [PIPELINE])] * 2
    assert (summary.exit_code, "no regression" in summary.caveats[0]) == (0, True)
    assert f"but for {PIPELINE}" in summary.stacks[1].decision
    assert junit.render(summary).count("<skipped") == 2


@pytest.mark.parametrize(
    ("how", "verdict"),
    [
        ({"outcome": "wrong"}, "wrong"),
        ({"check": "init/startup"}, "regresses"),
        ({"check": "conform/all_reduce"}, "regresses"),
        ({"check": "bench/all_reduce", "outcome": "hang"}, "hangs"),
        ({"phase": "first-collective"}, "regresses"),  # the plain start, in another check's launch
    ],
)
def test_wrong_data_a_failed_start_and_a_failed_all_reduce_never_pass(how, verdict):
    assert verdicts(failing("old", **how), failing("new", **how)) == ([verdict] * 2, 1)


@pytest.mark.parametrize(
    ("how", "verdict"), [({"message": "KeyError: x"}, "regresses"), ({"outcome": "hang"}, "hangs")]
)
def test_another_fault_in_the_same_check_is_a_finding(how, verdict):
    assert verdicts(failing("old"), failing("new", **how)) == (["regresses", verdict], 1)


def test_the_same_fault_far_more_often_is_a_finding():
    rarely = [*failing("old"), *trials("old", PIPELINE, ok=29)]
    assert verdicts(rarely, failing("new", count=30))[1] == 1


def test_a_lone_stack_and_its_control_excuse_nothing():
    assert verdicts(failing("old"), stacks=["old"]) == (["regresses"], 1)
    assert verdicts(failing("old"), failing("control"), stacks=["old", "control"])[0][0] == "regresses"


def test_a_candidate_that_is_ok_where_the_baseline_fails_is_better():
    judgement = judged(failing("old"), trials("new", PIPELINE, ok=1))
    candidate = judgement.stacks[1]
    assert (candidate.verdict, candidate.checks[PIPELINE].change, judgement.exit_code) == ("pass", "better", 0)


def test_a_benchmark_that_the_baseline_fails_has_nothing_to_be_compared_with():
    assert verdicts(failing("old", "bench/all_reduce"), bench("new"))[0][1] == "incomplete"


@pytest.mark.parametrize("checks", [("conform/gather",), ("conform/gather", "conform/scatter")])
def test_a_shared_hang_does_not_stop_the_stack_that_meets_it_first(checks):
    both = Stack(hangs_in=checks)
    judgement = run(Host(), both, both, profile="quick")
    assert [tuple(each.check for each in stack.shared_faults) for stack in judgement.stacks] == [checks] * 2
    assert not [each for stack in judgement.stacks for each in stack.checks.values() if each.skip_cause == "hung"]
    assert judgement.exit_code == 0


NCCL_ERROR = "DistBackendError: NCCL error in: /src/NCCLUtils.cpp:77, unhandled system error\nLast error:\n"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("killed by signal 9", "killed by signal 11"),
        (NCCL_ERROR + "No shared memory", NCCL_ERROR + "ibv_reg_mr failed"),
    ],
)
def test_messages_that_begin_alike_are_two_faults(theirs, ours):
    assert verdicts(failing("old", message=theirs), failing("new", message=ours))[1] == 1


def hang_in(stack, call, folder):
    frames = [
        f"{call} ({folder}/torch/distributed/distributed_c10d.py:9)",
        f"run ({folder}/stackproof_suites/checks/a.py:5)",
    ]
    rank = RankSnapshot(0, 2, Outcome.HANG, Phase.WORK, ProcessState.RUNNING, stack=frames)
    return Trial(stack=stack, check=PIPELINE, outcome="hang", phase="work", ranks=2, evidence=Evidence([rank]))


@pytest.mark.parametrize(("call", "code"), [("barrier", 0), ("batch_isend_irecv", 1)])
def test_two_hangs_are_one_fault_only_in_the_same_call(call, code):
    assert verdicts(hang_in("old", "barrier", "/a"), hang_in("new", call, "/b"))[1] == code


def test_a_comparison_of_runs_keeps_a_shared_fault_in_a_check_that_only_one_run_has():
    common = [trials(stack, "conform/reduce", ok=1) for stack in ("old", "new")]
    first = judged(*common, id="first", started="2026-01-01").run
    second = judged(*common, failing("old"), failing("new"), id="second", started="2026-01-02").run
    assert any(PIPELINE in line and "no regression" in line for line in merged([first, second])[0].caveats)


def test_a_hazard_whose_ending_is_undefined_does_not_gate():
    check = "hazard/size-mismatch"
    assert verdicts(trials("old", check, error=10), trials("new", check, wrong=10)) == (["pass", "pass"], 0)
