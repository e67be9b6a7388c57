# Ranks: 4
# Fails with: the rows are [0.0, 2.0, 1.0, 3.0]
import os

import torch
import torch.distributed as dist
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor"))
layer = torch.nn.Linear(1, 4, bias=False)
layer.weight.data = torch.arange(4.0).view(4, 1)
parallelize_module(layer.cuda(), mesh["tensor"], ColwiseParallel())
fully_shard(layer, mesh=mesh["data"])
rows = layer.weight.full_tensor().flatten().tolist()
assert rows == [0, 1, 2, 3], f"the rows are {rows}"
dist.destroy_process_group()
