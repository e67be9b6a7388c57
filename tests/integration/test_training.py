"""The training checks on real torch: each passes when healthy, and fails on a fault that is planted for it."""

import pytest

from releases import calibrate
from releases.results import Results
from stackproof_suites.api.registry import all_checks
from support.harness import HERE, doubled

ONCE = ("--trials", 1)
OLD_RELEASE = "2.6.0"
UPGRADE = "train/checkpoint-upgrade"
# Inductor takes a minute of a core to compile for the CPU, so test_containers.py alone runs it.
TRAINING = [name for name in all_checks() if name.startswith("train/") and name != "train/inductor"]
WITH_GRADIENTS = [name for name in TRAINING if name not in (UPGRADE, "train/behaviour")]


def outcome(result, check, stack):
    return [name for name, count in result.check(check, stack)["outcomes"].items() if count]


@pytest.fixture(scope="module")
def pair(module_cli):
    planted = doubled("training.wrong_gradients+training.misreads_others")
    return module_cli.matrix(f"{HERE},name=healthy", planted, *ONCE, only=TRAINING)


def test_a_healthy_stack_passes_every_check(pair):
    assert {name: outcome(pair, name, "healthy") for name in TRAINING} == {name: ["ok"] for name in TRAINING}
    assert (pair.verdicts, pair.code) == ({"healthy": "pass", "planted": "wrong"}, 1)
    assert pair.stack("healthy")["starts"]["trials"] == 2  # its first start, and one launch for them all


@pytest.mark.parametrize("check", WITH_GRADIENTS)
def test_a_gradient_that_is_off_by_one_percent_is_wrong(pair, check):
    assert outcome(pair, check, "planted") == ["wrong"]
    assert "step 1: gradient of" in pair.check(check, "planted")["blame"]


def test_a_value_that_is_lost_from_the_baselines_checkpoint_is_wrong_and_the_way_back_is_reported(pair):
    found = pair.check(UPGRADE, "planted")
    assert "scheduler.last_epoch, from the other stack's torch.save" in found["blame"]
    assert found["reproduce"].count("python:") == 2
    assert [each["readable"] for each in pair.stack("planted")["rollbacks"]] == [True]
    assert "Rolling back is possible" in pair.page


def test_a_lost_optimizer_state_a_lost_feature_and_a_checkpoint_that_does_not_load_are_findings(cli):
    planted = doubled("training.forgets_the_optimizer+training.no_pipelining+training.asks_others_for_more")
    result = cli.matrix(f"{HERE},name=healthy", planted, *ONCE, only=["train/pipeline", "train/checkpoint", UPGRADE])
    assert {each["check"]: each["verdict"] for each in result.stack("planted")["findings"]} == {
        "train/checkpoint": "wrong",
        "train/pipeline": "regresses",
        UPGRADE: "regresses",
    }
    unread = result.check(UPGRADE, "planted")
    assert (unread["cause"], unread["blame"]) == ("checkpoint-incompatible", None)
    assert "Missing key in checkpoint state_dict: renamed" in unread["message"]
    assert "resumed on 2 of 2 ranks, after step 3: weight" in result.check("train/checkpoint", "planted")["blame"]


def test_the_oldest_stack_runs_what_it_has_and_its_files_cross_to_the_newest(cli, oldest):
    result = cli.matrix(f"{oldest},name=old", f"{HERE},name=new", *ONCE, only=["train/ddp", UPGRADE])
    assert (result.verdicts, result.code) == ({"old": "pass", "new": "pass"}, 0)
    assert [each["readable"] for each in result.stack("new")["rollbacks"]] == [False]  # torch.save has changed
    alone = cli.matrix(oldest, *ONCE, only=["train/*", "bench/fsdp_step"])
    causes = {check["check"]: check["skip_cause"] for check in alone.json["checks"]}
    ran = [causes.pop(name) for name in ("train/ddp", "train/behaviour")]
    assert (ran, causes.pop(UPGRADE), set(causes.values())) == ([None, None], "unsupported", {"missing"})


def test_on_four_pretend_gpus_with_a_2d_mesh(pretend):
    gpus = pretend(4)
    result = gpus.matrix(gpus.named("new"), *ONCE, only=WITH_GRADIENTS)
    assert {name: outcome(result, name, "new") for name in WITH_GRADIENTS} == {name: ["ok"] for name in WITH_GRADIENTS}
    assert [note for note in result.check("train/tensor-parallel")["notes"] if "not hung" not in note] == []


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_on_an_old_release_only_its_known_defects_fail(cli, old_release, device):
    """With the tool behind `nox -s releases`, which also runs the proofs of those defects."""
    results = Results(OLD_RELEASE, device, cli.folder / device)
    calibrate.run_on(results, TRAINING, old_release)
    found = {name: result.defect and result.defect.id for name, result in results.checks().items() if result.failed}
    assert found == {"train/pipeline": "pipeline-detaches-a-view"}
    assert (set(results.open_checks()) & set(TRAINING), results.open_proofs()) == (set(), [])
    assert results.checks()["train/tensor-parallel"].trials
