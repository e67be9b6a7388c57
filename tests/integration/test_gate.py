"""Jobs that were once passed without grounds, and harmless ones that were once rejected."""

import json
import re
import shutil
import sys
import venv

import pytest

from support.harness import HERE, doubled
from support.user_jobs import JOBS

ONCE = ("--rounds", 1)


@pytest.fixture
def cli(cli):
    shutil.copytree(JOBS / "gate", cli.folder, dirs_exist_ok=True)
    return cli


@pytest.fixture
def pair(quickest):
    return f"{quickest},name=old", f"{quickest},name=new,env.CANDIDATE=1"


def findings(result, stack="new"):
    return {each["check"].partition("/")[2]: each["verdict"] for each in reversed(result.stack(stack)["findings"])}


def test_printed_losses_and_steps(cli, pair):
    only = [f"workload/{name}" for name in ("diverges", "flat", "nan", "killed")]
    result = cli.matrix(*pair, "--config", "printed.toml", *ONCE, only=only)
    found = {each["check"]: each["verdict"] for each in result.stack("new")["findings"] if each["gates"]}
    assert (list(map(found.get, only)), result.code) == (["wrong", "wrong", "wrong", "regresses"], 1)
    assert "no torch was seen" in result.json["answer_detail"]
    assert "Loss: flat" in result.page
    lenient = cli("report", "--loss-tolerance", "300%", "--json")
    assert lenient.check("workload/flat", "new")["outcomes"]["ok"] == 1


def test_a_slow_stretch_and_a_pause_are_slowdowns_and_a_twin_with_no_seed_is_nothing(cli, pair):
    only = ["workload/late", "workload/pause", "workload/unseeded"]
    result = cli.matrix(*pair, "--config", "printed.toml", "--rounds", 6, only=only)
    assert findings(result) == {"late": "regresses", "pause": "regresses"}


def test_the_hooks_see_a_loss_that_rises_and_a_job_that_ends_early_even_in_a_script(cli, quickest):
    (cli.folder / "run.sh").write_text("python faulty_training.py diverges gives-up killed | tee log.txt\n")
    stacks = [f"{quickest},name={fault},env.FAULT={fault}" for fault in ("none", "diverges", "gives-up", "killed")]
    result = cli.matrix(*stacks, "--workload", "sh run.sh", *ONCE, only=["workload/*"])
    assert result.verdicts == {"none": "pass", "diverges": "wrong", "gives-up": "regresses", "killed": "regresses"}
    assert "it ended after 30 steps" in result.stack("gives-up")["decision"]


def test_a_baseline_that_never_ran_the_job_exits_3_and_a_rule_for_a_slowdown_accepts_no_crash(cli, pair):
    unseen = cli.matrix(*pair, "--config", "accepted.toml", *ONCE, only=["workload/train"])
    assert (unseen.verdicts["new"], unseen.code) == ("incomplete", 3)
    assert cli.matrix(*pair, "--config", "accepted.toml", *ONCE, only=["workload/acc"]).code == 1


def test_a_mistyped_command_stops_the_run_after_one_launch_of_each_stack(cli, pair):
    result = cli.matrix(*pair, "--workload", "python trian.py", only=["workload/*", "init/rendezvous-file"])
    assert (result.code, "No such file or directory" in result.err) == (2, True)
    assert cli.recorded().count('"kind":"trial"') == 2


def test_the_same_where_a_script_hides_the_failure(cli, pair):
    result = cli.matrix(*pair, "--workload", "python -c 'import trian'; echo done", only=["workload/*"])
    assert (result.code, "its Python program failed" in result.err) == (2, True)


def test_a_job_that_loads_another_torch_is_refused(cli, oldest):
    command = f"{oldest.removeprefix('python:')} faulty_training.py"
    result = cli.matrix(f"{oldest},name=old", f"{HERE},name=new", "--workload", command, only=["workload/*"])
    assert (result.code, "not that of the stack new" in result.err, f"`{command}`" in result.err) == (2, True, True)


def test_a_launcher_from_a_third_environment_is_refused(cli, pair):
    venv.create(cli.folder / "third")
    launcher = cli.folder / "third/bin/accelerate"
    launcher.write_text(f"#!{cli.folder}/third/bin/python\nimport runpy, sys\nrunpy.run_path(sys.argv[2])\n")
    launcher.chmod(0o755)
    path = {"PATH": f"{launcher.parent}:/usr/bin:/bin:/usr/sbin"}
    result = cli.matrix(*pair, "--config", "which_stack.toml", only=["workload/*"], env=path)
    assert (result.code, "the stack has no accelerate" in result.err) == (2, True), result.err


def test_each_launch_resumes_from_the_users_own_checkpoint(cli, pair):
    (cli.folder / "checkpoint.txt").write_text("1000 written by the user\n")
    result = cli.matrix(*pair, "--config", "resumes.toml", "--rounds", 2, only=["workload/*"])
    assert len({launch["last_loss"] for row in result.json["workloads"] for launch in row["by_launch"]}) == 1
    assert (cli.folder / "checkpoint.txt").read_text() == "1000 written by the user\n"


def test_a_job_that_never_ends_gets_a_limit(cli, quickest):
    cli._first = "from stackproof.planning import workloads; workloads.DEFAULT_LIMIT_S = 2"
    endless = "while true; do echo 5 tokens/s; sleep 0.1; done"
    result = cli.matrix(quickest, "--workload", endless, *ONCE, only=["workload/*"])
    assert (result.code, result.json["workloads"][0]["by_launch"][0]["ended_by_limit"]) == (0, True)
    assert "has a time limit of 2 s" in result.err


