"""A double of CUDA and NCCL on top of CPU and Gloo. It exercises our CUDA code, and proves nothing about GPUs.

It refuses what the real ones would get wrong: a tensor on a GPU that the rank did not select, a device_id or
LOCAL_RANK that disagrees with set_device, and two ranks on one GPU of one host. Its log lines are synthetic.
"""

import contextlib
import os

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

COLLECTIVES = ("all_reduce", "broadcast", "all_gather_single", "reduce_scatter_single", "all_to_all_single")
state = {"device": None, "capture": None}


class OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            if not (isinstance(value, torch.device) and value.type == "cuda"):
                return value
            assert state["device"] in (None, value.index), "a tensor on another rank's GPU"
            return torch.device("cpu")

        return function(*map(moved, args), **{key: moved(value) for key, value in (kwargs or {}).items()})


class Graph:
    def __init__(self):
        self.calls = []

    def replay(self):
        for call in self.calls:
            call()

    def reset(self):
        self.calls = None


class Capture:
    def __init__(self, graph, capture_error_mode="global"):
        self.graph = graph

    def __enter__(self):
        state["capture"] = self.graph

    def __exit__(self, *error):
        state["capture"] = None


def visible():
    return [name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name]


def set_device(index):
    assert index < len(visible()), "invalid device ordinal"
    state["device"] = index


def log(line):
    if os.environ.get("NCCL_DEBUG") == "INFO":
        with open(os.environ["NCCL_DEBUG_FILE"], "a") as stream:
            stream.write(f"host:1:1 [0] NCCL INFO {line}\n")


def plant(around):
    OnCpu().__enter__()
    cuda = torch.cuda
    cuda.init = cuda.synchronize = cuda.empty_cache = cuda.Stream = lambda: None
    cuda.device_count, cuda.set_device = lambda: len(visible()), set_device
    cuda.get_device_name = lambda index: "NVIDIA H200 (a double)"
    cuda.mem_get_info = lambda index: (int(os.environ.get("DOUBLE_FREE_BYTES", 1 << 34)), 1 << 37)
    cuda.stream, cuda._sleep = lambda stream: contextlib.nullcontext(), lambda cycles: None
    cuda.CUDAGraph, cuda.graph = Graph, Capture
    autocast, ddp = torch.autocast, torch.nn.parallel.DistributedDataParallel.__init__
    torch.autocast = type("autocast", (autocast,), {"__init__": lambda s, kind, **_: autocast.__init__(s, "cpu")})

    def wrap(self, model, device_ids, **options):
        assert device_ids == [state["device"]]
        ddp(self, model, **options)

    torch.nn.parallel.DistributedDataParallel.__init__ = wrap
    init = dist.init_process_group

    def init_process_group(backend, device_id=None, **options):
        assert backend == "nccl"
        assert state["device"] == int(os.environ["LOCAL_RANK"]) and device_id in (
            None,
            torch.device("cuda", state["device"]),
        )
        init("gloo", **options)
        place = torch.tensor(list(f"{os.environ.get('NCCL_HOSTID')} {visible()[state['device']]}".ljust(80).encode()))
        places = [torch.empty_like(place) for _ in range(dist.get_world_size())]
        dist.all_gather(places, place)
        if sum(torch.equal(place, other) for other in places) > 1:
            raise RuntimeError("Duplicate GPU detected")
        log("Using network Socket")
        log(
            "Channel 00/0 : 0[0] -> 1[1] "
            + ("[send] via NET/Socket/0" if "NCCL_HOSTID" in os.environ else "via P2P/CUMEM")
        )

    dist.init_process_group = init_process_group
    around("barrier")(lambda real, **options: real())
    for name in (*COLLECTIVES, "batch_isend_irecv"):

        @around(name)
        def _(real, *args, name=name, **options):
            if name == "all_reduce" and "TUNING" in os.environ.get("NCCL_DEBUG_SUBSYS", ""):
                log(f"AllReduce: {args[0].numel() * 4} Bytes -> Algo RING proto LL channel{{Lo..Hi}}={{0..0}}")
            if not state["capture"]:
                return real(*args, **options)
            if name == "batch_isend_irecv":
                state["capture"].calls.append(lambda: [work.wait() for work in real(*args)])
            else:
                state["capture"].calls.append(lambda: real(*args, **options))
            return []
