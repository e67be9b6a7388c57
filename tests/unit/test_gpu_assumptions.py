"""What a real GPU host has and the pretend GPUs lack, on doubles of sysfs, MPI, stacks and readings."""

import os
from pathlib import Path
from unittest import mock

import pytest

from stackproof.accelerators.nvidia import Gpu
from stackproof.builder import layers
from stackproof.doctor import stacks as on_stacks
from stackproof.report import summarise
from stackproof.stacks import catalog
from stackproof.stacks.spec import parse
from stackproof.store import Host as StoredHost
from stackproof.store import StackFacts
from stackproof_suites.evidence import calls
from stackproof_suites.protocol import Observed, Outcome, Phase, ProcessState, RankSnapshot
from stackproof_suites.system import affinity, mpi
from support.histories import bench, judged, trials
from support.virtual_host import Host, Stack, run


def small_calls(stack, time_us):
    made = bench(stack, sizes=(8, 64))
    for trial in made:
        trial.samples = [each._replace(times_us=[each.times_us[0] * time_us / 100]) for each in trial.samples]
    return made


@pytest.mark.parametrize(
    ("before", "after", "verdict"), [(12, 14, "pass"), (12, 17, "regresses"), (200, 220, "regresses")]
)
def test_latency_counts_only_past_both_floors(before, after, verdict):
    assert judged(small_calls("old", before), small_calls("new", after), device="cuda").stacks[1].verdict == verdict


def test_a_default_precision_or_a_driver_that_differs_is_said():
    old = Observed(matmul_precision="TF32", libraries={"libcuda": "550.54.15"})
    new = Observed(matmul_precision="fp32", libraries={"libcuda": "580.95.05"})
    facts = [StackFacts(stack="old", observed=old), StackFacts(stack="new", observed=new)]
    precision, driver = sorted(summarise(judged(facts, bench("old"), bench("new"), device="cuda"), Path()).caveats)
    assert "new multiplies float32 matrices in fp32, and the baseline in TF32" in precision
    assert "580.95.05, against 550.54.15" in driver


def test_one_gpu_gives_a_pass_that_names_its_limit():
    host = StoredHost(gpus=[Gpu(0, "GPU-0", "card", "580", 80000, 0)])
    records = [trials(stack, "conform/all_reduce", ok=1) for stack in ("old", "new")]
    summary = summarise(judged(*records, device="cuda", shared_gpu=True, host=host), Path())
    assert [stack.label for stack in summary.stacks] == ["pass on one GPU"] * 2
    assert "pass on one GPU" in summary.answer
    assert summary.answer.endswith("need two")


def test_all_gpus_are_proved_after_the_last_hazard():
    host = Host()
    run(host, Stack(), only=["hazard/rank-killed"], trials=1)
    killed = next(launch for launch in host.launches if "hazard/rank-killed" in str(launch.checks))
    assert (len(killed.gpus), len(host.launches[-1].gpus)) == (3, 8)


@pytest.mark.parametrize(
    ("tag", "cuda"), [("24.10", "12.6"), ("25.06", "12.9"), ("25.10", "13.0"), ("26.03", "13.2"), ("26.12", "13.5")]
)
def test_an_ngc_tag_tells_its_cuda(tag, cuda):
    assert catalog.ngc_cuda(parse(f"ngc:{tag}").ref) == cuda


@pytest.mark.parametrize(
    ("tag", "card", "status"),
    [("25.10", "GeForce RTX 4090", "failure"), ("25.10", "H100", "warning"), ("25.06", "GeForce RTX 4090", "ok")],
)
def test_a_driver_that_is_too_old_is_told_before_the_pull(monkeypatch, tag, card, status):
    monkeypatch.setattr(on_stacks.queries, "image_environment", lambda engine, image: {})
    lines = on_stacks.against_gpus(parse(f"ngc:{tag}"), [Gpu(0, "", card, "550.54.15", 0, 0, (8, 9))], None)
    assert [(line.check, line.status) for line in lines] == [("driver", status), ("architecture", "could not check")]


@pytest.mark.parametrize(
    ("torch", "added"), [("1.13.1", ()), ("2.1.2", ("setuptools<70",)), ("2.9.1", ("setuptools",)), ("2.13.0", ())]
)
def test_a_built_stack_gets_the_setuptools_that_torch_compile_imports(torch, added):
    assert layers.torch_layer(catalog.resolve(parse(f"torch={torch}")), None).arguments[1:] == added


@pytest.mark.parametrize(
    ("near", "allowed", "pinned"),
    [
        ("0-3,8-9", range(16), {0, 1, 2, 3, 8, 9}),
        ("0-3", range(2, 8), {2, 3}),
        ("0-3", range(3, 8), None),
        ("", [0], None),
    ],
)
def test_a_rank_is_pinned_near_its_gpu_within_the_cpus_that_it_has(tmp_path, monkeypatch, near, allowed, pinned):
    (tmp_path / "0000:1b:00.0").mkdir()
    (tmp_path / "0000:1b:00.0/local_cpulist").write_text(near + "\n")
    monkeypatch.setattr(affinity, "PCI_DEVICES", str(tmp_path))
    monkeypatch.setattr(affinity, "_bus_id", lambda gpu: "0000:1b:00.0")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    with mock.patch.object(os, "sched_setaffinity") as pin:
        why_not = affinity.pin_near_gpu(0, least_cpus=2)
    assert (pin.call_args.args[1] if pin.called else None, bool(why_not)) == (pinned, not pinned)


@pytest.mark.parametrize(
    ("phase", "native", "safe"),
    [
        (Phase.WORK, "cuStreamSynchronize", True),
        (Phase.WORK, "ncclCommSplit", False),
        (Phase.RENDEZVOUS, "poll", False),
    ],
)
def test_ras_is_not_asked_while_a_communicator_is_made(phase, native, safe):
    assert calls.ras_is_safe([RankSnapshot(0, 2, Outcome.HANG, phase, ProcessState.RUNNING, native=[native])]) is safe


def test_open_mpi_gets_shared_memory_alone_and_its_own_failure_is_told(tmp_path):
    program = tmp_path / "mpirun"
    program.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo "Open MPI 4.1" && exit\necho "UCX: No such device"; exit 1\n'
    )
    program.chmod(0o755)
    assert "--mca pml ob1 --mca btl self,vader" in " ".join(mpi.mpirun(str(program), 2))
    assert mpi.why_it_fails(str(program)) == "UCX: No such device"
