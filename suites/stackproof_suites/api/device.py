"""Everything that differs between CUDA with NCCL and CPU with Gloo."""

import contextlib
import gc
import inspect
import os
import time
from typing import Any, Callable, Iterator, List, Optional, Tuple, Union

from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.protocol import Json, ProcessState, Resource
from stackproof_suites.system import procs

DELAY_CYCLES = 20000000  # about 10 ms
LEAST_MULTIPROCESSORS = 8  # a GPU with fewer would need minutes for work of a real size


def accepts(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


class Cpu:
    kind = "cpu"
    backend = "gloo"
    interface_variable = "GLOO_SOCKET_IFNAME"
    is_small = True
    memory = Resource.HOST_MEMORY

    def __init__(self) -> None:
        self.target = torch.device("cpu")
        # Gloo has finished when a call returns; this keeps the steps the same as on CUDA.
        self.synchronize: Callable[[], None] = getattr(getattr(torch, "cpu", None), "synchronize", lambda: None)

    def init_options(self) -> Json:
        return {}

    def barrier_options(self) -> Json:
        return {}

    def ddp_options(self) -> Json:
        return {}

    def free_bytes(self) -> int:
        with open("/proc/meminfo") as stream:
            return next(int(line.split()[1]) * 1024 for line in stream if line.startswith("MemAvailable"))

    def autocast(self) -> Any:
        return torch.autocast("cpu", dtype=torch.bfloat16) if hasattr(torch, "autocast") else None

    def why_no_graphs(self) -> Optional[str]:
        return "graph mode needs a GPU"

    def peak_bytes(self, work: Callable[[], object]) -> Optional[int]:
        """Return the most memory that `work` adds while it runs, or None where Linux does not say."""
        try:
            with open("/proc/self/clear_refs", "w", encoding="ascii") as stream:
                stream.write("5")  # this resets the peak of the resident set
        except OSError:
            return None
        before = procs.peak_bytes(os.getpid())
        work()
        return max(procs.peak_bytes(os.getpid()) - before, 0)

    def release(self) -> None:
        """Free what is unused, and let Gloo's threads do so too: they need the GIL, which a destroy would hold."""
        gc.collect()
        for _ in range(1000):
            time.sleep(0.001)
            states = [procs.state(int(task)) for task in os.listdir("/proc/self/task")]
            if states.count(ProcessState.RUNNING) <= 1:
                break


class Cuda:
    kind = "cuda"
    backend = "nccl"
    interface_variable = "NCCL_SOCKET_IFNAME"
    memory = Resource.GPU_TENSORS

    def __init__(self, index: int) -> None:
        self.index = index
        self.target = torch.device("cuda", index)
        torch.cuda.set_device(index)
        # Make the context now, so that its cost is not taken for the rendezvous.
        torch.zeros(1, device=self.target)
        self.synchronize()

    @property
    def is_small(self) -> bool:
        return bool(torch.cuda.get_device_properties(self.index).multi_processor_count < LEAST_MULTIPROCESSORS)

    @property
    def capability(self) -> Tuple[int, int]:
        return torch.cuda.get_device_capability(self.index)

    def synchronize(self) -> None:
        """Wait for every stream of the device, NCCL's own included."""
        torch.cuda.synchronize()

    def init_options(self) -> Json:
        # nccl2 ignores set_device: it takes device_id, or else LOCAL_RANK, which the worker sets.
        return {"device_id": self.target} if accepts(dist.init_process_group, "device_id") else {}

    def barrier_options(self) -> Json:
        return {"device_ids": [self.index]} if accepts(dist.barrier, "device_ids") else {}

    def ddp_options(self) -> Json:
        return {"device_ids": [self.index]}

    def free_bytes(self) -> int:
        if hasattr(torch.cuda, "mem_get_info"):
            return int(torch.cuda.mem_get_info(self.index)[0])
        # Old torch cannot ask. The GPUs were idle at the start, so allow 2 GiB for contexts and NCCL.
        return int(torch.cuda.get_device_properties(self.index).total_memory) - (2 << 30)

    def tensor_bytes(self) -> int:
        return int(torch.cuda.memory_allocated(self.index))

    def peak_bytes(self, work: Callable[[], object]) -> Optional[int]:
        """Return the most memory that `work` adds while it runs. cuDNN's workspaces count, as torch allocates them."""
        getattr(torch.cuda, "reset_peak_memory_stats", torch.cuda.reset_max_memory_allocated)(self.index)
        before = self.tensor_bytes()
        work()
        return int(torch.cuda.max_memory_allocated(self.index)) - before

    def bytes_beside_torch(self) -> Optional[int]:
        """Return what is in use on the whole GPU beside torch's allocator, or None where torch cannot ask."""
        if not hasattr(torch.cuda, "mem_get_info"):
            return None
        free, total = torch.cuda.mem_get_info(self.index)
        return int(total - free - torch.cuda.memory_reserved(self.index))

    def autocast(self) -> Any:
        if hasattr(torch, "autocast"):
            return torch.autocast("cuda", dtype=torch.float16)
        legacy = getattr(getattr(torch.cuda, "amp", None), "autocast", None)
        return legacy() if legacy else None

    def why_no_graphs(self) -> Optional[str]:
        if hasattr(torch.cuda, "graph") and accepts(torch.cuda.graph.__init__, "capture_error_mode"):
            return None
        return "graph mode needs thread-local capture, without which torch's NCCL watchdog spoils the capture"

    @contextlib.contextmanager
    def captured(self, work: Callable[[], object]) -> Iterator[Callable[[], None]]:
        """Yield a function that replays `work` as a CUDA graph."""
        graph = torch.cuda.CUDAGraph()
        self.synchronize()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            work()
        yield graph.replay
        # A graph that is still alive blocks the destruction of its communicator.
        self.synchronize()
        graph.reset()

    @contextlib.contextmanager
    def busy_side_stream(self, delays: int) -> Iterator[None]:
        """Queue work on another stream, behind a delay that exposes a missing wait."""
        self.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delays * DELAY_CYCLES)
            yield

    def release(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()


Device = Union[Cpu, Cuda]


def bind(kind: str, index: int) -> Device:
    return Cuda(index) if kind == "cuda" else Cpu()


def matmul_precision() -> str:
    """Return the precision of float32 matrix products. This starts CUDA, so only a child may ask."""
    matmul = getattr(getattr(torch.backends, "cuda", None), "matmul", None)
    allowed = getattr(matmul, "allow_tf32", False) and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return "TF32" if allowed and torch.cuda.get_device_capability() >= (8, 0) else "fp32"


def forbid_tf32() -> None:
    """Turn TF32 off in torch, Triton and cuBLAS. Call this before the first product, when cuBLAS reads its variable."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if hasattr(getattr(torch.backends, "cuda", None), "matmul"):
        torch.backends.cuda.matmul.allow_tf32 = False


def gpu_names() -> List[str]:
    """Return the GPUs' names, after running a kernel on one GPU of each model.

    A context takes seconds, so the other GPUs are not tried. This starts CUDA, so only a child may ask.
    """
    torch.cuda.init()
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    for index in sorted(names.index(name) for name in set(names)):
        if torch.ones(2, device=torch.device("cuda", index)).sum().item() != 2:
            raise RuntimeError(f"GPU {index} cannot add")
    return names


def least_free_bytes() -> int:
    """Return the free memory of the fullest visible GPU, beside a context. This starts CUDA."""
    return min((Cuda(index).free_bytes() for index in range(torch.cuda.device_count())), default=0)


def built_nccl() -> Any:
    """Return the NCCL version that torch was compiled against: a code on old torch, a tuple on new."""
    try:
        return torch.cuda.nccl.version()
    except (AttributeError, RuntimeError):
        return None
