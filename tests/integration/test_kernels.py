"""The checks of kernels and of serving on real torch: each passes when healthy, and fails on a planted fault."""

import pytest

from stackproof_suites.api.registry import all_checks
from support.harness import HERE, doubled

ONCE = ("--trials", 1)
COMPUTE = [name for name in all_checks() if name.startswith("compute/")]
SERVING = ["conform/groups", "conform/bursts", "bench/grouped_calls", "bench/two_communicators"]


def outcome(result, check, stack=None):
    return [name for name, count in result.check(check, stack)["outcomes"].items() if count]


def findings(result, stack):
    return {finding["check"]: finding for finding in result.stack(stack)["findings"] if finding["gates"]}


@pytest.fixture(scope="module")
def pair(module_cli):
    faults = ("wrong_attention", "wrong_gradients", "optimizer_forgets_the_decay", "refuses_long_sequences")
    planted = doubled("+".join(f"compute.{name}" for name in faults))
    return module_cli.matrix(f"{HERE},name=healthy", planted, *ONCE, "--threshold", "99%", only=["compute/*"])


def test_a_healthy_stack_passes_and_every_case_has_its_figures(pair):
    assert {name: outcome(pair, name, "healthy") for name in COMPUTE} == {name: ["ok"] for name in COMPUTE}
    rows = {row["title"]: row for row in pair.json["kernels"] if row["stack"] == "healthy"}
    assert len(rows) > 50
    assert all(row["time_us"] > 0 and row["peak_bytes"] is not None for row in rows.values())
    assert "flash_attention" in rows["causal attention in bfloat16"]["backend"]
    assert rows["fused AdamW in float32"]["backend"].endswith("_fused_adamw_")
    assert "a linear layer in tf32 left out: needs a GPU" in pair.check("compute/matmul", "healthy")["notes"]
    assert pair.json["measurements"] == []


@pytest.mark.parametrize(
    ("check", "what"),
    [
        ("compute/attention", "the output, of causal attention in float32"),
        ("compute/matmul", "the gradient of the input, of a linear layer"),
        ("compute/convolution", "the gradient of the input, of a 3-D"),
        ("compute/norms", "the gradient of the input, of layer_norm"),
        ("compute/operators", "the gradient of the logits, of cross_entropy"),
        ("compute/optimizer", "the weights, after 3 steps"),
        ("compute/transformer-step", "the gradient of embedding"),
    ],
)
def test_a_small_error_in_a_value_or_a_gradient_is_wrong(pair, check, what):
    result = pair.check(check, "planted")
    assert (outcome(pair, check, "planted"), result["cause"]) == (["wrong"], "kernel-wrong")
    assert what in result["blame"]


def test_an_input_that_only_the_candidate_refuses_is_lost(pair):
    assert pair.check("compute/large-inputs", "planted")["lost"] == ["an LSTM of over 2^16 steps in float32"]


def test_a_fault_that_needs_three_conditions_is_found_and_one_that_raises_spares_the_other_cases(cli):
    planted = doubled("compute.attention_overflows_at_an_edge+compute.failing_operator+compute.one_wrong_element")
    checks = ["compute/attention", "compute/attention-edges", "compute/operators", "compute/convolution"]
    result = cli.matrix(planted, *ONCE, only=checks)
    assert [outcome(result, check) for check in checks] == [["ok"], ["wrong"], ["error"], ["wrong"]]
    assert "192 queries on 192 keys, mask boolean" in result.check("compute/attention-edges")["blame"]
    assert result.check("compute/operators")["message"].startswith("avg_pool2d in bfloat16 fails: RuntimeError")
    assert "an LSTM in float32" in result.check("compute/operators")["shown"]


def test_a_slow_convolution_regresses_with_its_backend_and_a_larger_norm_with_its_peak(cli):
    planted = doubled("compute.slow_convolution+compute.greedy_norm")
    checks = ["compute/convolution", "compute/norms"]
    result = cli.matrix(f"{HERE},name=healthy", planted, "--rounds", 4, "--threshold", "50%", only=checks)
    assert (result.verdicts["planted"], sorted(findings(result, "planted"))) == ("regresses", checks)
    slower = result.check("compute/convolution", "planted")
    assert slower["cause"] == "backend-changed"
    assert "mkldnn_convolution \u2192" in slower["diagnosis"]["evidence"][0]
    assert "peak host memory of group_norm" in findings(result, "planted")["compute/norms"]["text"]
    assert 'id="kernels"' in result.page


def test_the_oldest_stack_runs_the_cases_that_it_has(cli, oldest):
    result = cli.matrix(oldest, *ONCE, only=["compute/*", "packages/*", "train/behaviour", *SERVING])
    assert (result.code, result.check("compute/attention")["skip_cause"]) == (0, "missing")
    assert "a linear layer in float32" in result.check("compute/matmul")["shown"]


def test_wrong_groups_bursts_and_overlapping_calls_are_found(cli):
    planted = doubled("calls.wrong_subgroups+calls.drops_a_small_broadcast+calls.wrong_when_asynchronous")
    result = cli.matrix(f"{HERE},name=healthy", planted, *ONCE, "--threshold", "99%", only=SERVING)
    assert [outcome(result, check, "healthy") for check in SERVING] == [["ok"]] * len(SERVING)
    assert [outcome(result, check, "planted") for check in SERVING] == [["wrong"]] * len(SERVING)
    assert "all_reduce in new_subgroups" in result.check("conform/groups", "planted")["blame"]


def test_on_pretend_gpus_a_lost_replay_is_wrong_and_symmetric_memory_is_skipped_with_the_reason(pretend):
    gpus = pretend(4)
    checks = ["conform/graph-replay", "conform/groups", "conform/symmetric-memory"]
    result = gpus.matrix(gpus.planted("calls.drops_a_replay"), *ONCE, only=checks)
    assert [outcome(result, check) for check in checks] == [["wrong"], ["ok"], []]
    assert "a working split_group" in result.check("conform/groups")["shown"]
    assert "NVLink" in result.check("conform/symmetric-memory")["reason"]
