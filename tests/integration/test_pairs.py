"""Starts on pairs, the provisional report and --fail-fast, on pretend GPUs. These test our logic, and no GPU."""

import json

import pytest

from support.harness import Cli, doubled, wait_until

# A start on all GPUs hangs where a link is broken, and the first one would get 300 s.
SHORT_DEADLINES = (
    "from stackproof.planning import deadlines as d; d.FLOOR_S['cuda'] = d.FIRST_START_LIMIT_S['cuda'] = 8"
)


@pytest.fixture
def cli(tmp_path, request):
    return Cli(tmp_path, first=SHORT_DEADLINES if "broken_link" in request.node.name else None)


def test_every_pair_starts_and_is_counted_apart_from_the_full_starts(pretend):
    gpus = pretend(8)
    result = gpus.matrix(gpus.named("new"), "--gpus", "1,3,4,6", "--trials", 12, only=["init/pairs"])
    stack = result.stack("new")
    assert (result.code, stack["starts"]["trials"]) == (0, 1)
    counted = stack["pair_starts"]
    assert (counted["trials"] >= 12, counted["failures"], counted["pairs"]) == (True, 0, 6)
    assert counted["bound"] == pytest.approx(1 - 0.05 ** (1 / counted["trials"]), abs=1e-4)
    assert {gpu["index"] for trial in result.records() for gpu in trial["pair"]} == {1, 3, 4, 6}
    assert "neither NVLS nor a full ring" in result.page


def test_a_broken_link_is_the_hosts_and_is_named(pretend):
    gpus = pretend(8, PRETEND_BROKEN_P2P="2+5")
    result = gpus.matrix(gpus.named("new"), "--gpus", "1,2,4,5", "--trials", 60, only=["init/pairs"])
    assert (result.verdicts, result.code) == ({"new": "inconclusive"}, 1), result.err
    assert [part["gpus"] for part in result.json["bad_gpus"]] == [[2, 5]]
    assert result.json["answer"] == "The host is at fault: the link between GPUs 2 and 5"
    assert result.stack("new")["pair_starts"]["failures"] == 0
    assert result.stack("new")["diagnosis"]["points_at"]["at"] == "host"


def test_a_provisional_report_comes_early_and_the_final_one_takes_its_place(cli, quickest):
    checks = ("--only", "init/startup", "--only", "conform/barrier", "--only", "bench/all_reduce")
    stacks = (f"{quickest},name=old", f"{quickest},name=new")
    waits = ("--only", "workload/*", "--workload", f"until [ -e {cli.folder}/go ]; do sleep 0.1; done")
    options = ("--trials", 1, "--sizes", "8,64K", "--device", "cpu", "--mount", f"{cli.folder}:rw", "--json")
    process = cli.start("matrix", *stacks, *checks, *waits, *options)
    wait_until(lambda: list(cli.folder.glob("reports/*/index.html")))
    (page,) = cli.folder.glob("reports/*/index.html")
    early = json.loads(page.with_name("summary.json").read_text())
    assert "Provisional: no finding so far" in page.read_text()
    (cli.folder / "go").touch()
    result = cli.finish(process)
    assert (early["provisional"], early["exit_code"], early["newest_safe"]) == (True, 3, None)
    titles = [column["title"] for column in early["table"]["columns"]]
    assert {"Peak bandwidth", "Latency", "Failed starts", "Data"} <= set(titles)
    assert "Provisional: no finding so far" in result.err and "right, in 3 checks" in result.err
    assert (result.json["provisional"], "Provisional" in page.read_text()) == (False, False)


def test_fail_fast_stops_at_a_finding_and_resume_finishes_the_run(cli, quickest):
    stacks = (f"{quickest},name=old", doubled("one_element", "new", quickest))
    result = cli.matrix(
        *stacks, "--fail-fast", "--ranks", 3, "--trials", 1, only=["conform/all_reduce", "init/rendezvous-file"]
    )
    assert (result.verdicts["new"], result.code) == ("wrong", 1)
    assert [result.check("init/rendezvous-file", name)["skip_cause"] for name in ("old", "new")] == ["fail-fast"] * 2
    resumed = cli("matrix", "--resume", result.json["run"], "--json")
    assert [resumed.check("init/rendezvous-file", name)["trials"] > 0 for name in ("old", "new")] == [True, True]
