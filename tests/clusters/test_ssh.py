"""Real stacks on hosts that a real OpenSSH reaches."""

import os
import shutil
import sys
import uuid
from pathlib import Path

import pytest

from support import across_nodes, ssh_hosts
from support.across_nodes import LONG_RUN, STUCK, next_trial
from support.harness import HERE, ROOT, Cli, build_image, unavailable, wait_until
from support.network import kernel_settings

SSH = ("--runtime", "ssh", "--hosts", "node1,node2,node3")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, torch_folder):
    sshd = os.environ.get("STACKPROOF_TEST_SSHD")
    if os.geteuid() or not sshd or not all(map(shutil.which, ssh_hosts.PROGRAMS)):
        unavailable("root, OpenSSH's client, iproute2, sudo, and sshd in STACKPROOF_TEST_SSHD")
    made, before = ssh_hosts.Hosts(tmp_path_factory.mktemp("ssh")), kernel_settings()
    try:
        made.start(sshd, shared=[ROOT, Path(sshd).parents[1], torch_folder, Path(sys.executable).parents[1]])
        yield made
    finally:
        made.stop()
    assert kernel_settings() == before


def our_temporary_files(hosts):
    return [hosts.sh("ls /tmp | grep stackproof || true", name) for name in ssh_hosts.NODES]


@pytest.fixture
def login(hosts, tmp_path, monkeypatch):
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    before = our_temporary_files(hosts)
    yield Cli(tmp_path, hosts.enter())
    assert our_temporary_files(hosts) == before


@pytest.fixture
def stack(login, oldest):
    """With the mark by which the test knows its processes on the hosts."""
    return f"{oldest},env.TEST_MARK={login.mark}"


def test_two_stacks_get_the_usual_verdicts_through_a_hostfile_and_a_jump_host(login, stack):
    (login.folder / "hostfile").write_text("node2 slots=1\nfar slots=1\n")
    options = ("--runtime", "ssh", "--hostfile", "hostfile")
    assert across_nodes.assert_the_usual_verdicts(login, stack, *options).json["nodes"] == ["node2", "far"]


def test_gloo_works_on_hosts_that_take_their_own_name_for_loopback(login, hosts, stack):
    names = "127.0.0.1 localhost\n127.0.1.1 node2\n10.77.0.1 node1\n"
    hosts.sh("cat > /run/hosts; mount --bind /run/hosts /etc/hosts", "node2", text=names)
    try:
        result = login.matrix(stack, *SSH, "--nodes", 2, "--ranks", 2, "--trials", 1, only=["init/rendezvous-env"])
    finally:
        hosts.sh("umount /etc/hosts", "node2")
    assert list(result.verdicts.values()) == ["pass"], result.err
    assert any("loopback on node2, so GLOO_SOCKET_IFNAME" in note["text"] for note in result.records("note"))


def test_a_slow_host_is_blamed_and_not_the_stack(login, hosts, stack):
    across_nodes.assert_a_slow_node_is_blamed(login, hosts, stack, *SSH)


def test_an_image_is_sent_once_and_clean_removes_it(login, hosts, engine, torch_folder):
    """Its entrypoint sets a variable. The torch is mounted, which keeps the image small."""
    for name in ("node1", "node2"):
        hosts.start_docker(name)
    tag = f"stackproof-test/host:{uuid.uuid4().hex[:8]}"
    entry = f'#!/bin/sh\necho BANNER\nexport NCCL_FROM_ENTRYPOINT=yes PATH="{torch_folder}/bin:$PATH"\nexec "$@"\n'
    recipe = 'FROM stackproof/base:local\nCOPY entry.sh /\nENTRYPOINT ["sh", "/entry.sh"]\n'
    build_image(engine, tag, {"entry.sh": entry, "Dockerfile": recipe})
    stacks = [f"image:{tag},name={name},env.TEST_MARK={login.mark}" for name in "ab"]
    try:
        options = ("--nodes", 2, "--ranks", 2, "--trials", 1, "--mount", f"{torch_folder}:ro")
        result = login.matrix(*stacks, *SSH, *options, only=["init/rendezvous-tcp"])
    finally:
        engine.images.remove(tag)
    assert [trial["outcome"] for trial in result.records()] == ["ok", "ok"], result.err
    assert result.stack("b")["observed"]["env"]["NCCL_FROM_ENTRYPOINT"] == "yes"
    assert "".join(path.read_text() for path in login.folder.glob("results/*/logs/*build*")).count("sending") == 2
    assert hosts.sh("docker ps --all --quiet", "node2") == ""
    cleaned = login("clean", "--hosts", "node1,node2", "--json").json["items"]
    assert [(item["kind"], item["state"]) for item in cleaned] == [("image", "removed")] * 2


