"""What is asked of Slurm, pyxis and enroot. The test cluster has no pyxis, and only one release of Slurm."""

import shutil
import sys
from pathlib import Path

import pytest

from stackproof.config import Config
from stackproof.errors import UsageError
from stackproof.runtimes.slurm import allocation
from stackproof.runtimes.slurm.engines import ImageStart, Pyxis
from stackproof.runtimes.slurm.image_files import ImageFiles
from stackproof.stacks.spec import parse
from stackproof_suites.system import mpi

PYXIS = Pyxis(Config())


@pytest.mark.parametrize(
    ("ref", "local", "source"),
    [
        ("nvcr.io/nvidia/pytorch:25.06-py3", False, "docker://nvcr.io#nvidia/pytorch:25.06-py3"),
        ("a/b:1", False, "docker://a/b:1"),
        ("a/b:1", True, "dockerd://a/b:1"),
        ("docker.io/a/b:1", False, "docker://a/b:1"),
        ("host:5000/a/b:1@sha256:ab", False, "docker://host:5000#a/b:sha256:ab"),
    ],
)
def test_images_are_named_as_every_enroot_reads_them(ref, local, source):
    assert PYXIS.convert(ref, local, Path("x.sqsh"))[-1] == source


def test_a_pyxis_step_has_gpus_and_keeps_its_container():
    wrapped = PYXIS.wrap(ImageStart("/x.sqsh", "n", ["/a:/a", "/b:/c:ro"], {"NCCL_A": "1"}, gpus=True, entrypoint=True))
    assert set(wrapped.arguments) >= {
        "--container-entrypoint",
        "--container-name=n",
        "--no-container-mount-home",
        "--container-env=NVIDIA_VISIBLE_DEVICES,NVIDIA_DRIVER_CAPABILITIES,NCCL_A",
        "--container-mounts=/a:/a,/b:/c:ro",
    }
    assert wrapped.env["NVIDIA_DRIVER_CAPABILITIES"] == "compute,utility"
    assert "pyxis_n" in PYXIS.removal("n", "7")


def test_without_enroot_on_the_login_node_the_nodes_fetch_the_image(monkeypatch, tmp_path):
    monkeypatch.setenv("STACKPROOF_CACHE", str(tmp_path))
    monkeypatch.setattr(shutil, "which", lambda program: None)
    assert ImageFiles(None).prepare(parse("ngc:25.06"), PYXIS, print).target == "nvcr.io#nvidia/pytorch:25.06-py3"


def test_a_slurm_whose_steps_cannot_share_gpus_is_refused(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda program: program)
    monkeypatch.setattr(allocation, "query", lambda *_: "slurm-wlm 21.08.5\n")
    with pytest.raises(UsageError, match=r"slurm-wlm 21\.08\.5, and before 22\.05"):
        allocation.require_slurm()


def test_slurms_variables_do_not_reach_mpirun(monkeypatch):
    for name in ("SLURM_JOBID", "PMIX_RANK", "NCCL_DEBUG"):
        monkeypatch.setenv(name, "1")
    command = mpi.mpirun(sys.executable, 2)
    removed = command[: command.index(sys.executable)]
    assert ({"SLURM_JOBID", "PMIX_RANK"} <= set(removed), "NCCL_DEBUG" in removed) == (True, False)
