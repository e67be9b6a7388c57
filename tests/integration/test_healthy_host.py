"""The suites must find nothing on a healthy host, whatever its habits, and must still find a real fault."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from stackproof_suites.api.rank import Rank, Unsupported
from stackproof_suites.checks.bench import nccl_tests
from stackproof_suites.checks.init import programs
from stackproof_suites.protocol import Features, Params, PlacedSlot, RankPlan, Team
from stackproof_suites.system import events, procs
from support.harness import ROOT, doubled

MIB = 1 << 20
PREAMBLE = """
import os, resource, time
import torch
import torch.distributed as dist

def around(owner, name):
    def plant(wrapper):
        real = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: wrapper(real, *args, **options))
    return plant
"""


@pytest.fixture
def planted(tmp_path):
    """A stack that runs this code as each of its interpreters starts."""

    def make(stack, code):
        (tmp_path / "planted").mkdir()
        (tmp_path / "planted/sitecustomize.py").write_text(PREAMBLE + code)
        return doubled("", stack=stack, folder=tmp_path / "planted")

    return make


def failures(result):
    return {check["check"]: check["message"] for check in result.json["checks"] if not check["outcomes"]["ok"]}


LATE_CONTEXT = """
@around(torch.cuda, "set_device")
def _(real, index):
    if os.environ.get("LOCAL_RANK") == "0":
        time.sleep(2.5)
    real(index)

@around(dist, "init_process_group")
def _(real, backend, init_method, **options):
    from stackproof_suites.system import network
    port = os.environ["MASTER_PORT"] if init_method == "env://" else init_method.rpartition(":")[2]
    assert os.environ["LOCAL_RANK"] == "0" or not network.is_free(int(port)), "this rank would back off"
    real(backend, init_method=init_method, **options)
"""


def test_no_timed_rank_comes_before_the_store_however_late_the_first_ones_context(pretend, planted):
    gpus = pretend(2)
    checks = ["init/startup", "init/rendezvous-env"]
    result = gpus.matrix(planted(gpus.stack, LATE_CONTEXT), "--trials", 1, only=checks)
    assert (failures(result), result.code) == ({}, 0)


TORCH_2_4 = """
torch.__version__ = "2.4.1"
used = os.path.join(os.environ["DOUBLE_DIR"], "subgroup-used")

@around(dist, "new_group")
def _(real, members, **options):
    group = real(members, **options)
    limit = time.monotonic() + 20
    while dist.get_rank() not in members and not os.path.exists(used):
        assert time.monotonic() < limit, "the members never came to the split"
        time.sleep(0.01)
    return group

@around(dist, "all_reduce")
def _(real, tensor, **options):
    if "group" in options:
        open(used, "a").close()
    return real(tensor, **options)

@around(dist, "send")
def _(real, *args, **options):
    assert "group" not in options, "this send would wait for a split"
    return real(*args, **options)
"""


def test_conformance_steps_around_the_splits_of_torch_2_4_and_says_what_it_left_out(pretend, planted):
    gpus = pretend(3)
    options = ("--trials", 1, "--sizes", 8)
    result = gpus.matrix(planted(gpus.stack, TORCH_2_4), *options, only=["conform/sendrecv"])
    assert failures(result) == {}
    assert [note for note in result.check("conform/sendrecv")["notes"] if "in a subgroup left out" in note]


FOLLOWS_THE_WRONG_STREAM = """
@around(dist, "broadcast")
def _(real, *args, **options):
    if not options.get("async_op"):
        return real(*args, **options)
    with torch.cuda.stream(torch.cuda.default_stream()):
        return real(*args, **options)
"""


def test_an_asynchronous_call_that_does_not_wait_for_the_callers_stream_is_caught(pretend, planted):
    gpus = pretend(2)
    result = gpus.matrix(planted(gpus.stack, FOLLOWS_THE_WRONG_STREAM), "--trials", 1, only=["conform/broadcast"])
    assert result.verdicts == {"planted": "wrong"}
    assert all(
        "async on a side stream" in wrong["what"] for trial in result.records() for wrong in trial.get("wrong", [])
    )


def test_nccl_running_out_of_memory_in_a_split_is_named(pretend):
    gpus = pretend(2, PRETEND_GPU_MIB=1600, PRETEND_COMM_MIB=600)
    result = gpus.matrix(gpus.stack, "--trials", 1, only=["init/eager"])
    assert result.check("init/eager")["diagnosis"]["id"] == "nccl-out-of-memory"


FEW_FILES = """
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

@around(dist, "init_process_group")
def _(real, *args, **options):
    held = [open(os.devnull) for _ in range(300)]
    real(*args, **options)