def test_a_cut_link_and_a_killed_controller_leave_nothing_and_the_run_resumes(login, hosts, stack):
    process = login.start("matrix", stack, *SSH, *LONG_RUN)
    next_trial(login)
    with hosts.cut(2):
        run = across_nodes.assert_stops_and_says(login, process, "node2")
    process = login.start("matrix", "--resume", run)
    next_trial(login)
    process.kill()
    wait_until(lambda: not login.processes(), 10)
    login.finish(process)
    resumed = login("matrix", "--resume", run, "--json")
    assert (resumed.code, [trial["round"] for trial in resumed.records()]) == (0, list(range(4)))


def test_the_doctor_compares_the_hosts_and_an_unknown_key_is_refused(login, hosts, stack):
    known = hosts.known_hosts.read_text()
    hosts.known_hosts.write_text(known.replace("node?", "node1,node2"))
    hosts.sh("ip link add name ib0 up type bridge; ip address add 10.76.0.2/24 dev ib0", "node2")
    try:
        result = login("doctor", stack, "--hosts", "node1,node2,node3", "--device", "cpu", "--json")
        assert "node3" not in hosts.known_hosts.read_text()
    finally:
        hosts.sh("ip link delete ib0", "node2")
        hosts.known_hosts.write_text(known)
    unwell = {line["check"]: line["text"] for line in result.json["checks"] if line["status"] != "ok"}
    assert (result.code, list(unwell)) == (1, ["host", "hosts-interfaces"])
    assert "node3" in unwell["host"] and "Host key verification failed" in unwell["host"]
    assert "eth0, ib0, stackproof-data on node2" in unwell["hosts-interfaces"]


def test_watch_runs_an_unedited_torchrun_on_every_host_and_names_the_stuck_rank(login):
    command = ("torchrun", "--nproc_per_node=1", STUCK)
    result = login("watch", HERE, *SSH, "--nodes", 2, "--stall", 10, "--json", "--", *command)
    across_nodes.assert_the_stuck_rank_is_named(result, 1, "node2")
    assert "rank 1 is at step 3" in result.err


def test_a_workload_runs_on_every_host(login, stack):
    across_nodes.assert_a_workload_runs_on_two_nodes(login, stack, *SSH)


def stuck_job(login, hosts, oldest):
    """Root's job on two hosts."""
    place = ("env", "WORLD_SIZE=2", "MASTER_ADDR=node1", "MASTER_PORT=29500")
    python = oldest.removeprefix("python:")
    ranks = [[*hosts.enter(f"node{rank + 1}"), *place, f"RANK={rank}", python, STUCK] for rank in (0, 1)]
    return across_nodes.running(login.folder / "job.log", *ranks)


def test_a_plain_user_reads_roots_job_with_sudo(login, hosts, oldest):
    with stuck_job(login, hosts, oldest):
        without = login("attach", "--hosts", "admin@node1,admin@node2", "--for", 2)
        refused = login("attach", "--hosts", "guest@node1,guest@node2", "--sudo", "--for", 2)
        result = login("attach", "--hosts", "admin@node1,admin@node2", "--sudo", "--for", 2, "--json")
    assert (without.code, "add --sudo" in without.err) == (2, True), without.err
    assert (refused.code, "sudo does not work on node1" in refused.err) == (2, True), refused.err
    across_nodes.assert_the_stuck_rank_is_named(result, 1, "node2")
    assert "--sudo" in result.json["stacks"][0]["reproduce"].split()


def test_attach_reads_a_job_on_two_hosts(login, hosts, oldest):
    with stuck_job(login, hosts, oldest):
        result = login("attach", "--hosts", "node1,node2,node3,10.77.0.9", "--for", 2, "--json")
    across_nodes.assert_the_stuck_rank_is_named(result, 1, "node2")
    assert "No rank was found on node3" in result.err and "10.77.0.9 cannot be reached" in result.err
