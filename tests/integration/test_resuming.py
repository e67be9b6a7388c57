"""Whether training resumes: from another release's checkpoint, from a workload's own, and after a restart."""

import shutil

import pytest

from support.harness import HERE, doubled
from support.user_jobs import JOBS

ONCE = ("--trials", 1)
UPGRADE = "train/checkpoint-upgrade"
RESUMED = "workload/job-resume"
SECTION = """[[workload]]
name = "job"
command = "python resuming_job.py {}"
step_time_pattern = 'time (\\S+) ms'
step_time_unit = "ms"
loss_pattern = 'loss (\\S+)'
"""
RESUMING = ("--checkpoint", "out", "--resume-workload", "python resuming_job.py --resume")


@pytest.fixture(scope="module")
def upgrade(module_cli, old_release):
    return module_cli.matrix(
        f"python:{old_release},name=old", f"{HERE},name=new", *ONCE, only=[UPGRADE, "train/behaviour"]
    )


def test_an_optimizer_that_has_gained_a_key_regresses_with_the_line_that_mends_it(upgrade):
    result = upgrade.check(UPGRADE, "new")
    assert (upgrade.verdicts["new"], result["cause"]) == ("regresses", "checkpoint-incompatible")
    assert "decoupled_weight_decay" in result["message"]
    assert "allow_partial_load=True" in result["message"]


def test_a_pipeline_whose_gradient_has_changed_is_listed_and_does_not_gate(upgrade):
    listed = {change["program"]: change for change in upgrade.stack("new")["behaves_differently"]}
    pipeline = listed["a pipeline's gradient over four microbatches"]
    assert (pipeline["before"], pipeline["after"], "randn" in listed) == ("16", "4", False)
    assert {finding["check"] for finding in upgrade.stack("new")["findings"]} == {UPGRADE}
    assert "Behaves differently" in upgrade.page


def test_what_changed_has_the_libraries_and_the_defaults(upgrade):
    changes = {change["name"]: change for change in upgrade.stack("new")["changes"]}
    assert [changes[name]["before"] for name in ("cuDNN", "cuBLAS", "Triton")] == ["9.1.0", "12.4.5", "3.2.0"]
    assert changes["torch.compiled_with_cxx11_abi"]["text"].endswith("False \u2192 True")


def test_objects_that_torch_now_refuses_are_a_caveat(cli, oldest):
    result = cli.matrix(f"{oldest},name=old", f"{HERE},name=new", *ONCE, only=[UPGRADE])
    assert result.verdicts == {"old": "pass", "new": "pass"}
    assert [text for text in result.json["caveats"] if "On new" in text and "weights_only=False" in text]


def test_a_sum_that_is_wrong_only_after_a_restart_is_found(cli):
    result = cli.matrix(doubled("calls.wrong_after_a_restart"), *ONCE, only=["init/restart"])
    assert result.check("init/restart")["outcomes"]["wrong"] == 1


def run_job(cli, *arguments, options="", only="workload/*"):
    shutil.copy(JOBS / "resuming_job.py", cli.folder)
    (cli.folder / "my.toml").write_text(SECTION.format(options))
    return cli.matrix(*arguments, "--config", "my.toml", "--rounds", 2, only=[only])


def test_each_stack_resumes_from_the_baselines_checkpoint_and_the_users_own_stays(cli, quickest):
    (cli.folder / "out/step").mkdir(parents=True)
    (cli.folder / "out/step/state.pickle").write_text("mine")
    names = ("healthy", "cannot-load", "forgets")
    stacks = [f"{quickest},name={name},env.FAULT={name}" for name in ("old", *names)]
    result = run_job(cli, *stacks, *RESUMING, only=RESUMED)
    worst = [[name for name, count in result.check(RESUMED, stack)["outcomes"].items() if count] for stack in names]
    assert worst == [["ok"], ["error"], ["wrong"]]
    assert result.check(RESUMED, "cannot-load")["cause"] == "checkpoint-incompatible"
    assert "the baseline's checkpoint" in result.check(RESUMED, "healthy")["shown"]
    assert [path.read_text() for path in cli.folder.glob("out/*/*")] == ["mine"]


def test_a_job_that_never_saves_or_never_reads_is_incomplete(cli, quickest):
    stacks = (f"{quickest},name=old", f"{quickest},name=new")
    unsaved = run_job(cli, *stacks, *RESUMING, options="--no-save")
    assert (unsaved.code, "no save was seen" in unsaved.check(RESUMED, "new")["reason"]) == (3, True)
    unread = run_job(cli, *stacks, "--checkpoint", "out")
    assert (unread.code, "so it did not resume" in unread.stack("new")["reasons"][0]) == (3, True)


@pytest.mark.parametrize("place", ["writable", "outside"])
def test_a_checkpoint_that_would_really_be_written_is_refused(cli, quickest, tmp_path_factory, place):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    options = ("--checkpoint", "out", "--mount", ".:rw") if place == "writable" else ("--checkpoint", elsewhere)
    result = run_job(cli, quickest, *options)
    assert (result.code, "would be real" in result.err, (cli.folder / "out").exists()) == (2, True, False)
