# Ranks: 2
# Fails with: the mean of 1 and 1 is 2.0
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
layer = torch.nn.Linear(2, 2, bias=False)
fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
layer(torch.ones(1, 2)).sum().backward()
gradient = layer.weight.grad.full_tensor()[0, 0].item()
assert gradient == 1, f"the mean of 1 and 1 is {gradient}"
dist.destroy_process_group()
