"""The job that `stackproof selftest` runs inside a stack, under torchrun: `train`, or `stall`, where rank 1 stops."""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

STEPS = 60
STALLS_AT = 3


def join() -> torch.device:
    rank = int(os.environ["RANK"])
    os.environ.setdefault("NCCL_DEBUG", "INFO")
    if torch.cuda.device_count() == 1:  # NCCL lets ranks share a GPU only if it takes each for a host of its own
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_MNNVL_ENABLE="0", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def train(device: torch.device) -> None:
    """It times its own steps, for the hooks' clock to be held against."""
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(device), device_ids=[device.index])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.randn(16, 64).to(device)
    times = []
    for _ in range(STEPS):
        began = time.perf_counter()
        time.sleep(0.05)  # stands for a loader, and keeps the steps alike on any GPU
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    if dist.get_rank() == 0:
        print(f"own step time: {statistics.mean(times[STEPS // 5 :]):.5f} s", flush=True)


def stall(device: torch.device) -> None:
    for step in range(STALLS_AT + 1):
        if step == STALLS_AT and dist.get_rank() == 1:
            print("rank 1 stalls", flush=True)
            time.sleep(3600)
        dist.all_reduce(torch.ones(8, device=device))
        torch.cuda.synchronize()


if __name__ == "__main__":
    {"train": train, "stall": stall}[sys.argv[1]](join())
    dist.destroy_process_group()
