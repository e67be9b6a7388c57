"""What `publish --redact` removes, and what it leaves."""

from pathlib import Path

import pytest

from stackproof.publish.anonymous import Scrubber, copy_of
from stackproof.store import Host, Manifest, Note, Run, StackEntry, StackFacts, Trial


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("Bootstrap : Using eth0:10.2.3.4<0>", "10.2.3"),
        ("remote=[fe80::1c2:3%eth0]:443 and [2001:db8::7]", "db8"),
        ("gpu-b7:12:12 [0] NCCL INFO x; peer gpu-b7.rack.lan closed", "gpu-b7"),
        ("connect to (head-node, 29500)", "head-node"),
        ('File "/srv/project x/train.py", line 3', "/srv"),
        ("--data=/mnt/secret-set --out ~/runs/secret-set file:///nfs/secret-set", "secret-set"),
        ("loading /data/Acme Merger/client list/train.bin", "client"),
        ("loading data/acme-private/x.bin and acme-private/weights.pt", "acme"),
        ("torch=2.9.1,pip=acme-model==1.0", "acme"),
        ("gpunode: Traceback (most recent call last):", "gpunode"),
        ("mail someone@corp.example, see https://wiki.corp.example/x", "corp"),
    ],
)
def test_what_redact_removes(line, secret):
    assert secret not in Scrubber(Host(name="here"), line).text(line)


@pytest.mark.parametrize(
    "line",
    [
        "NCCL WARN socketProgress: Connection closed by remote peer zq7<41234>",
        "3zq7f0:12:14 [0] NCCL INFO Bootstrap",
        "\x1b[32mzq7:12:14 NCCL CALL ncclGroupStart()",
        "zq7: Test NCCL failure common.cu:1 'unhandled system error'",
        " .. zq7 pid 12: Test failure common.cu:1",
        "The node 'zq7.cluster_4242_0' has failed to send a keep-alive heartbeat",
        "[c10d] TCP client failed to connect/validate to host zq7:29500 - retrying",
        "The client socket has timed out after 60s while trying to connect to (zq7, 29500).",
        "SocketImpl(fd=3, addr=[zq7]:4242, remote=[zq8]:29500)",
        "  rdzv_endpoint    : zq7:29400\n  master_addr=zq8\n  host      : zq9",
        "{'MASTER_ADDR': 'zq7', 'HOSTNAME': 'zq8'}",
        "init_method=tcp://zq7:29500, and zq7 is down",
        "srun: error: zq7: task 0: Exited with exit code 1",
        "srun: error: zq7:",
        "srun: error: zq[07-09,12]: tasks 0-3: Killed\nlost zq08 and zq12",
        "slurmstepd: error: *** STEP 1.0 ON zq7 CANCELLED AT 2026-01-01T00:00:00 ***",
        "slurmstepd-zq7: error: Detected 1 oom-kill event",
        "salloc: Nodes zq[1-2],zqx are ready for job",
        "srun: error: Node failure on zq7",
        "SLURM_JOB_NODELIST=zq-[1-2]-a[3-4] SLURMD_NODENAME=zq7 and zq-2-a3",
        "srun -N 2 -w zq7,zq8 job; mpirun -n 2 -H zq9:8,zqx:8 job",
        "mpirun noticed that process rank 1 with PID 0 on node zq7 exited on signal 9",
        "ssh: connect to host zq7 port 22: Connection refused",
    ],
)
def test_redact_removes_a_host_wherever_it_is_printed(line):
    assert "zq" not in Scrubber(Host(name="here"), line).text(line)


def redacted(*records, **manifest):
    run = Run(Path(), Manifest(device="cpu", ranks=2, stacks=[StackEntry(name="a", spec="")], checks={}, **manifest))
    for record in records:
        run.add(record)
    return copy_of(run)


def test_redact_reaches_the_lines_of_the_users_code():
    evidence = {"source": [{"site": "/srv/zq/train.py:3", "text": "load('/mnt/zq/data')"}]}
    (trial,) = redacted(Trial(stack="a", check="c", outcome="hang", ranks=2, evidence=evidence)).of("a", "c")
    assert len(trial.evidence.source) == 1 and "zq" not in str(trial)


def test_redact_removes_where_the_other_machines_are():
    options = {"context": "arn:aws:eks:lab/zebra", "namespace": "okapi", "hosts": "tapir@gnu1,gnu2", "nodes": 2}
    copy = redacted(Note(text="gnu2 is not in okapi"), options=options)
    shown = str([copy.manifest.options, copy.notes])
    assert [word for word in ("zebra", "okapi", "tapir", "gnu", "'nodes': 2") if word in shown] == ["'nodes': 2"]


def test_redact_names_no_package_that_may_be_private():
    packages = ["torch==2.9.1", "acme-private-model==1.0", "nvidia-nccl-cu12==2.27.5"]
    shown = redacted(StackFacts(stack="a", packages=packages)).facts["a"].packages
    assert (shown[::2], "acme" in shown[1]) == (packages[::2], False)


def test_what_redact_leaves():
    line = "cublas==12.4.5.8 bench/all_reduce via NET/Socket/0 c10d::Work 10:00:01 /dev/shm/nccl-x socket.cc:44 5 GB/s"
    line += "\nsrun: error: Unable to allocate\nslurmstepd: error: pyxis: Failed\nAt (localhost, 29500) 10:00:01 [0]"
    assert Scrubber(Host(name="here"), line).text(line) == line
