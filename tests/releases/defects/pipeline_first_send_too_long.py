# Ranks: 2
# Fails with: sizes in bytes: [4, 8]
import os

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
stage = PipelineStage(torch.nn.Linear(2, 2).to(device), dist.get_rank(), 2, device)
ScheduleGPipe(stage, 2)
sizes = sorted({call.tensor.nbytes for call in stage._get_init_p2p_neighbors_ops()})
assert len(sizes) == 1, f"what is sent first does not fit what is received; sizes in bytes: {sizes}"
dist.destroy_process_group()
