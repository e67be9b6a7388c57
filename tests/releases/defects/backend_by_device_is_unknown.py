# Ranks: 2
# Fails with: Unknown c10d backend type
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("cuda:nccl", device_id=device)
init_device_mesh("cuda", (1, 2))
dist.destroy_process_group()
