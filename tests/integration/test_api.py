"""The Python API and --verbose, on real torch."""

from pathlib import Path

import stackproof
from stackproof.system import version


def test_matrix_gives_a_summary(quickest, tmp_path):
    folders = {"results": tmp_path / "results", "reports": tmp_path / "reports"}
    summary = stackproof.matrix(quickest, only=["init/startup"], trials=1, ranks=2, device="cpu", **folders)
    assert isinstance(summary, stackproof.Summary)
    assert [stack.verdict for stack in summary.stacks] == ["pass"]
    assert summary.stackproof_version == version.installed()
    assert Path(summary.report).is_file()


def test_build_gives_what_each_stack_loads(quickest):
    (stack,) = stackproof.build(quickest + ",name=mine").stacks
    assert (stack.name, stack.broken, stack.build.runtime) == ("mine", None, "in place")
    assert stack.observed.torch


def test_verbose_shows_commands_and_jobs_without_secrets(cli, quickest):
    stack = quickest + ",env.HF_TOKEN=planted-token"
    result = cli.matrix(stack, "--verbose", "--trials", 1, only=["init/startup"])
    lines = [line for line in result.err.splitlines() if " debug: " in line]
    assert any("running" in line and "supervise" in line for line in lines)
    assert any("sending" in line and "init/startup on 2 ranks" in line for line in lines)
    assert "planted-token" not in result.err
    assert result.json["exit_code"] == 0
