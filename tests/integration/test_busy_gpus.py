"""Which GPUs count as taken. The reports written here are synthetic; the real ones are in ../shared."""

import json
import os
from pathlib import Path

import pytest

from stackproof.accelerators import nvidia
from stackproof.doctor import gpus as on_gpus
from stackproof.errors import UsageError
from stackproof.system import locks
from stackproof.system.progress import Progress

DESKTOP = [("C+G", 300), ("G", 2200), ("C+G", 90)]


@pytest.fixture
def host(pretend, monkeypatch):
    def make(count):
        gpus = pretend(count)
        for name, value in gpus.env.items():
            monkeypatch.setenv(name, value)
        return gpus

    return make


def answer_the_full_query(monkeypatch, report):
    real = nvidia.smi
    monkeypatch.setattr(nvidia, "smi", lambda *words: report if words == ("-q",) else real(*words))


def full_report(uuid, display, processes):
    """The first process has the id under which the pretend GPUs list a compute process."""
    lines = ["GPU 00000000:01:00.0", f"    Display Active : {display}", f"    GPU UUID : {uuid}", "    Processes"]
    for number, (kind, mib) in enumerate(processes):
        lines += [f"        Process ID : {os.getpid() + number}", f"            Type : {kind}"]
        lines += [f"            Used GPU Memory : {mib} MiB"]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("display", "processes", "unlisted_mib", "taken"),
    [
        ("Enabled", DESKTOP, 200, False),
        ("Disabled", [("C+G", 25), ("G", 100)], 0, False),
        ("Enabled", [("C", 300), ("G", 200)], 0, True),
        ("Enabled", [("C+G", 3000)], 0, True),
        ("Disabled", [("C+G", 600)], 0, True),
        ("Enabled", [("C+G", 300)], 2000, True),
    ],
    ids=["desktop", "screen asleep", "job beside it", "simulator", "headless renderer", "job in another container"],
)
def test_a_desktop_is_no_job(host, monkeypatch, display, processes, unlisted_mib, taken):
    gpus = host(2)
    gpus.occupy(0, processes[0][1])
    gpus.hold(0, unlisted_mib + sum(mib for _, mib in processes[1:]), display=display == "Enabled")
    answer_the_full_query(monkeypatch, full_report(gpus.uuids[0], display, processes))
    assert bool(nvidia.busy(nvidia.list_gpus())) == taken
    assert taken or nvidia.processes() == {}


@pytest.mark.parametrize(("mib", "display", "taken"), [(2500, True, False), (2500, False, True), (7000, True, True)])
def test_memory_whose_processes_cannot_be_seen(host, mib, display, taken):
    host(2).hold(0, mib, display)
    assert bool(nvidia.busy(nvidia.list_gpus())) == taken


def test_a_real_report_of_a_desktop_beside_two_jobs(shared, monkeypatch):
    capture = (shared / "nvidia-smi/geforce-rtx-4080-super__595.71.05.txt").read_text()
    answer_the_full_query(monkeypatch, capture.partition("# load :: query (-q)")[2])
    uuid = "GPU-00000000-0000-0000-0000-000000000000"
    listed = [[uuid, "2165", "/usr/bin/kwin_wayland"], [uuid, "5021", "ffmpeg"], [uuid, "5022", "ffmpeg"]]
    monkeypatch.setattr(nvidia, "_query", lambda query: listed)
    assert nvidia.processes() == {uuid: {"5021", "5022"}}


def test_figures_from_before_a_wait_do_not_count(host):
    gpus = host(2)
    gpus.hold(0, 5000)
    before = nvidia.list_gpus()
    gpus.hold(0, 0)
    gpus.hold(1, 3000)
    assert nvidia.busy(before) == "GPU 1 (3001 MiB)"


@pytest.mark.parametrize(("count", "advice"), [(2, "Wait for"), (3, "--gpus 1,2,")])
def test_the_advice_never_leads_to_a_single_gpu(host, count, advice):
    host(count).occupy(0)
    with pytest.raises(UsageError, match=advice) as refusal:
        nvidia.refuse_busy(nvidia.list_gpus())
    assert ("--gpus" in str(refusal.value)) == (count > 2)
    assert on_gpus.busy(nvidia.list_gpus()).fix in str(refusal.value)


def test_a_run_that_waited_for_its_gpus_reads_them_again(host, cli):
    gpus = host(2)
    gpus.hold(0, 5000)
    with locks.on_gpus(nvidia.list_gpus(), Progress()):
        options = ("--only", "init/startup", "--trials", 1, "--experiment-budget", 0, "--json")
        waiting = cli.start("matrix", gpus.stack, *options, env=gpus.env)
        assert "Another stackproof run has GPU 0" in waiting.stderr.readline()
        gpus.hold(0, 0)
    result = cli.finish(waiting)
    assert result.code == 0, result.err
    manifest = json.loads(Path(result.json["path"], "run.json").read_text())
    assert [gpu["used_mib"] for gpu in manifest["host"]["gpus"]] == [1, 1]
