"""A small model under DistributedDataParallel or FSDP2, for the checks that time or start training."""

import contextlib
from typing import Any, List

from stackproof_suites.api import optional
from stackproof_suites.api.lazy import torch
from stackproof_suites.api.rank import Rank


class Trainer:
    def __init__(self, rank: Rank, width: int, layers: int, batch: int) -> None:
        # Each rank starts with other weights and other data, so only working collectives make them equal.
        torch.manual_seed(rank.plan.seed % 100000 * 1000 + rank.rank)
        parts: List[torch.nn.Module] = []
        for _ in range(layers):
            parts += [torch.nn.Linear(width, width), torch.nn.Tanh()]
        model = torch.nn.Sequential(*parts).to(rank.device.target)
        self.inputs = torch.randn(batch, width).to(rank.device.target)
        self.gradient_bytes = sum(4 * parameter.numel() for parameter in model.parameters())
        self.model = self._wrapped(rank, model, layers)

    def _wrapped(self, rank: Rank, model: Any, layers: int) -> Any:
        # A bucket per layer, so that a layer's all-reduce overlaps the next layer's backward pass.
        bucket_mb = self.gradient_bytes / layers / 2**20
        with rank.collective("broadcast"):
            return torch.nn.parallel.DistributedDataParallel(
                model, bucket_cap_mb=bucket_mb, **rank.device.ddp_options()
            )

    def step(self, autocast: Any = None) -> None:
        self.model.zero_grad()
        with autocast or contextlib.ExitStack():
            loss = (self.model(self.inputs).float() - self.inputs).pow(2).mean()
        loss.backward()
        # Plain descent by hand: torch.optim would import the compiler, which takes seconds per rank.
        with torch.no_grad():
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad * 0.1)

    def weights(self) -> "torch.Tensor":
        return torch.cat([parameter.detach().view(-1) for parameter in self.model.parameters()])


class ShardedTrainer(Trainer):
    def _wrapped(self, rank: Rank, model: Any, layers: int) -> Any:
        with rank.collective("fully_shard"):
            fully_shard = optional.fully_shard()
            mesh = optional.init_device_mesh()(rank.device.kind, (rank.size,))
            for module in (*model[::2], model):  # the layers that have weights, and then the whole
                fully_shard(module, mesh=mesh)
        return model

    def weights(self) -> "torch.Tensor":
        return torch.cat([parameter.detach().full_tensor().view(-1) for parameter in self.model.parameters()])