INFERENCE = """
import os, torch
torch.manual_seed(0)
logits = torch.randn(3000, 8) * (1 + float(os.environ.get("ERROR", 0)))
print("12.5 tokens/s")
if os.environ.get("EXIT"):
    raise SystemExit(1)
torch.save({"logits": logits, "tokens": logits.argmax(1)}, "out.pt")
"""


def test_inference_is_judged_by_its_throughput_and_its_output_files(cli, quickest):
    (cli.folder / "generate.py").write_text(INFERENCE)
    faults = {"old": "A=1", "rounds": "ERROR=1e-5", "off": "ERROR=0.1", "exits": "EXIT=1"}
    stacks = [f"{quickest},name={name},env.{variable}" for name, variable in faults.items()]
    job = ("--workload", "python generate.py | tee log.txt", "--output", "out.pt")
    result = cli.matrix(*stacks, *job, *ONCE, only=["workload/*"])
    assert result.verdicts == {"old": "pass", "rounds": "inconclusive", "off": "wrong", "exits": "regresses"}
    row = result.json["workloads"][0]
    assert (row["throughput"], row["outputs"], row["wall_s"] > 0, row["host_bytes"] > 0) == (
        12.5,
        ["out.pt"],
        True,
        True,
    )


def test_on_pretend_gpus_inference_has_its_memory_and_a_job_off_the_gpu_does_not_pass(pretend):
    gpus = pretend(2)
    job = "import os, torch; torch.empty(100 << 20, dtype=torch.uint8, device=os.environ.get('ON', 'cuda'))"
    stacks = gpus.named("old"), gpus.named("new", ON="cpu")
    result = gpus.matrix(*stacks, "--workload", f'python -c "{job}"', *ONCE, only=["workload/*"])
    assert result.json["workloads"][0]["gpu_bytes"] >> 20 == 100
    assert (result.verdicts["new"], result.check("workload/python", "new")["lost"]) == ("regresses", ["a GPU"])


def test_with_accumulation_the_loss_is_the_one_that_trainer_logs(cli):
    result = cli.matrix(
        HERE, "--workload", "python accumulating_trainer.py --accum 4 --steps 5", *ONCE, only=["workload/*"]
    )
    (log,) = cli.folder.glob("results/*/logs/*workload*")
    logged = float(re.search(r"'loss': '?([\d.]+)", log.read_text())[1])  # the mean of the five steps
    loss = result.json["workloads"][0]["loss"]["median"]
    assert (len(loss), sum(loss) / 5) == (5, pytest.approx(logged, rel=1e-3))


def test_a_candidate_that_has_lost_a_type_a_reduction_or_a_form_regresses(cli):
    checks = ["conform/all_reduce", "conform/all_gather"]
    result = cli.matrix(f"{HERE},name=old", doubled("calls.lacks_parts", "new"), "--trials", 1, only=checks)
    assert (findings(result), result.code) == ({"all_reduce": "regresses", "all_gather": "regresses"}, 1)
    assert {"all_reduce of bfloat16", "all_reduce with MAX"} < set(result.check(checks[0], "new")["lost"])
    assert "all_gather_into_tensor" in result.check(checks[1], "new")["lost"]


OWN_CHECKS = """
import os, torch
from stackproof_suites.api.rank import Unsupported
from stackproof_suites.api.registry import check

@check("team/needs-package", "Cannot reach ckpt7.corp.example (10.1.2.3) at /home/alice/acme", joined=True)
def needs_package(rank):
    if os.environ.get("CANDIDATE"):
        raise Unsupported("our_kernels is not installed")

@check("team/says-less", "It returns early where it should fail", joined=True)
def says_less(rank):
    rank.expect(torch.ones(1), [1], "the weights, in process %d" % os.getpid())
    if not os.environ.get("CANDIDATE"):
        rank.expect(torch.ones(1), [1], "the fused weights")
"""


def test_an_own_check_that_the_candidate_skips_or_does_less_in_is_no_pass(cli, pair):
    (cli.folder / "ours.py").write_text(OWN_CHECKS)
    (cli.folder / "my.toml").write_text('checks_file = "ours.py"\n')
    result = cli.matrix(*pair, "--config", "my.toml", "--trials", 1, only=["team/*"])
    assert findings(result) == {"needs-package": "incomplete", "says-less": "regresses"}
    assert result.check("team/says-less", "new")["lost"] == ["the fused weights"]
    cli("publish", "./site", "--redact")
    assert not re.search(r"ckpt7|10\.1\.2\.3|alice", published(cli))


def published(cli, site="site"):
    return "".join(path.read_text() for path in (cli.folder / site).rglob("*") if path.is_file())


def test_what_a_job_prints_is_stored_and_is_published_only_on_request(cli):
    fails = f'sh prints_secrets.sh; {sys.executable} -c \'raise ValueError("Zq" + "-printed")\''
    result = cli("watch", "--device", "cpu", "--json", "--", "sh", "-c", fails)
    assert "Zq-printed" in json.dumps(result.json)
    assert "madeup" not in cli.recorded()
    cli("publish", "./site")
    assert not re.search(r"Zq-printed|privhost|Acme|MAX_TOKENS", published(cli))
    cli("publish", "./open", "--with-output", "--redact")
    assert "Zq-printed" in published(cli, "open")
    assert re.findall(r"privhost[1-35-6]|Merger|client list|acme-private/x", published(cli, "open")) == []