"""


def test_ranks_may_open_more_files_than_the_soft_limit(cli, quickest, planted):
    assert failures(cli.matrix(planted(quickest, FEW_FILES), "--trials", 1, only=["init/startup"])) == {}


def lone_rank(folder, **plan):
    """A rank with no job around it, for what needs no torch."""
    slot = PlacedSlot(0, 2, 0, "cpu", 0, 0, None, 0, {})
    whole = RankPlan([], Params({}, {}, 0, 0), 0, [slot], [], 1, {}, Features(), Team(), "fork", str(folder), 0)
    return Rank(whole._replace(**plan), 0, events.Writer(str(folder / "events")))


@pytest.mark.parametrize(
    ("membership", "files", "spinners"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "450000 100000"}, 4),
        ("0::/pod/box", {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "max 100000"}, 2),
        (
            "3:cpu,cpuacct:/not/mounted",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_load_is_as_large_as_the_quota(tmp_path, monkeypatch, membership, files, spinners):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    started = []
    monkeypatch.setattr(procs, "CGROUPS", str(tmp_path))
    monkeypatch.setattr(procs, "read", lambda pid, name: membership + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr(subprocess, "Popen", started.append)
    monkeypatch.setattr(programs, "start_and_leave", lambda rank: None)
    monkeypatch.setattr(Rank, "device", SimpleNamespace(synchronize=lambda: None))
    programs.under_load(lone_rank(tmp_path))
    assert len(started) == spinners


ALL_REDUCE_PERF = r"""
#include <cstdio>
#include <cstdlib>
#include <cstring>
extern "C" int cudaMalloc(void**, size_t);
int main(int, char** words) {
  while (strcmp(*words++, "-e")) {}
  for (int buffer = 0; buffer < 3; buffer++)
    if (void* memory; cudaMalloc(&memory, atoll(*words))) return puts("Test NCCL failure common.cu:1"), 3;
  return system("cat " TABLE);
}
"""


def build_all_reduce_perf(folder, gpus):
    """A double that uses the pretend stack's NCCL, takes the real one's memory and prints a synthetic table."""
    libraries, table = gpus.python.parents[1] / "lib", ROOT / "tests/data/synthetic-2022.log"
    link = ["-Wl,--no-as-needed", f"-Wl,-rpath,{libraries}", libraries / "libnccl.so.2", libraries / "libcuda.so.1"]
    command = ["g++", "-std=c++17", f'-DTABLE="{table}"', "-xc++", "-", "-xnone", "-o", folder / "all_reduce_perf"]
    subprocess.run([*command, *link], input=ALL_REDUCE_PERF, text=True, check=True)
    return str(folder / "all_reduce_perf")


def test_nccl_tests_gets_only_the_sizes_that_fit_on_the_fullest_gpu(pretend, tmp_path):
    gpus = pretend(2)
    gpus.hold(0, 3000, display=True)
    build_all_reduce_perf(tmp_path, gpus)
    gpus.env["PATH"] = f"{tmp_path}:{gpus.env['PATH']}"
    options = ("--trials", 1, "--sizes", "1K,1M,1800M", "--dtypes", "fp32", "--modes", "pipelined")
    result = gpus.matrix(gpus.named("here"), *options, only=["bench/all_reduce", "bench/nccl_tests"])
    assert failures(result) == {}
    theirs = [m["time_us"] for m in result.json["measurements"] if m["check"] == "bench/nccl_tests"]
    assert (theirs, "Dashed: nccl-tests" in result.page) == ([10.24, 16.38, 26.21], True)
    assert result.check("bench/nccl_tests")["notes"] == [f"sizes from {1800 * MIB} bytes up do not fit in free memory"]


def test_nccl_tests_counts_only_if_it_uses_the_stacks_own_nccl(pretend, tmp_path, monkeypatch):
    gpus = pretend(1)
    linked, script = build_all_reduce_perf(tmp_path, gpus), str(tmp_path / "bin/all_reduce_perf")
    its_nccl = os.path.realpath(gpus.python.parents[1] / "lib/libnccl.so.2")

    def found(binary, *nccl_files):
        return nccl_tests.find_binaries({"all_reduce_perf": binary}.get, nccl_files) == {"all_reduce": binary}

    assert (found(linked, its_nccl), found(script, its_nccl)) == (True, False)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert (found(linked, "/another/libnccl.so.2"), found(linked), found(script)) == (False, False, True)


@pytest.mark.parametrize(
    ("does", "free_mib", "raised"),
    [
        ("echo \"host: Test CUDA failure common.cu:690 'out of memory'\"", 4096, Unsupported),
        ("echo \"NCCL WARN Cuda failure 2 'out of memory'\" > $NCCL_DEBUG_FILE", 4096, Unsupported),
        ("echo \"host: Test NCCL failure common.cu:1 'internal error'\"", 4096, RuntimeError),
        ("echo it must not be started", 2, Unsupported),
    ],
)
def test_nccl_tests_out_of_memory_is_a_skip_and_no_other_failure_is(tmp_path, monkeypatch, does, free_mib, raised):
    binary = tmp_path / "all_reduce_perf"
    binary.write_text(f"#!/bin/sh\n{does}\nexit 3\n")
    binary.chmod(0o755)
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "nccl.log"))
    features = Features(nccl_tests={"all_reduce": str(binary)}, free_bytes=free_mib * MIB)
    with pytest.raises(raised):
        nccl_tests.run(lone_rank(tmp_path, features=features, params=Params({}, {"all_reduce": [MIB]}, 0, 0)))


def test_nccl_tests_runs_with_threads_where_the_images_mpi_fails(tmp_path, monkeypatch):
    programs = {
        "mpirun": "echo 'UCX ERROR: No such device'; exit 1",
        "all_reduce_perf_mpi": "exit 1",
        "all_reduce_perf": f"cat {ROOT}/tests/data/synthetic-2022.log",
    }
    for name, does in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{does}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "nccl.log"))
    binaries = {"all_reduce": str(tmp_path / "all_reduce_perf_mpi")}
    features = Features(nccl_tests=binaries, mpirun=str(tmp_path / "mpirun"), free_bytes=4096 * MIB)
    rank = lone_rank(tmp_path, features=features, params=Params({}, {"all_reduce": [MIB]}, 0, 0))
    notes = []
    monkeypatch.setattr(rank, "note", notes.append)
    nccl_tests.run(rank)
    assert ["ran with threads" in note and "No such device" in note for note in notes] == [True]
    (tmp_path / "all_reduce_perf").unlink()
    with pytest.raises(Unsupported, match="No such device"):
        nccl_tests.run(rank)
