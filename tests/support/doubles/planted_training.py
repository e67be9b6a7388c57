"""Doubles: faults in torch's training features. Each lies in what passes between ranks, and spares a lone model."""

import torch
import torch.distributed as dist

ERROR = 1.01


def _around(owner, name):
    def plant(wrapper):
        real = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: wrapper(real, *args, **options))

    return plant


def _in_ddp():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def hook(group, bucket):
        bucket.buffer().mul_(ERROR)
        return allreduce_hook(group, bucket)

    @_around(torch.nn.parallel.DistributedDataParallel, "__init__")
    def _(real, self, *args, **options):
        real(self, *args, **options)
        self.register_comm_hook(self.process_group, hook)


def _in_fsdp():
    for name in ("reduce_scatter_tensor", "reduce_scatter_single"):

        @_around(dist, name)
        def _(real, output, input, *args, **options):
            return real(output, input * ERROR, *args, **options)


def _in_tensor_parallelism():
    import torch.distributed._functional_collectives as functional

    @_around(functional, "all_reduce")
    def _(real, tensor, *args, **options):
        in_backward = torch._C._current_graph_task_id() >= 0
        return real(tensor * ERROR if in_backward else tensor, *args, **options)


def _in_pipeline():
    from torch.distributed.pipelining import PipelineStage

    @_around(PipelineStage, "get_bwd_send_ops")
    def _(real, *args, **options):
        sends = real(*args, **options)
        for send in sends:
            send.tensor = send.tensor * ERROR
        return sends


def wrong_gradients():
    for plant in (_in_ddp, _in_fsdp, _in_tensor_parallelism, _in_pipeline):
        plant()


def misreads_others():
    """It reads its own checkpoints right, and loses a nested scalar of any that another stack wrote."""

    @_around(torch, "save")
    def _(real, state, path, *args, **options):
        if isinstance(path, str):
            state = dict(state, by="planted")
        real(state, path, *args, **options)

    @_around(torch, "load")
    def _(real, path, *args, **options):
        state = real(path, *args, **options)
        if isinstance(path, str) and "scheduler" in state and state.get("by") != "planted":
            state["scheduler"]["last_epoch"] = 0
        return state


def asks_others_for_more():
    """As torch 2.4.0 does, it looks in another stack's distributed checkpoint for a key that is not there."""
    import torch.distributed.checkpoint as dcp

    @_around(dcp, "load")
    def _(real, state, storage_reader, **options):
        if "handed" in str(storage_reader.path) and "optimizer" in state:
            state = dict(state, renamed=torch.zeros(1))
        real(state, storage_reader=storage_reader, **options)


def forgets_the_optimizer():
    import torch.distributed.checkpoint.state_dict as state_dict

    @_around(state_dict, "set_state_dict")
    def _(real, model, optimizer, model_state_dict, optim_state_dict):
        state_dict.set_model_state_dict(model, model_state_dict)
        optimizer.state.clear()  # the checkpoint was loaded into these very tensors


def no_pipelining():
    import torch.distributed.pipelining as pipelining

    del pipelining.PipelineStage
