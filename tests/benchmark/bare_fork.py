"""Start-ups with no harness: imports torch once, and forks two ranks that make the calls of init/startup."""

import datetime
import gc
import os
import socket
import sys
import time

import torch
import torch.distributed as dist


def listens(port):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return True
    return False


def rank_main(rank, port):
    torch.set_num_threads(1)
    while rank and not listens(port):  # or it would back off for up to a second, which is no cost of a start
        time.sleep(0.0005)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", timeout=timeout, rank=rank, world_size=2)
    row = torch.tensor(list(range(256)), dtype=torch.float64)
    tensor = torch.empty(256)
    tensor.view(-1, 256).copy_(row.to(tensor.dtype))
    dist.all_reduce(tensor)
    torch.cpu.synchronize()
    wrong = (tensor.double().view(-1, 256) != torch.tensor(list(range(0, 512, 2)), dtype=torch.float64)).any()
    dist.destroy_process_group()
    return int(wrong)


def start(port):
    children = []
    for rank in range(2):
        pid = os.fork()
        if not pid:
            os._exit(rank_main(rank, port))
        children.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]


gc.freeze()
count = int(sys.argv[1])
began = time.monotonic()
for number in range(count):
    start(20000 + number)
print((time.monotonic() - began) / count)
