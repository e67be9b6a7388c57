"""The team's own job, on real torch. What is judged of it is in tests/unit/test_workload_judging.py."""

import json
import statistics

import pytest

from support.harness import ROOT

JOBS = ROOT / "tests/support/jobs"
TRAINING = f"python {JOBS}/my_training.py"
CHECK = "workload/my_training"
SECTION = f"[[workload]]\nname = 'my_training'\ncommand = '{TRAINING}'\n"


def rows(result):
    return {row["stack"]: row for row in result.json["workloads"]}


def test_a_slower_job_regresses_one_that_diverges_is_wrong_and_no_secret_is_kept(cli, quickest):
    stacks = [quickest + rest for rest in (",name=old", ",name=slow,env.DELAY=0.15", ",name=nan,env.LR=1e9")]
    command = f"{TRAINING} --api-key planted-key; echo planted-key"
    result = cli.matrix(*stacks, "--workload", command, "--rounds", 6, "--threshold", "100%", only=["workload/*"])
    assert (result.code, result.verdicts) == (1, {"old": "pass", "slow": "regresses", "nan": "wrong"})
    assert rows(result)["slow"]["step_s"] >= 0.15
    assert "--workload" in result.stack("nan")["reproduce"]
    assert [path for path in cli.folder.rglob("*") if path.is_file() and b"planted-key" in path.read_bytes()] == []


def test_silent_steps_are_progress_until_they_stop(cli, quickest):
    (cli.folder / "my.toml").write_text(f"[env]\nQUIET = 1\nSTEPS = 1000000\n{SECTION}stall = 15\n")
    stacks = (quickest + ",name=old", quickest + ",name=stuck,env.STUCK=1,env.QUIET=")
    result = cli.matrix(*stacks, "--config", "my.toml", "--for", 25, "--rounds", 1, only=[CHECK])
    assert result.verdicts == {"old": "pass", "stuck": "hangs"}


def test_bisect_traces_a_wrong_loss_in_the_output_and_an_experiment_cures_it(cli, quickest):
    (cli.folder / "my.toml").write_text(SECTION + "loss_pattern = 'loss (\\S+)'\nloss_tolerance = '2%'")
    good, bad = quickest + ",name=good", quickest + ",name=bad,env.A=1,env.LR=0.01"
    options = ("--config", "my.toml", "--only", CHECK)
    found = cli("bisect", good, bad, *options, "--trials", 4, "--device", "cpu", "--json")
    assert (found.json["component"], found.json["first_bad"]) == ("env", "LR=0.01")
    cured = cli.matrix(good, bad, *options, "--trials", 1, "--try", "LR=0.1", experiments=True)
    assert "drifts" in cured.check(CHECK, "bad")["message"]
    assert {attempt["outcome"] for attempt in cured.records("attempt") if attempt["side"] == "changed"} == {"ok"}
    assert "LR=0.1: verified" in cured.err


def test_on_pretend_gpus_the_hooks_see_the_jobs_own_steps_losses_and_memory(pretend, cli):
    gpus = pretend(2)
    command = f"python -m torch.distributed.run --standalone --nproc_per_node=2 {JOBS}/mixed_precision.py"
    options = ("--workload", command, "--rounds", 1, "--mount", ".:rw")
    result = gpus.matrix(gpus.named("old", BALLAST_MIB=100), *options, only=["workload/*"])
    row = rows(result)["old"]
    assert (result.code, row["source"], row["steps"], row["gpu_bytes"] >> 20) == (0, "optimizer", 8, 100)
    own = [json.loads((cli.folder / f"losses-{rank}.json").read_text()) for rank in (0, 1)]
    by_pass = list(map(statistics.fmean, zip(*own, strict=True)))
    assert row["loss"]["median"] == pytest.approx([sum(by_pass[at : at + 2]) for at in range(0, 16, 2)], rel=1e-4)


def test_on_pretend_gpus_the_hooks_never_wait_and_time_steps_by_the_gpus_clock(pretend):
    gpus = pretend(2)
    command = f"PRETEND_CALL_US=300000 python {JOBS}/runs_ahead.py"
    result = gpus.matrix(gpus.named("old"), "--workload", command, "--rounds", 1, only=["workload/*"])
    row = rows(result)["old"]
    assert (result.code, row["steps"], len(row["loss"]["median"])) == (0, 8, 8)
    assert row["step_s"] > 0.25
