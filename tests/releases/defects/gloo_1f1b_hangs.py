# Ranks: 2
# Fails with: Timed out waiting
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

dist.init_process_group("gloo")
group = dist.new_group(timeout=timedelta(seconds=15))
example = torch.ones(1, 2)  # without one, it would need NumPy
stage = PipelineStage(torch.nn.Linear(2, 2), dist.get_rank(), 2, torch.device("cpu"), group=group, input_args=example)
schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
for _ in range(3):
    if stage.is_first:
        schedule.step(torch.ones(4, 2))
    else:
        schedule.step(target=torch.zeros(4, 2))
dist.destroy_process_group()
