"""The commands for pyxis, which the test cluster lacks."""

import shlex
from pathlib import Path

from stackproof.runtimes.slurm.engines import Pyxis
from stackproof.stacks.config import Config


def test_the_commands_for_pyxis(cli):
    options = ("--runtime", "slurm", "--nodes", 4, "--gpus-per-node", 8, "--account", "a b", "--container", "pyxis")
    told = cli("matrix", "ngc:25.06", *options, "--dry-run", "--json", env={"DOCKER_HOST": "unix:///no/such/socket"})
    enroot, salloc, srun = map(shlex.split, told.json["commands"])
    assert {"--nodes=4", "--account=a b", "--gpus-per-node=8"} <= set(salloc)
    assert f"--container-image={enroot[3].replace('.part', '')}" in srun
    pyxis = Pyxis(Config())
    assert (
        pyxis.convert("nvcr.io/nvidia/pytorch:25.06-py3", False, Path("x.sqsh"))[-1]
        == "docker://nvcr.io#nvidia/pytorch:25.06-py3"
    )
    assert [pyxis.convert("a/b:1", local, Path("x"))[-1] for local in (False, True)] == [
        "docker://a/b:1",
        "dockerd://a/b:1",
    ]
    wrapped = pyxis.wrap("/x.sqsh", ["/a:/a", "/b:/c:ro"], {"NCCL_A": "1", "NCCL_B": "2"}, gpus=True)
    traps = {
        "--container-entrypoint",
        "--no-container-mount-home",
        "--container-env=NCCL_A,NCCL_B",
        "--container-mounts=/a:/a,/b:/c:ro",
    }
    assert traps <= set(wrapped.arguments)
