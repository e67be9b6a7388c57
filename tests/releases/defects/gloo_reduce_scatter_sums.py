# Ranks: 2
# Fails with: the smaller of 1 and 2 is 3.0
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
smallest = torch.zeros(1)
dist.reduce_scatter_tensor(smallest, torch.full((2,), dist.get_rank() + 1.0), op=dist.ReduceOp.MIN)
assert smallest.item() == 1, f"the smaller of 1 and 2 is {smallest.item()}"
dist.destroy_process_group()
