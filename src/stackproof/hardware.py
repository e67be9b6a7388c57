"""This host's GPUs, as nvidia-smi reports them."""

import contextlib
import os
import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stackproof.errors import UsageError

# An idle GPU shows a few hundred MiB at most; a CUDA context with NCCL takes more.
BUSY_MIB = 1024
PCI_DEVICES = Path("/sys/bus/pci/devices")


class SmiError(Exception):
    pass


class NoUsableGpu(UsageError):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem} {fix}")
        self.problem, self.fix = problem, fix


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    driver: str
    memory_mib: int
    used_mib: int
    capability: tuple[int, int] | None = None


def smi(*arguments: str) -> str:
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60)
    except FileNotFoundError:
        raise SmiError("nvidia-smi is not installed") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SmiError(f"nvidia-smi does not answer ({error})") from None
    if done.returncode:
        raise SmiError(f"nvidia-smi failed: {(done.stdout + done.stderr).strip()[:300]}")
    return re.sub(r"\x1b\[[0-9;]*m", "", done.stdout)


def _smi(query: str, ask: Callable[..., str] = smi) -> list[list[str]]:
    lines = ask(query, "--format=csv,noheader,nounits").splitlines()
    return [[cell.strip() for cell in line.split(",")] for line in lines if "," in line]


def _number(cell: str) -> int:
    return int(cell) if cell.isdigit() else 0  # "[N/A]" where the GPU shares the host's memory


def list_gpus(ask: Callable[..., str] = smi) -> list[Gpu]:
    rows = _smi("--query-gpu=index,uuid,name,driver_version,memory.total,memory.used", ask)
    try:
        capabilities = {row[0]: row[1].partition(".") for row in _smi("--query-gpu=uuid,compute_cap", ask)}
    except SmiError:  # old drivers lack the field
        capabilities = {}
    gpus = []
    for index, uuid, name, driver, total, used in rows:
        major, _, minor = capabilities.get(uuid, ("", "", ""))
        capability = (int(major), int(minor)) if major.isdigit() else None
        gpus.append(Gpu(int(index), uuid, name, driver, _number(total), _number(used), capability))
    return gpus


def processes() -> dict[str, set[str]]:
    """The ids of the compute processes on each GPU, by its UUID."""
    found: dict[str, set[str]] = {}
    for uuid, pid, name, *_ in _smi("--query-compute-apps=gpu_uuid,pid,process_name"):
        if "nvidia-cuda-mps-server" not in name:
            found.setdefault(uuid, set()).add(pid)
    return found


def nvidia_devices() -> list[Path]:
    found = []
    for device in PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            found += [device] * (vendor.startswith("0x10de") and kind.startswith("0x03"))
    return found


def has_nvidia_hardware() -> bool:
    """True even where the driver is missing or broken."""
    return bool(nvidia_devices()) or any(Path("/dev").glob("nvidia[0-9]*"))


def _pick(gpus: list[Gpu], wanted: str, source: str) -> list[Gpu]:
    picked: list[Gpu] = []
    for word in (word.strip() for word in wanted.split(",")):
        found = [
            gpu for gpu in gpus if word == str(gpu.index) or (word.startswith("GPU-") and gpu.uuid.startswith(word))
        ]
        if len(found) != 1 or found[0] in picked:
            have = ",".join(str(gpu.index) for gpu in gpus)
            raise UsageError(
                f"{source} names GPU {word!r}. Name each GPU once, from those of this host: --gpus {have}."
            )
        picked += found
    return picked


def choose(device: str, wanted: str | None) -> list[Gpu]:
    """The GPUs for a run. None means a CPU run, which is never a silent fallback from a broken GPU."""
    if device == "cpu":
        if wanted:
            raise UsageError("--gpus has no meaning with --device cpu. Leave out one of them.")
        return []
    try:
        gpus, problem = list_gpus(), "nvidia-smi lists no GPU"
    except SmiError as error:
        gpus, problem = [], str(error)
    if not gpus:
        if has_nvidia_hardware():
            raise NoUsableGpu(
                f"This host has an NVIDIA GPU, but {problem}.", "Repair the driver, or pass --device cpu."
            )
        if device == "cuda" or wanted:
            raise NoUsableGpu(f"This host has no usable GPU: {problem}.", "Pass --device cpu to run on Gloo.")
        return []
    if wanted:
        return _pick(gpus, wanted, "--gpus")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if visible is None else _pick(gpus, visible, "CUDA_VISIBLE_DEVICES")


def busy(gpus: Sequence[Gpu]) -> str:
    """Those that others are using, in words."""
    running = processes()
    taken = [gpu for gpu in gpus if gpu.uuid in running or gpu.used_mib > BUSY_MIB]
    return ", ".join(f"GPU {gpu.index} ({gpu.used_mib} MiB)" for gpu in taken)


def refuse_busy(gpus: list[Gpu]) -> None:
    try:
        taken = busy(gpus)
    except SmiError as error:
        raise UsageError(f"Cannot tell whether the GPUs are free: {error}. Pass --allow-busy to go on.") from None
    if taken:
        raise UsageError(f"In use by others: {taken}. Choose free ones with --gpus, or pass --allow-busy.")
