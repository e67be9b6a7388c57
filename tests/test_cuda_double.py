"""The CUDA path against doubles of CUDA, NCCL and nvidia-smi. These test our logic, and say nothing about GPUs."""

import pytest

from harness import doubled, gpu_double
from stackproof.hardware import Gpu
from stackproof.runtimes import containers


@pytest.fixture
def on_gpus(cli):
    def run(count, *arguments, double="cuda", only=(), **env):
        env = gpu_double(cli, count, **env)
        return cli.matrix(doubled(double), "--trials", 1, *arguments, only=only, device="auto", env=env)

    return run


def test_benchmarks_and_conformance(on_gpus):
    options = ("--sizes", "1K,1M,1G", "--dtypes", "fp32", "--modes", "pipelined,graph")
    result = on_gpus(
        4, *options, only=["bench/[!d]*", "conform/broadcast", "conform/barrier"], DOUBLE_FREE_BYTES=str(64 << 20)
    )
    assert (result.verdicts, result.json["backend"], result.json["shared_gpu"]) == ({"planted": "pass"}, "nccl", False)
    assert all(check["outcomes"]["ok"] == 1 for check in result.json["checks"])
    ours = {
        (m["ranks"], m["mode"], m["bytes"]) for m in result.json["measurements"] if m["check"] == "bench/all_reduce"
    }
    assert ours == {(4, mode, size) for mode in ("pipelined", "graph") for size in (1024, 1 << 20)}
    assert "do not fit in free memory" in result.check("bench/all_reduce")["notes"][0]
    chosen = result.stack("planted")["nccl_choices"]
    assert (chosen["transports"], chosen["algorithms"][0]["algorithm"]) == (["P2P/CUMEM"], "RING")
    assert [m["time_us"] for m in result.json["measurements"] if m["check"] == "bench/nccl_tests"] == [
        10.24,
        16.38,
        26.21,
    ]
    assert "Dashed: nccl-tests" in result.page
    assert [figure["system"] for figure in result.json["published"]] == ["4 x H200"]


def test_each_rank_binds_its_own_gpu(on_gpus):
    checks = ["init/eager", "init/lazy", "init/gpu-subset", "init/two-jobs", "init/ddp", "hazard/duplicate-gpu"]
    result = on_gpus(8, "--gpus", "4,5,6,7", only=checks)
    assert [check["outcomes"]["ok"] for check in result.json["checks"]] == [1, 1, 1, 1, 1, 0]
    assert "Duplicate GPU" in result.check("hazard/duplicate-gpu")["message"]
    assert result.stack("planted")["observed"]["env"]["CUDA_VISIBLE_DEVICES"] == "GPU-0004,GPU-0005,GPU-0006,GPU-0007"


def test_one_gpu_is_shared_and_at_best_inconclusive(on_gpus):
    result = on_gpus(1, "--sizes", "1K", only=["init/startup", "bench/all_reduce"])
    assert (result.verdicts, result.json["shared_gpu"], result.code) == ({"planted": "inconclusive"}, True, 0)
    assert result.stack("planted")["nccl_choices"]["transports"] == ["NET/Socket"]


def test_trials_run_cold_where_the_import_starts_cuda(on_gpus):
    result = on_gpus(2, double="cuda+cuda_on_import", only=["init/startup"])
    assert [(trial["launcher"], trial["outcome"]) for trial in result.records()] == [("cold", "ok")]
    assert any("fresh interpreters" in note for note in result.json["notes"])


def test_an_abort_after_a_watchdog_line_is_an_error_timed_from_that_line(on_gpus):
    check = on_gpus(2, "--timeout", 1, double="cuda+watchdog", only=["hazard/chief-only-collective"]).json["checks"][0]
    assert check["outcomes"]["error"] == 1
    assert check["failed_after_s"] < 3  # the abort itself comes at 3 s at the earliest


def test_a_wrecked_gpu_stops_the_run_and_is_named(on_gpus):
    checks = ["hazard/rank-stopped", "hazard/exit-without-destroy"]
    result = on_gpus(8, "--gpus", "4,5", "--timeout", 1, double="cuda+wrecks_gpu", only=checks)
    assert (result.verdicts, result.code) == ({"planted": "incomplete"}, 3)
    assert "GPU 5 after hazard/rank-stopped" in result.stack("planted")["reasons"][0]
    assert result.check("hazard/exit-without-destroy")["trials"] == 0


def test_busy_and_unknown_gpus_are_refused(on_gpus):
    busy = on_gpus(2, DOUBLE_BUSY_GPU="1")
    assert (busy.code, "GPU 1" in busy.err, "--allow-busy" in busy.err) == (2, True, True)
    assert "--gpus 0,1" in on_gpus(2, "--gpus", "0,5").err
    assert "a GPU per rank" in on_gpus(2, "--ranks", "4").err


def test_containers_ask_for_exactly_the_chosen_gpus():
    gpus = [Gpu(index, f"GPU-{index}", "", "", 0, 0) for index in (4, 5)]
    plain, cdi = (containers.gpu_request(gpus, cdi) for cdi in (False, True))
    assert (plain["DeviceIDs"], plain["Count"], plain["Capabilities"]) == (["GPU-4", "GPU-5"], 0, [["gpu"]])
    assert (cdi["Driver"], cdi["DeviceIDs"]) == ("cdi", ["nvidia.com/gpu=4", "nvidia.com/gpu=5"])
