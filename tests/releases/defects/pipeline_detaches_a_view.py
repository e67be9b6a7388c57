# Ranks: 2
# Fails with: Can't detach views in-place
import os

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
sequences = torch.ones(4, 3, 2, device=device)
stage = PipelineStage(torch.nn.Linear(2, 2).to(device), dist.get_rank(), 2, device, input_args=sequences[:2])
schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.functional.mse_loss)
if stage.is_first:
    schedule.step(sequences)
else:
    schedule.step(target=sequences)
dist.destroy_process_group()
