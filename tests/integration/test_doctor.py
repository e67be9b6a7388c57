"""`doctor` on this host and on pretend GPUs."""

from support.harness import HERE


def statuses(result):
    assert all(line["fix"] for line in result.json["checks"] if line["status"] != "ok")
    return {
        (line["check"], line["stack"]) if line["stack"] else line["check"]: line["status"]
        for line in result.json["checks"]
    }


def test_what_cannot_be_checked_is_not_ok_and_nothing_is_written(cli):
    result = cli("doctor", HERE + ",name=here", "--device", "cpu", "--json")
    found = statuses(result)
    gpu_lines = (
        "gpu-toolkit",
        ("driver", "here"),
        ("architecture", "here"),
        "busy-gpus",
        "peer-access",
        "acs",
        "iommu",
    )
    assert {found[name] for name in gpu_lines} == {"could not check"}
    assert {"engine", "shm", "memlock", "interfaces", "name-lookups", "disk"} <= set(found)
    assert (result.code, list(cli.folder.iterdir())) == (0, [])


def test_stacks_against_the_driver_and_the_gpus(cli, pretend):
    odd = pretend(3, PRETEND_SMI_DRIVER="550.54.15", PRETEND_SMI_CAPABILITY="10.0", PRETEND_SMI_LONELY_GPU=2)
    odd.occupy(1)
    result = cli("doctor", "torch=2.5.1,name=old", HERE + ",name=new", "--json", env=odd.env)
    found = statuses(result)
    assert [found[check, stack] for stack in ("old", "new") for check in ("driver", "architecture")] == [
        "ok",
        "failure",
        "failure",
        "ok",
    ]
    assert [found[name] for name in ("busy-gpus", "peer-access", "topology", "acs")] == ["warning"] * 4
    assert (result.code, "0+2, 1+2" in result.out) == (1, True)
    healthy = statuses(cli("doctor", HERE, "--json", env=pretend(2, DOUBLE_ACS="-").env))
    assert [healthy[name] for name in ("busy-gpus", "peer-access", "topology", "acs")] == ["ok"] * 4


def test_a_dead_driver_is_a_line_and_not_an_error(cli, pretend):
    result = cli("doctor", HERE, "--device", "cuda", "--json", env=pretend(2, PRETEND_SMI_ERROR="mismatch").env)
    assert (statuses(result)["gpus"], result.code) == ("failure", 1)
