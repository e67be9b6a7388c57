"""The GPUs, and the paths between them."""

import re
import subprocess
from collections import Counter
from collections.abc import Sequence

from stackproof.accelerators import nvidia
from stackproof.accelerators.nvidia import Gpu, SmiError
from stackproof.doctor.line import no_gpu
from stackproof.store import DoctorResult
from stackproof.system import own_image

LIMIT_S = 10
_TRY_P2P = "If a plain all-reduce hangs, `matrix` tries NCCL_P2P_DISABLE=1 and names the pairs of GPUs."


def found(gpus: Sequence[Gpu]) -> DoctorResult:
    if not gpus:
        fix = own_image.GPU_ADVICE if own_image.find() else "Run this on the GPU host."
        return DoctorResult("gpus", "warning", "No GPU is in use, so checks run on CPU with Gloo.", fix)
    kinds = Counter(gpu.name for gpu in gpus)
    text = ", ".join(f"{count} x {name}" for name, count in kinds.items()) + f", driver {gpus[0].driver}."
    if len(kinds) > 1:
        return DoctorResult("gpus", "warning", text, "Choose GPUs of one kind with --gpus.")
    if any(gpu.exclusive for gpu in gpus):
        text += " They are in exclusive-process mode, so checks that share a GPU are skipped."
        return DoctorResult("gpus", "warning", text, "`nvidia-smi -c DEFAULT` lets them run.")
    return DoctorResult("gpus", "ok", text)


def busy(gpus: Sequence[Gpu]) -> DoctorResult:
    if not gpus:
        return no_gpu("busy-gpus")
    try:
        if in_use := nvidia.busy(gpus):
            return DoctorResult("busy-gpus", "warning", f"In use by others: {in_use}.", nvidia.advice_when_busy(gpus))
    except SmiError as error:
        return DoctorResult("busy-gpus", "could not check", f"{error}.", "See `nvidia-smi`.")
    return DoctorResult("busy-gpus", "ok", "No other job is on these GPUs.")


def _pair_table(check: str, gpus: Sequence[Gpu], *arguments: str) -> DoctorResult | dict[tuple[int, int], str]:
    """Return the cells of one of nvidia-smi's tables of GPU by GPU, or the result that says why there are none."""
    if len(gpus) < 2:
        return DoctorResult(check, "could not check", "It takes two GPUs.", "Run this on a host with several.")
    try:
        return nvidia.pair_table(gpus, *arguments)
    except SmiError as error:
        return DoctorResult(check, "could not check", f"{error}.", f"See `nvidia-smi topo {' '.join(arguments)}`.")


def peer_access(gpus: Sequence[Gpu]) -> DoctorResult:
    cells = _pair_table("peer-access", gpus, "-p2p", "r")
    if isinstance(cells, DoctorResult):
        return cells
    if lacking := [f"{a}+{b}" for (a, b), cell in cells.items() if cell != "OK"]:
        text = f"{len(lacking)} of {len(cells)} pairs have none ({', '.join(lacking[:8])}), so they use host memory."
        return DoctorResult(
            "peer-access", "warning", text, "It is normal on GeForce cards. Otherwise see ACS and the IOMMU."
        )
    return DoctorResult("peer-access", "ok", f"The driver claims it for all {len(cells)} pairs.")


def topology(gpus: Sequence[Gpu]) -> DoctorResult:
    cells = _pair_table("topology", gpus, "-m")
    if isinstance(cells, DoctorResult):
        return cells
    links = Counter(cells.values())
    text = "Pairs by link: " + ", ".join(f"{count} {link}" for link, count in links.most_common()) + "."
    if "SYS" in links:
        fix = "SYS crosses CPU sockets, which is slow. For small jobs, choose the GPUs of one socket with --gpus."
        return DoctorResult("topology", "warning", text, fix)
    return DoctorResult("topology", "ok", text)


def acs(gpus: Sequence[Gpu]) -> DoctorResult:
    if not gpus:
        return no_gpu("acs")
    try:
        listing = subprocess.run(["lspci", "-vvv"], capture_output=True, text=True, timeout=LIMIT_S).stdout
    except (OSError, subprocess.TimeoutExpired):
        return DoctorResult("acs", "could not check", "lspci is missing or does not answer.", "Install pciutils.")
    if not listing or "<access denied>" in listing:
        return DoctorResult("acs", "could not check", "Only root may read it.", "Run `sudo lspci -vvv | grep ACSCtl`.")
    if active := len(re.findall(r"ACSCtl:\s*SrcValid\+", listing)):
        text = f"It is on at {active} PCIe ports, which can stall traffic between GPUs."
        return DoctorResult("acs", "warning", text, f"On bare metal, switch ACS off in the BIOS. {_TRY_P2P}")
    return DoctorResult("acs", "ok", "It is off at every PCIe port that this system shows.")


def iommu(gpus: Sequence[Gpu]) -> DoctorResult:
    if not gpus:
        return no_gpu("iommu")
    try:
        groups = [device / "iommu_group" for device in nvidia.nvidia_devices()]
        kinds = {(group / "type").read_text().strip() for group in groups if group.exists()}
    except OSError:
        groups = []
    if not groups:
        return DoctorResult("iommu", "could not check", "This kernel does not show it.", "Run `dmesg | grep -i iommu`.")
    if any(kind.startswith("DMA") for kind in kinds):
        text = "It translates the GPUs' addresses, which can stall traffic between them."
        return DoctorResult("iommu", "warning", text, f"On bare metal, boot with iommu=pt or switch it off. {_TRY_P2P}")
    return DoctorResult("iommu", "ok", "It passes the GPUs through." if kinds else "It is off.")
