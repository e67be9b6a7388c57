"""`bisect` on real torch. Real builds are in test_containers."""

import json
from pathlib import Path

from support.harness import doubled


def test_a_flaky_failure_is_traced_to_its_variable(cli, quickest):
    good = doubled("flaky", "good", quickest)
    bad = doubled("flaky", "bad", quickest) + ",env.A=1,env.FLAKY=1,env.Z=1"
    result = cli("bisect", good, bad, "--only", "init/rendezvous-file", "--device", "cpu", "--json")
    assert (result.code, result.json["component"], result.json["first_bad"]) == (1, "env", "FLAKY=1")
    assert [step["result"] for step in result.json["steps"]] == ["good", "bad", "good", "bad"]


def test_a_step_that_always_shows_the_symptom_is_bad_and_not_skipped(cli, quickest):
    ends = (doubled("flaky", "good", quickest), doubled("flaky", "bad", quickest) + ",env.ALWAYS=1,env.FLAKY=1")
    result = cli("bisect", *ends, "--only", "init/rendezvous-file", "--device", "cpu", "--json")
    assert (result.json["first_bad"], result.json["skipped"]) == ("ALWAYS=1", [])


def test_dry_run_lists_the_releases_and_runs_nothing(cli, quickest):
    told = cli("bisect", quickest, quickest + ",env.A=1,env.HF_TOKEN=planted", "--device", "cpu", "--dry-run", "--json")
    assert (told.code, told.json["releases"]["env"][1:]) == (0, ["A=1", "HF_TOKEN=***"])
    assert not (cli.folder / "results").exists()


def test_a_lost_collective_is_traced_too(cli, quickest):
    good = doubled("no_reduce_if_lost", "good", quickest)
    bad = doubled("no_reduce_if_lost", "bad", quickest) + ",env.A=1,env.LOST=1"
    result = cli("bisect", good, bad, "--only", "conform/reduce", "--trials", 1, "--device", "cpu", "--json")
    assert (result.json["symptom"], result.json["first_bad"]) == ("missing", "LOST=1")


def test_each_step_keeps_the_options_the_doctor_and_the_accepted_findings(cli, quickest):
    (cli.folder / "my.toml").write_text('[[accept]]\ncheck = "hazard/*"\nreason = "known"\n')
    bad = quickest + ",name=bad,env.GLOO_SOCKET_IFNAME=nope0"
    options = ("--config", "my.toml", "--ranks", 3, "--timeout", 9, "--device", "cpu")
    result = cli("bisect", quickest + ",name=good", bad, *options, "--json")
    assert result.json["symptom"] == "broken"
    manifest = json.loads(Path(result.json["steps"][0]["run"], "run.json").read_text())
    assert manifest["options"].items() >= {"config": "my.toml", "ranks": "3", "timeout": "9", "device": "cpu"}.items()
    assert "interfaces" in [line["check"] for line in manifest["doctor"]]
    assert [each["reason"] for each in manifest["accepted"]] == ["known"]
