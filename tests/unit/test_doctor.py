"""The doctor's checks, on doubles of lspci and sysfs."""

import pytest

from stackproof.accelerators import nvidia
from stackproof.accelerators.nvidia import Gpu
from stackproof.doctor import gpus, host
from stackproof.stacks import compat
from stackproof.stacks.spec import parse

TWO = [Gpu(index, "", "card", "580", 0, 0, (9, 0)) for index in (0, 1)]


@pytest.mark.parametrize(("kind", "status"), [("DMA-FQ", "warning"), ("identity", "ok")])
def test_the_iommu(tmp_path, monkeypatch, kind, status):
    (tmp_path / "gpu/iommu_group").mkdir(parents=True)
    for name, text in {"vendor": "0x10de", "class": "0x030200", "iommu_group/type": kind}.items():
        (tmp_path / "gpu" / name).write_text(text + "\n")
    monkeypatch.setattr(nvidia, "PCI_DEVICES", tmp_path)
    assert gpus.iommu(TWO).status == status


@pytest.mark.parametrize(
    ("setting", "status"),
    [
        ("NCCL_SOCKET_IFNAME=l", "ok"),
        ("NCCL_SOCKET_IFNAME==l", "failure"),
        ("NCCL_SOCKET_IFNAME=^docker", "ok"),
        ("GLOO_SOCKET_IFNAME=l", "failure"),
        ("GLOO_SOCKET_IFNAME=lo", "ok"),
    ],
)
def test_interface_names_are_read_as_each_backend_reads_them(setting, status):
    assert host.interfaces([parse(f"image:x,env.{setting}")]).status == status


def test_an_images_list_of_architectures():
    ada = [Gpu(0, "", "card", "580", 0, 0, (8, 9))]
    assert compat.not_listed("7.5 8.6 9.0+PTX", ada) is None
    assert "not for card" in compat.not_listed("7.5 9.0+PTX", ada)
