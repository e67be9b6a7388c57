"""A bare torch program, run under torchrun, for stackproof to be measured beside."""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
tensor = torch.ones(int(sys.argv[1]) // 4)
batches = []
for _ in range(int(sys.argv[2])):
    dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.zeros(1))
    began = time.perf_counter()
    for _ in range(20):
        dist.all_reduce(tensor)
    batches.append((time.perf_counter() - began) / 20)
dist.all_reduce(tensor)
if batches and os.environ["RANK"] == "0":
    print(statistics.median(batches) * 1e6)
dist.destroy_process_group()
