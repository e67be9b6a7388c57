"""Causes and experiments, on real torch and on pretend GPUs."""

import shlex

from support.harness import HERE, doubled


def test_a_wrong_interface_is_named_and_its_remedy_verified_without_help(cli):
    stacks = (HERE + ",name=old", HERE + ",name=new,env.GLOO_SOCKET_IFNAME=eth9")
    result = cli.matrix(*stacks, "--trials", 5, only=["init/startup"], experiments=True)
    check = result.check("init/startup", "new")
    remedy = check["remedy"]
    assert (check["cause"], remedy["env"], remedy["verified"]) == (
        "interface-not-found",
        {"GLOO_SOCKET_IFNAME": "lo"},
        True,
    )
    assert (remedy["changed"], remedy["unchanged"]) == ({"trials": 5, "failed": 0}, {"trials": 5, "failed": 5})
    assert (remedy["bandwidth"]["against"], remedy["bandwidth"]["ratio"] > 0) == ("baseline", True)
    assert [a["side"] for a in result.records("attempt")][:4] == ["changed", "unchanged", "unchanged", "changed"]
    assert (result.verdicts["new"], result.code, result.stack("new")["remedy"]) == ("broken", 1, remedy)
    assert check["diagnosis"]["points_at"]["at"] == "variables"
    assert [line["status"] for line in result.json["doctor"] if line["check"] == "interfaces"] == ["failure"]
    again = cli(*shlex.split(check["reproduce"])[1:], "--experiment-budget", "0", "--json")
    assert again.check("init/startup")["cause"] == "interface-not-found"


def test_the_users_settings_go_first_and_a_slowdown_is_cured(cli, quickest):
    stacks = (quickest + ",name=old", doubled("slow_unless_cured", stack=quickest))
    options = ("--sizes", "1K", "--modes", "pipelined", "--try", "USELESS=1", "--try", "CURED=1")
    result = cli.matrix(*stacks, *options, only=["bench/all_reduce"], experiments=True)
    check = result.check("bench/all_reduce", "planted")
    assert [(e["env"], e["verified"]) for e in check["experiments"]] == [
        ({"USELESS": "1"}, False),
        ({"CURED": "1"}, True),
    ]
    assert (check["remedy"]["time_ratio"] < 0.5, result.verdicts["planted"]) == (True, "regresses")


def test_a_hang_is_narrowed_to_its_gpus_and_cured_by_experiment(pretend):
    gpus = pretend(4, PRETEND_GPU_MIB=1024)  # too small for the 256 MiB all-reduce that prices a cure
    options = {"only": ["init/rendezvous-file"], "experiments": True, "impatient": True}
    result = gpus.matrix(gpus.planted("bad_link"), "--trials", 1, **options)
    check = result.check("init/rendezvous-file")
    assert (check["cause"], check["remedy"]["env"], check["remedy"]["verified"]) == (
        "p2p-broken",
        {"NCCL_P2P_DISABLE": "1"},
        True,
    )
    assert sorted(pair["gpus"] for pair in check["gpu_pairs"] if pair["outcome"] != "ok") == [[0, 2], [1, 2], [2, 3]]
    assert "GPU 2 is in all of them" in result.page
