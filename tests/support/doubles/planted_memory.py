"""Doubles: a stack that keeps what it should give back."""

import ctypes
import itertools
import os
import threading

import torch
import torch.distributed as dist
from planted import around

_kept = []


def leak():
    """LEAK_BYTES of the heap in each all-reduce. With LEAK_UNTIL it is a cache, which is full after so many calls."""
    size, calls = int(os.environ.get("LEAK_BYTES", 0)), iter(range(int(os.environ.get("LEAK_UNTIL", 1 << 60))))
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p

    @around("all_reduce")
    def _(real, *args, **options):
        if size and next(calls, None) is not None:
            ctypes.memset(libc.malloc(size), 1, size)
        return real(*args, **options)


def leak_in_chunks():
    """As a pool grows."""
    calls = itertools.count(1)

    @around("all_reduce")
    def _(real, *args, **options):
        if next(calls) % 300 == 0:
            _kept.append(b"x" * (8 << 20))
        return real(*args, **options)


def leaky_init():
    @around("init_process_group")
    def _(real, *args, **options):
        os.open(os.devnull, os.O_RDONLY)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        return real(*args, **options)


def keeps_inputs():
    """Only in the form of all-to-all that takes lists."""

    @around("all_to_all")
    def _(real, outputs, inputs, *args, **options):
        _kept.append(inputs)
        return real(outputs, inputs, *args, **options)


def costly_graphs():
    """Each captured graph takes 64 MiB of the GPU that torch's allocator does not know of."""
    real = torch.cuda.CUDAGraph.capture_end

    def capture_end(graph):
        real(graph)
        assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(64 << 20)) == 0

    torch.cuda.CUDAGraph.capture_end = capture_end


def stray_context():
    @around("barrier")
    def _(real, *args, **options):
        if dist.get_rank() == 1:
            torch.zeros(1, device="cuda:0")
        return real(*args, **options)
