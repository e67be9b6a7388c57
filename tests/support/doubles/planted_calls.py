"""Doubles: faults in the rarer collectives, and in the ways to name a backend."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from planted import around


def wrong_answers():
    @around("gather")
    def _(real, tensor, parts, *args, **options):
        return real(tensor, parts[::-1], *args, **options)

    @around("scatter")
    def _(real, tensor, parts, *args, **options):
        return real(tensor, parts[::-1], *args, **options)

    @around("all_to_all_single")
    def _(real, output, *args, **options):
        real(output, *args, **options)
        output[-1:] = 0

    @around("all_gather_object")
    def _(real, objects, *args, **options):
        real(objects, *args, **options)
        objects.reverse()

    @around("all_reduce_coalesced")
    def _(real, tensors, *args, **options):
        return real(tensors[:-1], *args, **options)

    functional.all_reduce = lambda tensor, *_: tensor


def takes_only_plain_backends():
    @around("init_process_group")
    def _(real, backend, *args, **options):
        if backend not in ("gloo", "nccl"):
            raise AssertionError(f"Unknown backend {backend}")
        return real(backend, *args, **options)


def gloo_by_default():
    """As torch before 2.6 does on a host with GPUs."""

    @around("init_process_group")
    def _(real, backend, *args, **options):
        return real(backend or "cpu:gloo,cuda:nccl", *args, **options)


def lacks_parts():
    """Every collective is there, but not in half precision, not with MAX, and not in every form."""

    @around("all_reduce")
    def _(real, tensor, *args, **options):
        if tensor.dtype in (torch.bfloat16, torch.float16):
            raise RuntimeError("Unsupported data type for this process group")
        if options.get("op") == dist.ReduceOp.MAX:
            raise RuntimeError("Cannot use ReduceOp.MAX: not supported")
        return real(tensor, *args, **options)

    for name in ("all_gather_single", "all_gather_into_tensor", "_all_gather_base"):
        vars(dist).pop(name, None)
