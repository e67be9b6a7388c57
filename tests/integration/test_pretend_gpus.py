"""The pretend GPUs themselves, where other tests would pass without noticing that they are wrong."""

import os
import subprocess


def output(gpus, *command):
    return subprocess.run(command, env=os.environ | gpus.env, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_torch_and_nvidia_smi_agree_and_two_sets_of_gpus_share_nothing(pretend):
    ours, theirs = pretend(2), pretend(2)
    ours.hold(0, 900, display=True)
    ours.occupy(1, 100)
    query = ("nvidia-smi", "--query-gpu=uuid,memory.used,display_active")
    assert output(ours, *query) == f"{ours.uuids[0]}, 901, Enabled\n{ours.uuids[1]}, 101, Disabled\n"
    assert output(theirs, *query) == f"{theirs.uuids[0]}, 1, Disabled\n{theirs.uuids[1]}, 1, Disabled\n"
    assert not set(ours.uuids) & set(theirs.uuids)
    assert output(ours, "nvidia-smi", "--query-compute-apps=gpu_uuid,pid") == f"{ours.uuids[1]}, {os.getpid()}\n"
    code = """
from torch import cuda
for gpu in (0, 1):
    print(f"GPU-{cuda.get_device_properties(gpu).uuid}", cuda.mem_get_info(gpu)[0] >> 20)
"""
    free = 8192 - 512
    assert output(ours, ours.python, "-c", code) == f"{ours.uuids[0]} {free - 900}\n{ours.uuids[1]} {free - 100}\n"


def test_a_refused_connection_is_retried_as_the_variables_say(pretend):
    gpus = pretend(1, NCCL_DEBUG="INFO", NCCL_SOCKET_RETRY_CNT=2, NCCL_SOCKET_RETRY_SLEEP_MSEC=30)
    code = """
import ctypes, sys
class Id(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_char * 128)]
nccl = ctypes.CDLL(sys.prefix + "/lib/libnccl.so.2")
assert nccl.ncclCommInitRank(ctypes.byref(ctypes.c_void_p()), 2, Id(), 1) == 6  # nobody listens: ncclRemoteError
"""
    lines = output(gpus, gpus.python, "-c", code).splitlines()
    assert [line.partition("refused, ")[2] for line in lines if "refused" in line] == [
        "retrying (1/2) after sleep for 30 msec",
        "retrying (2/2) after sleep for 60 msec",
        "exceeded error retry count after 3 attempts",
    ]
