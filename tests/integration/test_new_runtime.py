"""A runtime that is one file and one row of the table runs whole commands, with a stream and no shared folder."""

import sys

import pytest

from support.harness import ROOT, Cli, loopback_only, wait_until

# Takes the place of the words up to `-m stackproof`, which come first among its arguments.
WITH_THE_ROW = f"""
import sys
sys.path.append({str(ROOT / "tests")!r})
from stackproof.options.runtimes import RUNTIMES
RUNTIMES["pipe"] = "support.pipe_runtime:PipeRuntime"
from stackproof import cli
del sys.argv[1 : sys.argv.index("stackproof") + 1]
cli.main()
"""


@pytest.fixture
def piped(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return Cli(tmp_path, prefix=[*loopback_only(), sys.executable, "-c", WITH_THE_ROW])


def left_behind(cli):
    return list(cli.folder.glob("tmp/stackproof-*"))


@pytest.mark.parametrize("nodes", [0, 2])
def test_a_matrix_runs_over_a_pipe(piped, quickest, nodes):
    options = ("--runtime", "pipe", "--trials", 2)
    result = piped.matrix(quickest, *options, only=["init/startup"], env={"PIPE_NODES": str(nodes)})
    assert (result.code, list(result.verdicts.values())) == (0, ["pass"]), result.err
    trials = result.records()
    assert [trial["outcome"] for trial in trials] == ["ok", "ok"]
    assert {trial.get("nodes", 1) for trial in trials} == {max(nodes, 1)}
    assert not left_behind(piped)


def test_a_watched_jobs_output_comes_through_the_pipe(piped, quickest):
    job = ("sh", "-c", "seq 50000; exit 5")
    result = piped("watch", quickest, "--runtime", "pipe", "--device", "cpu", "--json", "--", *job)
    numbers = [int(line) for line in result.err.splitlines() if line.isdigit()]
    assert (len(numbers), sum(numbers)) == (50000, sum(range(50001)))
    assert "status 5" in result.records()[0]["message"]


def test_a_stack_that_cannot_import_torch_is_broken(piped, quickest, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('planted')")
    result = piped.matrix(f"{quickest},name=bad,env.PYTHONPATH={tmp_path}", "--runtime", "pipe", only=["init/startup"])
    assert result.verdicts == {"bad": "broken"}
    assert "planted" in result.err


def test_the_stack_ends_when_the_host_is_killed(piped, quickest):
    options = ("--runtime", "pipe", "--device", "cpu", "--only", "init/startup", "--trials", 1000)
    host = piped.start("matrix", quickest, *options)
    wait_until(lambda: '"trial"' in piped.recorded())
    host.kill()
    host.communicate()
    wait_until(lambda: not piped.processes())
    assert not [path for path in left_behind(piped) if path.is_dir()]
