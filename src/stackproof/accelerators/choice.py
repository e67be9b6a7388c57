"""Chooses the GPUs of a run, and refuses those on which it could not be trusted."""

import os
from collections.abc import Sequence

from stackproof.accelerators import nvidia
from stackproof.accelerators.nvidia import VISIBLE, Gpu, NoUsableGpu
from stackproof.errors import UsageError
from stackproof.system import own_image

_HIDES_ALL = ("", "-1", "NoDevFiles")  # the last is Slurm's, in a job without GPUs
_DISPLAY_CARD = "DGX Display"  # a DGX Station's small card for the screen


def _numbers(gpus: Sequence[Gpu]) -> str:
    return ",".join(str(gpu.index) for gpu in gpus)


def _is_named(gpu: Gpu, word: str) -> bool:
    if word.startswith("GPU-"):
        return gpu.uuid.startswith(word)
    return word == str(gpu.index)


def pick(gpus: Sequence[Gpu], wanted: str, source: str) -> list[Gpu]:
    """Return the GPUs that a list names, in the order of the bus, which is how a container numbers them."""
    picked: list[Gpu] = []
    for word in (word.strip() for word in wanted.split(",")):
        if word.startswith("MIG-"):
            problem = f"{source} names a MIG instance, and NCCL cannot run between those."
            raise NoUsableGpu(problem, "Name whole GPUs that are not in MIG mode.")
        matches = [gpu for gpu in gpus if _is_named(gpu, word)]
        if len(matches) != 1 or matches[0] in picked:
            raise UsageError(
                f"{source} names GPU {word!r}. Name each GPU once, from those of this host: --gpus {_numbers(gpus)}."
            )
        picked += matches
    return sorted(picked, key=lambda gpu: gpu.index)


def _visible(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that the environment leaves to this process."""
    visible = os.environ.get(VISIBLE)
    if visible is None:
        return [gpu for gpu in gpus if _DISPLAY_CARD not in gpu.name] or list(gpus)
    if visible.strip() in _HIDES_ALL:
        raise NoUsableGpu(f"{VISIBLE}={visible} hides every GPU.", "Unset it, or pass --gpus or --device cpu.")
    by_speed = os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    some_by_number = "GPU-" not in visible and len(visible.split(",")) < len(gpus)
    if by_speed and some_by_number and len({gpu.name for gpu in gpus}) > 1:
        problem = f"These GPUs are of several kinds, so the numbers in {VISIBLE} need not be those of nvidia-smi."
        raise NoUsableGpu(problem, "Pass --gpus with nvidia-smi's numbers, or set CUDA_DEVICE_ORDER=PCI_BUS_ID.")
    return pick(gpus, visible, VISIBLE)


def _is_fit(gpu: Gpu) -> bool:
    return not gpu.mig and gpu.compute_mode != "Prohibited"


def refuse_unfit(gpus: Sequence[Gpu]) -> None:
    """Raise NoUsableGpu for a GPU that NCCL cannot use in its present mode."""
    unfit = [gpu for gpu in gpus if not _is_fit(gpu)]
    if not unfit:
        return
    others = [gpu for gpu in gpus if _is_fit(gpu)]
    instead = f"--gpus {_numbers(others)}" if others else "--device cpu"
    sliced = [gpu for gpu in unfit if gpu.mig]
    if sliced:
        problem = f"GPU {_numbers(sliced)} is in MIG mode, in which NCCL cannot run between ranks."
        raise NoUsableGpu(problem, f"Switch it off with `nvidia-smi -i {_numbers(sliced)} -mig 0`, or pass {instead}.")
    problem = f"The compute mode of GPU {_numbers(unfit)} prohibits all use."
    raise NoUsableGpu(problem, f"Run `nvidia-smi -i {_numbers(unfit)} -c DEFAULT`, or pass {instead}.")


def _refuse_a_cpu_run(problem: str, asked_for_gpus: bool) -> None:
    """Raise NoUsableGpu if there should have been a GPU."""
    if own_image.find() and (asked_for_gpus or nvidia.has_nvidia_hardware()):
        raise NoUsableGpu(f"This container has no GPU: {problem}.", f"{own_image.GPU_ADVICE} Or pass --device cpu.")
    if nvidia.has_nvidia_hardware():
        raise NoUsableGpu(f"This host has an NVIDIA GPU, but {problem}.", "Repair the driver, or pass --device cpu.")
    if asked_for_gpus:
        raise NoUsableGpu(f"This host has no usable GPU: {problem}.", "Pass --device cpu to run on Gloo.")


def choose(device: str, wanted: str | None) -> list[Gpu]:
    """Return the GPUs for a run. An empty list means a CPU run, which is never a fallback from a broken GPU."""
    if device == "cpu":
        if wanted:
            raise UsageError("--gpus has no meaning with --device cpu. Leave out one of them.")
        return []
    try:
        gpus = nvidia.list_gpus()
        problem = "nvidia-smi lists no GPU"
    except nvidia.LostGpu as error:
        raise NoUsableGpu(f"{error}.", nvidia.LOST_ADVICE) from None
    except nvidia.SmiError as error:
        gpus = []
        problem = str(error)
    if not gpus:
        _refuse_a_cpu_run(problem, device == "cuda" or bool(wanted))
        return []
    chosen = pick(gpus, wanted, "--gpus") if wanted else _visible(gpus)
    refuse_unfit(chosen)
    return chosen
