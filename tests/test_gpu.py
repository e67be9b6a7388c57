"""What only a GPU can show. Run by `nox -s gpu`, or by `pytest -m gpu tests/test_gpu.py` with no Docker or network."""

import pytest

from harness import HERE, doubled
from stackproof import hardware

pytestmark = pytest.mark.gpu


@pytest.fixture
def matrix(cli):
    hardware.choose("cuda", None)  # fails where there is no GPU: a skip would read as a pass
    return lambda *arguments, **options: cli.matrix(*arguments, "--profile", "quick", device="cuda", **options)


def failures(result):
    return [check for check in result.json["checks"] if check["outcomes"]["ok"] != check["trials"]]


def test_start_up_and_conformance(matrix):
    checks = [
        "conform/*",
        "init/startup",
        "init/eager",
        "init/lazy",
        "init/ddp",
        "init/teardown",
        "init/launch-torchrun",
    ]
    result = matrix(HERE, "--trials", 1, only=checks)
    assert failures(result) == []
    assert result.json["gpu_tested"]
    assert list(result.verdicts.values()) == ["inconclusive" if result.json["shared_gpu"] else "pass"]


def test_every_mode_of_every_benchmark(matrix):
    result = matrix(
        HERE, "--trials", 1, "--sizes", "8,64K,16M", "--modes", "pipelined,blocking,graph", only=["bench/*"]
    )
    assert failures(result) == []
    rows = {(m["mode"], m["bytes"]): m for m in result.json["measurements"] if m["check"] == "bench/all_reduce"}
    for mode in ("pipelined", "blocking", "graph"):
        # Without a synchronise the time would be that of queueing, and the bandwidth beyond any link's.
        assert 0 < rows[mode, 16 << 20]["busbw_gb_s"] < 2000
    assert result.json["stacks"][0]["nccl_choices"]["transports"]


def test_a_stalled_rank_is_named_and_the_gpus_are_left_free(matrix):
    result = matrix(doubled("stall"), "--trials", 1, only=["conform/all_reduce"])
    check = result.check("conform/all_reduce")
    assert (check["outcomes"]["hang"], check["suspect_ranks"]) == (1, [1])
    hardware.refuse_busy(hardware.choose("cuda", None))


def test_the_gpus_survive_the_hazards(matrix):
    result = matrix(
        HERE, "--trials", 1, only=["hazard/duplicate-gpu", "hazard/rank-killed", "hazard/chief-only-collective"]
    )
    assert result.code == 0
    assert result.check("hazard/duplicate-gpu")["outcomes"]["error"] == 1
    assert result.check("hazard/chief-only-collective")["suspect_ranks"] == [1]
