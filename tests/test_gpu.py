"""What only a GPU can show. Run by `nox -s gpu`, or by `pytest -m gpu tests/test_gpu.py` with no Docker or network.

One matrix of 13 launches and one watched job serve all the tests, so that eight GPUs need only minutes.
"""

import sys

import pytest

from harness import HERE, ROOT, Cli
from stackproof import hardware

pytestmark = pytest.mark.gpu

STARTS = ("startup", "eager", "lazy", "ddp", "teardown", "gpu-subset", "two-jobs", "launch-torchrun")
HAZARDS = ("duplicate-gpu", "chief-only-collective", "rank-stopped")
MODES = ("pipelined", "blocking", "graph")


@pytest.fixture(scope="module")
def gpus():
    return hardware.choose("cuda", None)  # fails where there is none: a skip would read as a pass


@pytest.fixture(scope="module")
def run(gpus, tmp_path_factory):
    checks = ["bench/[!n]*", "conform/*", *(f"init/{n}" for n in STARTS), *(f"hazard/{n}" for n in HAZARDS)]
    options = ("--profile", "quick", "--trials", 1, "--sizes", "8,64K,16M", "--modes", ",".join(MODES))
    return Cli(tmp_path_factory.mktemp("gpu")).matrix(HERE, *options, only=checks, device="cuda")


def test_the_doctor_reads_the_real_driver(cli, gpus):
    lines = {line["check"]: line["status"] for line in cli("doctor", HERE, "--json").json["checks"]}
    assert [lines[name] for name in ("driver", "architecture", "busy-gpus")] == ["ok"] * 3
    assert (lines["peer-access"] == "could not check") == (len(gpus) == 1)


def test_correct_programs_are_ok(run, gpus):
    correct = [check for check in run.json["checks"] if not check["check"].startswith("hazard/")]
    assert [check for check in correct if check["outcomes"]["ok"] != check["trials"]] == []
    skipped = {check["check"] for check in correct if not check["trials"]}
    assert skipped == (set() if len(gpus) >= 4 else {"init/gpu-subset", "init/two-jobs"})
    assert (run.json["gpu_tested"], run.json["shared_gpu"], run.code) == (True, len(gpus) == 1, 0)
    assert list(run.verdicts.values()) == ["pass" if len(gpus) > 1 else "inconclusive"]


def test_every_mode_waits_for_the_gpu(run):
    rows = {(m["mode"], m["bytes"]): m for m in run.json["measurements"] if m["check"] == "bench/all_reduce"}
    # Without a synchronise the time would be that of queueing, whatever the size.
    assert all(rows[mode, 16 << 20]["time_us"] > 1.2 * rows[mode, 8]["time_us"] for mode in MODES)


def test_nccls_own_words_are_read(run):
    stack = run.json["stacks"][0]
    assert stack["nccl_choices"]["transports"]
    assert stack["nccl_choices"]["version"] == stack["observed"]["nccl_loaded"]


def test_hazards_name_their_rank_and_leave_the_gpus_free(run, gpus):
    assert run.check("hazard/duplicate-gpu")["outcomes"]["error"] == 1
    assert 1 in run.check("hazard/chief-only-collective")["suspect_ranks"]
    assert run.check("hazard/rank-stopped")["suspect_ranks"] == [max(len(gpus), 2) - 1]
    assert hardware.busy(hardware.choose("cuda", None)) == ""


def test_watch_names_the_rank_that_nccl_waits_for(cli, gpus):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    result = cli("watch", "--stall", 45, "--json", "--", *launcher, ROOT / "tests/jobs/job.py", "stalls_on_gpus")
    check = result.check("watch/command")
    assert (check["outcomes"]["hang"], check["suspect_ranks"], check["cause"]) == (1, [1], "straggler-timeout")
    assert result.records()[0]["evidence"]["ranks"][0]["flight_recorder"]
    assert hardware.busy(hardware.choose("cuda", None)) == ""
