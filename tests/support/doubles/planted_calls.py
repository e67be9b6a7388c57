"""Doubles: faults in the rarer collectives, and in the ways to name a backend."""

import itertools
import os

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


def wrong_subgroups():
    """new_subgroups gives a group whose sum counts every rank twice."""
    real_subgroups, real_all_reduce = dist.distributed_c10d.new_subgroups, dist.all_reduce
    spoilt = []

    def new_subgroups(*args, **options):
        own, groups = real_subgroups(*args, **options)
        spoilt.append(own)
        return own, groups

    def all_reduce(tensor, *args, group=None, **options):
        work = real_all_reduce(tensor, *args, group=group, **options)
        if group in spoilt:
            tensor.mul_(2)
        return work

    dist.distributed_c10d.new_subgroups, dist.all_reduce = new_subgroups, all_reduce


def drops_a_replay():
    """One replay of a CUDA graph in 700 does nothing."""
    real, calls = torch.cuda.CUDAGraph.replay, itertools.count(1)
    torch.cuda.CUDAGraph.replay = lambda graph: real(graph) if next(calls) % 700 else None


def drops_a_small_broadcast():
    real, calls = dist.broadcast, itertools.count(1)
    dist.broadcast = lambda *args, **options: real(*args, **options) if next(calls) % 300 else None


def wrong_when_asynchronous():
    real = dist.all_reduce

    def all_reduce(tensor, *args, async_op=False, **options):
        return real(tensor.add_(1) if async_op else tensor, *args, async_op=async_op, **options)

    dist.all_reduce = all_reduce


def wrong_after_a_restart():
    if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "1":
        real = dist.all_reduce
        dist.all_reduce = lambda tensor, **options: real(tensor.add_(1), **options)
