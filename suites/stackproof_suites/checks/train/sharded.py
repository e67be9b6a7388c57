"""The ways to shard a model's parameters: FSDP, FSDP2 and tensor parallelism."""

from typing import Any

from stackproof_suites.api import device, optional
from stackproof_suites.api.lazy import dist, torch
from stackproof_suites.api.rank import Missing, Rank
from stackproof_suites.checks.train.reference import EXPECT_S, Reference, Share, Tensors, Trainee


class _Flattened(Trainee):
    """A trainee under FSDP, which keeps parameters in flat shards and restores their shapes only on request."""

    def gradients(self) -> Tensors:
        with self.wrapped.summon_full_params(self.wrapped, writeback=False, with_grads=True):
            return _unwrapped(super().gradients())

    def weights(self) -> Tensors:
        with self.wrapped.summon_full_params(self.wrapped, writeback=False):
            return _unwrapped(super().weights())


def _unwrapped(tensors: Tensors) -> Tensors:
    return {name.replace("_fsdp_wrapped_module.", ""): tensor for name, tensor in tensors.items()}


def fsdp(rank: Rank) -> None:
    with optional.perhaps_not_on_cpu(rank, "FSDP"), rank.collective("training steps", expect_s=EXPECT_S):
        wrapper = optional.require("FSDP", "FullyShardedDataParallel", "fsdp")
        if not device.accepts(wrapper.__init__, "use_orig_params"):
            raise Missing("no FSDP with use_orig_params, without which its gradients cannot be read")
        reference = Reference(rank)
        model = reference.new_model()
        policy = optional.require("FSDP", "ModuleWrapPolicy", "fsdp.wrap")({type(model.blocks[0])})
        wrapped = wrapper(model, auto_wrap_policy=policy, device_id=rank.device.target, use_orig_params=True)
        _Flattened(reference, "FSDP", model, wrapped).train()


def shard(model: Any, mesh: Any) -> Any:
    """Apply FSDP2 to each block, and then to what is left."""
    fully_shard = optional.fully_shard()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def world_mesh(rank: Rank) -> Any:
    return optional.init_device_mesh()(rank.device.kind, (rank.size,))


def has_fsdp2(rank: Rank) -> bool:
    """Tell whether FSDP2 works on this kind of device. Its early releases make CUDA streams on any device."""
    try:
        with optional.perhaps_not_on_cpu(rank, "FSDP2"):
            layer = torch.nn.Linear(rank.size, rank.size).to(rank.device.target)
            optional.fully_shard()(layer, mesh=world_mesh(rank))
            layer(torch.ones(rank.size).to(rank.device.target)).sum().backward()
    except Missing:
        return False
    return True


def fsdp2(rank: Rank) -> None:
    with optional.perhaps_not_on_cpu(rank, "FSDP2"), rank.collective("training steps", expect_s=EXPECT_S):
        optional.fully_shard()
        reference = Reference(rank)
        Trainee(reference, "FSDP2", shard(reference.new_model(), world_mesh(rank))).train()


def _split_layers(model: Any, mesh: Any) -> None:
    parallelize, by_column, by_row = (
        optional.require("tensor parallelism", name, "tensor.parallel")
        for name in ("parallelize_module", "ColwiseParallel", "RowwiseParallel")
    )
    for block in model.blocks:
        plan = {name: by_column() for name in ("query", "key", "value", "up")}
        plan.update(mix=by_row(), down=by_row())
        parallelize(block, mesh, plan)


def tensor_parallel(rank: Rank) -> None:
    """Train with split layers. From four ranks up, each pair splits them and FSDP2 shards across the pairs."""
    feature = "tensor parallelism"
    with optional.perhaps_not_on_cpu(rank, feature), rank.collective("training steps", expect_s=EXPECT_S):
        init_device_mesh = optional.init_device_mesh()
        pairs = 0 if rank.size % 2 else rank.size // 2
        if pairs > 1 and has_fsdp2(rank):
            rank.shows("a 2-D mesh with FSDP2")
            mesh = init_device_mesh(rank.device.kind, (pairs, 2), mesh_dim_names=("data", "tensor"))
            reference = Reference(rank)
            model = reference.new_model()
            _split_layers(model, mesh["tensor"])
            trainee = Trainee(reference, f"{feature} with FSDP2", shard(model, mesh["data"]))
            trainee.share = Share(dist.get_rank(mesh["data"].get_group()), pairs)
        else:
            rank.note("the 2-D mesh left out: it needs FSDP2, and an even number of ranks from 4 up")
            reference = Reference(rank, heads=rank.size)
            model = reference.new_model()
            _split_layers(model, world_mesh(rank))
            trainee = Trainee(reference, feature, model)
            trainee.share = Share(0, 1)
        trainee.train()
