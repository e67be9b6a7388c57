"""The ssh runtime's input and commands, without any host."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from stackproof.accelerators.nvidia import Gpu
from stackproof.app import matrix
from stackproof.config import Container, Ssh
from stackproof.doctor import hosts as doctor
from stackproof.errors import BrokenStack, HarnessFault, UsageError
from stackproof.options.commands import MatrixOptions
from stackproof.runtimes import any_node
from stackproof.runtimes.ssh import containers, gpus, hostfile, survey
from stackproof.runtimes.ssh.host import Host
from stackproof.runtimes.ssh.survey import HostFacts
from stackproof.stacks.spec import parse


@pytest.mark.parametrize(
    ("text", "hosts", "slots"),
    [
        ("gpu1 slots=8\ngpu2 slots=4\n", ["gpu1", "gpu2"], 4),
        ("\ufeff# mine\r\n\r\n me@10.0.0.5\tslots = 8 max_slots=16 # big\r\n", ["me@10.0.0.5"], 8),
        ("a\nb", ["a", "b"], None),
        ("a\na\nb\nb\n", ["a", "b"], 2),
        ("a:4\nb:4\n", ["a", "b"], 4),
        ("fd00::1 slots=2\n", ["fd00::1"], 2),
    ],
)
def test_hostfiles_as_mpirun_and_deepspeed_write_them(tmp_path, text, hosts, slots):
    (tmp_path / "hosts").write_text(text)
    assert hostfile.read(tmp_path / "hosts") == (hosts, slots)


@pytest.mark.parametrize(
    ("text", "said"),
    [("# none\n", "names no host"), ("a\nb slots=0", "line 2: slots is '0'"), ("a b", "line 1"), ("-v", "not a host")],
)
def test_a_bad_hostfile_is_refused_with_its_line(tmp_path, text, said):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(UsageError, match=said):
        hostfile.read(tmp_path / "hosts")


def dry_run(*stacks, **options):
    return matrix.dry_run(stacks, MatrixOptions.from_values({"runtime": "ssh"} | options)).document


@pytest.fixture
def no_programs(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")


def test_a_dry_run_needs_no_ssh_and_shows_no_variable(no_programs):
    commands = dry_run(
        "ngc:25.06,env.HF_TOKEN=planted-value", "python:/opt/env", hosts="a,me@b", gpus_per_node=2
    ).commands
    assert len(commands) == 6
    assert "me@b 'docker run" in commands[3] and "device=0,1" in commands[3]
    assert not [word for word in ("HF_TOKEN", "HostKey", "KnownHosts") if word in " ".join(commands)]


@pytest.mark.parametrize(("options", "said"), [({}, True), ({"gpus_per_node": 2}, False), ({"device": "cpu"}, False)])
def test_a_dry_run_says_when_it_guesses_that_the_hosts_have_no_gpus(no_programs, options, said):
    chosen = MatrixOptions.from_values({"runtime": "ssh", "hosts": "a,b"} | options)
    assert any("plan is for CPU" in note for note in matrix.dry_run(["ngc:25.06"], chosen).notes) == said


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "needs hosts"),
        ({"hosts": "a,me@a"}, "named twice"),
        ({"hosts": "-oUser=x"}, "not a host"),
        ({"hosts": "a,b", "nodes": 3}, "2 hosts are named"),
        ({"hosts": "a", "gpus_per_node": "h100:8"}, "give a number"),
        ({"hosts": "a", "namespace": "x"}, "Add --runtime kubernetes"),
        ({"hosts": "a", "runtime": "slurm"}, "Add --runtime ssh"),
    ],
)
def test_bad_options_are_refused(no_programs, options, said):
    with pytest.raises(UsageError, match=said):
        dry_run("ngc:25.06", **options)


def test_variables_and_arguments_reach_a_node_as_text():
    odd = "a b'c\"d $HOME `id` \\n\nnext; é*"
    line = any_node.first_line({"ODD": odd}, 'printf "%s|%s|" "$ODD" "$1"\ncat', [odd])
    done = subprocess.run(["sh", "-c", any_node.RUN_FIRST_LINE], input=line + b"rest", capture_output=True)
    assert os.fsdecode(done.stdout) == f"{odd}|{odd}|rest"


def host(name, count, driver="580.1", interfaces=("eth0",)):
    cards = [Gpu(index, f"GPU-{name}{index}", "invented", driver, 80000, 0) for index in range(count)]
    return HostFacts(Host(name), name, name, interfaces=list(interfaces), gpus=cards, has_gpu_driver=True)


def test_each_host_gives_as_many_gpus_of_its_own():
    found = [host("a", 8), host("b", 4)]
    chosen = gpus.choose(found, Ssh(), "auto", "2,3")
    assert [[gpu.uuid for gpu in own] for own in chosen] == [["GPU-a2", "GPU-a3"], ["GPU-b2", "GPU-b3"]]
    with pytest.raises(UsageError, match="Pass --gpus-per-node 4"):
        gpus.choose(found, Ssh(), "auto", None)
    with pytest.raises(UsageError, match="b has no usable GPU"):
        gpus.choose([found[0], host("b", 0)], Ssh(), "auto", None)


def test_the_doctor_names_the_host_that_differs():
    results = doctor.compare([host("a", 8), host("b", 8), host("c", 7, "570.2", ["ens5"])])
    assert {line.check: line.text for line in results if line.status == "warning"} == {
        "hosts-drivers": "They differ: 580.1 on a, b; 570.2 on c.",
        "hosts-gpus": "They differ: 8 x invented on a, b; 7 x invented on c.",
        "hosts-interfaces": "They differ: eth0 on a, b; ens5 on c.",
    }


def test_a_host_behind_a_tunnel_needs_its_address():
    found = [HostFacts(Host("a"), "a", "10.0.0.5"), HostFacts(Host("b"), "b", "127.0.0.1")]
    assert survey.without_address(found, Ssh()) == ["b"]
    assert survey.without_address(found, Ssh(addresses={"b": "127.0.0.1"})) == []
    assert survey.without_address(found[1:], Ssh()) == []


@pytest.mark.parametrize(
    ("code", "said", "kind"),
    [
        (127, "nvidia-container-cli: libnvidia-ml.so.1: cannot open shared object file: no such file", HarnessFault),
        (127, "sh: 1: timeout: not found", HarnessFault),
        (127, 'exec: "sh": executable file not found in $PATH', BrokenStack),
        (125, "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0", BrokenStack),
    ],
)
def test_a_container_that_does_not_start_is_broken_only_if_its_image_is_why(code, said, kind):
    double = SimpleNamespace(name="a", run=lambda script: f"{said}\n{code}")
    with pytest.raises(kind, match="does not start on a"):
        containers.find_refusals(HostFacts(double, "a", "a", engine="docker"), Container(), parse("image:x"), "x", [])
