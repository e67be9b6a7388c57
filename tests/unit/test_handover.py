"""How checkpoints pass between stacks, and which checks a profile leaves out: the real planner on a virtual host."""

from stackproof.report.words import checks, coverage, decision
from stackproof_suites.api.registry import all_checks
from support.virtual_host import Host, Stack, run

UPGRADE = "train/checkpoint-upgrade"


def verdicts(judgement):
    return [stack.verdict for stack in judgement.stacks]


def test_each_candidate_reads_the_baselines_files_and_not_anothers():
    judgement = run(Host(), Stack(), Stack(cannot_read=("a",)), Stack(cannot_read=("b",)), only=["train/*"])
    assert (verdicts(judgement), judgement.exit_code) == (["pass", "regresses", "pass"], 1)
    assert "matrix image:a,name=a image:b,name=b --only train/" in judgement.stacks[1].explanation.reproduce


def test_a_way_back_that_is_shut_is_reported_and_does_not_gate():
    judgement = run(Host(), Stack(cannot_read=("b",)), Stack(), Stack(), only=["train/*"])
    assert (verdicts(judgement), judgement.exit_code) == (["pass"] * 3, 0)
    own, shut, open_ = (stack.checks[UPGRADE].rollback for stack in judgement.stacks)
    assert own is None
    assert checks.rollback(shut).startswith("Rolling back is at risk")
    assert checks.rollback(open_).startswith("Rolling back is possible")


def test_with_nothing_to_read_the_check_is_skipped_and_not_passed():
    alone = run(Host(), Stack(), only=[UPGRADE])
    assert (verdicts(alone), alone.stacks[0].checks[UPGRADE].skip_cause) == (["incomplete"], "unsupported")
    judgement = run(Host(), Stack(hangs_in=(UPGRADE,)), Stack(), only=[UPGRADE])
    assert judgement.stacks[1].checks[UPGRADE].skip.reason == "the baseline wrote nothing for it to read"
    assert judgement.stacks[1].verdict == "incomplete"


def test_a_resumed_run_has_the_baseline_write_again():
    stacks = Stack(), Stack(cannot_read=("a",))
    interrupted = run(Host(), *stacks, only=[UPGRADE], trials=1).run
    del interrupted.trials["b", UPGRADE]
    interrupted.rollbacks.clear()
    resumed = run(Host(), *stacks, only=[UPGRADE], trials=1, resuming=interrupted)
    assert verdicts(resumed) == ["pass", "regresses"]
    assert len(resumed.run.of("a", UPGRADE)) == 1
    assert resumed.stacks[1].checks[UPGRADE].rollback


def test_a_feature_that_only_the_baseline_has_is_a_finding():
    judgement = run(Host(), Stack(), Stack(lacks=("fsdp2",)), only=["train/*"])
    assert (
        decision.sentence(judgement, judgement.stacks[1]) == "Do not move to b: it lacks fsdp2, which the baseline has."
    )
    assert verdicts(run(Host(), Stack(lacks=("fsdp2",)), Stack(), only=["train/*"])) == ["pass", "pass"]


def test_quick_leaves_out_the_thorough_checks_however_much_time_is_left_and_says_so():
    host = Host(0.5, 4)
    judgement = run(host, Stack(), Stack(), profile="quick", budget=9999)
    thorough = {name for name, check in all_checks().items() if check.thorough}
    assert not thorough & {name for launch in host.launches for name in launch.checks}
    assert {each.check for each in judgement.stacks[1].skipped if each.skip_cause == "profile"} == thorough
    assert verdicts(judgement) == ["pass", "pass"]
    assert any("quick profile" in line and "10 training checks" in line for line in coverage.not_tested(judgement))
    chosen = run(Host(), Stack(), profile="quick", only=["train/ddp"])
    assert chosen.stacks[0].checks["train/ddp"].trials
