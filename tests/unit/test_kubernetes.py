"""The Kubernetes runtime's manifests, its reading of pods, and the stream that outlasts its connections."""

import json
import random
import subprocess
from types import SimpleNamespace

import pytest

from stackproof.accelerators import nvidia
from stackproof.app import matrix
from stackproof.config import Config, Kubernetes
from stackproof.errors import BrokenStack, Halted, HarnessFault, UsageError
from stackproof.options.commands import MatrixOptions
from stackproof.runtimes.kubernetes import reach
from stackproof.runtimes.kubernetes.gang import Gang
from stackproof.runtimes.kubernetes.manifests import Wanted
from stackproof.runtimes.kubernetes.namespace import Namespace
from stackproof.runtimes.kubernetes.pods import Pod, require_one_image
from stackproof_suites.harness.keeper import End

SITE = """
[kubernetes]
node_selector = { "nvidia.com/gpu.present" = true }
tolerations = { key = "nvidia.com/gpu", operator = "Exists" }
service_account = "runner"
pull_secrets = "ngc"
rdma = { "rdma/ib" = 1 }
host_network = true
labels = { "kueue.x-k8s.io/queue-name" = "research" }
[kubernetes.patch.spec.template.spec]
priorityClassName = "high"
volumes = [{ name = "data", persistentVolumeClaim = { claimName = "data" } }]
[[kubernetes.patch.spec.template.spec.containers]]
name = "stack"
resources = { requests = { cpu = "8" } }
volumeMounts = [{ name = "data", mountPath = "/data" }]
"""


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))

    def run(*stacks, config="", **options):
        (tmp_path / "c.toml").write_text(config)
        values = {"runtime": "kubernetes", "config": tmp_path / "c.toml"} | options
        return matrix.dry_run(stacks or ["ngc:25.06"], MatrixOptions.from_values(values)).document.manifests

    return run


def test_a_stack_is_a_job_that_asks_for_gpus_and_ends_by_itself(dry_run):
    first, old, new = dry_run("ngc:25.06,env.HF_TOKEN=planted-value", "ngc:25.10", nodes=3, gpus_per_node=8)
    pod = new["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (container["image"], "command" in container) == ("nvcr.io/nvidia/pytorch:25.10-py3", False)
    assert container["resources"] == {"limits": {"nvidia.com/gpu": "8"}}
    assert pod["volumes"][0] == {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": str(8 << 30)}}
    assert json.dumps(pod["affinity"]["nodeAffinity"]).count("metadata.name") == 3
    assert "nodeAffinity" not in first["spec"]["template"]["spec"]["affinity"]
    limits = [new["spec"][key] for key in ("parallelism", "activeDeadlineSeconds", "ttlSecondsAfterFinished")]
    assert limits == [3, 86400, 60]
    assert "HF_TOKEN" not in json.dumps(old) and "$(" not in json.dumps(old)


def test_the_config_adds_what_a_site_needs(dry_run):
    job = dry_run(config=SITE, gpus_per_node=8)[-1]
    pod = job["spec"]["template"]["spec"]
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    expected = {
        "nodeSelector": {"nvidia.com/gpu.present": "true"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "serviceAccountName": "runner",
        "imagePullSecrets": [{"name": "ngc"}],
        "hostNetwork": True,
        "priorityClassName": "high",
    }
    assert {key: pod[key] for key in expected} == expected
    (container,) = pod["containers"]
    assert container["resources"] == {"limits": {"nvidia.com/gpu": "8", "rdma/ib": "1"}, "requests": {"cpu": "8"}}
    assert [volume["name"] for volume in pod["volumes"]] == ["shm", "stackproof", "data"]
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/dev/shm", "/stackproof", "/data"]


@pytest.mark.parametrize(
    ("stack", "options", "said"),
    [
        ("python:/opt/env", {}, "a pod needs an image"),
        ("torch=2.7.1", {}, "Add --registry"),
        ("ngc:25.06", {"registry": "https://me:word@host/x"}, "not a repository"),
        ("ngc:25.06", {"device": "cuda"}, "Add --gpus-per-node"),
        ("ngc:25.06", {"gpus": "0,1"}, "Leave out --gpus"),
        ("ngc:25.06", {"config": "[kubernetes]\nlease = '5m'"}, "from 10s to 60s"),
        ("ngc:25.06", {"config": "[kubernetes]\nnode_selecter = {}"}, "node_selector"),
        ("ngc:25.06", {"config": "[kubernetes.patch]\nenv = [{name = 'HF_TOKEN', value = 'x'}]"}, "secret in HF_TOKEN"),
        ("ngc:25.06", {"config": "[kubernetes.patch.metadata.annotations]\nwandb_api_key = 'x'"}, "in wandb_api_key"),
        ("ngc:25.06", {"config": "[kubernetes.patch]\nargs = ['--password', 'planted-value']"}, "holds a secret"),
        ("ngc:25.06", {"config": "[container]\nentrypoint = ['env', 'HF_TOKEN=planted-value']"}, "holds a secret"),
    ],
)
def test_bad_input_is_refused(dry_run, stack, options, said):
    with pytest.raises(UsageError, match=said):
        dry_run(stack, **options)


def test_a_reference_to_a_secret_is_none(dry_run):
    config = """
    [kubernetes.patch.spec.template]
    metadata.annotations = { "vault.hashicorp.com/agent-inject-secret-hf" = "team/hf" }
    spec.volumes = [{ name = "hf", secret = { secretName = "hf" } }]
    spec.containers = [{ name = "stack", env = [{ name = "HF_TOKEN", valueFrom.secretKeyRef.key = "token" }] }]
    """
    assert "secretKeyRef" in json.dumps(dry_run(config=config))


@pytest.mark.parametrize(("mode", "read_only"), [("", False), (":rw", False), (":ro", True), (":ro,z", True)])
def test_a_mount_keeps_its_mode(dry_run, tmp_path, mode, read_only):
    job = dry_run(config=f"[container]\nmounts = ['{tmp_path}:/data{mode}']")[-1]
    assert job["spec"]["template"]["spec"]["containers"][0]["volumeMounts"][-1]["readOnly"] is read_only


def test_the_kubeconfig_gives_the_namespace_or_a_clear_error(tmp_path, monkeypatch):
    path = tmp_path / "kubeconfig"
    monkeypatch.setenv("KUBECONFIG", str(path))
    with pytest.raises(UsageError, match="no kubeconfig"):
        Namespace(Kubernetes(context="lab"))
    contexts = [{"name": "lab", "context": {"cluster": "c", "namespace": "team"}}]
    path.write_text(
        json.dumps(
            {
                "clusters": [{"name": "c", "cluster": {"server": "http://unused.test"}}],
                "users": [],
                "contexts": contexts,
            }
        )
    )
    assert Namespace(Kubernetes(context="lab")).name == "team"
    assert Namespace(Kubernetes(context="lab", namespace="mine")).name == "mine"
    with pytest.raises(UsageError, match="Did you mean 'lab'"):
        Namespace(Kubernetes(context="labs"))
    for text in ("", "{", "[1]"):
        path.write_text(text)
        with pytest.raises(UsageError, match="kubeconfig cannot be used"):
            Namespace(Kubernetes())


def ended(reason):
    return {"containerStatuses": [{"name": "stack", "state": {"terminated": {"reason": reason}}}]}


@pytest.mark.parametrize(
    ("status", "why"),
    [
        (ended("Error"), None),
        (ended("Completed"), None),
        (ended("OOMKilled"), "OOMKilled"),
        (ended("Error") | {"reason": "Evicted", "message": "Low on memory."}, "Evicted: Low on memory"),
        (
            {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]},
            "PreemptionByScheduler",
        ),
    ],
)
def test_what_the_cluster_did_to_a_pod_is_told_from_its_own_end(status, why):
    pod = Pod({"metadata": {"name": "p"}, "spec": {"nodeName": "n"}, "status": status})
    assert pod.trouble == (why and f"Pod p on node n was lost: {why}")


def raw_pod(node, **container):
    status = {"phase": "Running", "containerStatuses": [{"name": "stack", "state": {}} | container]}
    return {
        "metadata": {"name": f"p-{node}"},
        "spec": {"nodeName": node, "containers": [{"name": "c"}]},
        "status": status,
    }


@pytest.mark.parametrize(
    ("state", "reason", "message", "kind"),
    [
        ("waiting", "ImagePullBackOff", "manifest unknown", BrokenStack),
        ("waiting", "ImagePullBackOff", "429 toomanyrequests", HarnessFault),
        ("waiting", "ImagePullBackOff", "write blob: no space left on device", Halted),
        ("terminated", "StartError", "nvidia-container-cli: nvml error: driver/library version mismatch", HarnessFault),
    ],
)
def test_a_pod_that_does_not_start_is_broken_only_if_its_image_is_why(state, reason, message, kind):
    found = [raw_pod("node1", state={state: {"reason": reason, "message": message}})]
    api = SimpleNamespace(pods=lambda *_: found, events=lambda _: [])  # a double
    with pytest.raises(kind, match=f"node1.*{message}"):
        Gang(api, Config(), Wanted("image", 8)).wait_until_started(lambda pod: None, print)


def test_nodes_must_have_one_image_under_a_tag():
    def on_nodes(*ids):
        return [Pod(raw_pod(f"node{number}", imageID=each)) for number, each in enumerate(ids)]

    require_one_image("train:nightly", on_nodes("r/train@sha256:1", "mirror/train@sha256:1", "sha256:loaded"))
    with pytest.raises(HarnessFault, match="node0 and node1 have different images"):
        require_one_image("train:nightly", on_nodes("r/train@sha256:1", "r/train@sha256:2"))


def test_attach_says_why_a_pod_is_not_running(monkeypatch):
    found = [raw_pod("a"), raw_pod("b", name="c", state={"terminated": {"reason": "OOMKilled"}}), raw_pod("c")]
    found[1]["status"]["phase"] = "Failed"
    found[2]["status"] |= {"phase": "Failed", "reason": "Evicted"}
    monkeypatch.setattr(reach, "Namespace", lambda _: SimpleNamespace(pods=lambda *_, **__: found))
    reached, lost = reach.pods(Kubernetes(), "job=train", [], None)
    assert [each.name for each in reached] == ["a"]
    assert lost == ["Pod p-b is not running: OOMKilled.", "Pod p-c on node c was lost: Evicted."]


def test_a_driver_that_is_only_mounted_comes_after_the_images_own_paths(tmp_path):
    script = nvidia.FIND_MOUNTED_DRIVER.replace("/usr/local/nvidia", str(tmp_path)) + 'echo "$LD_LIBRARY_PATH"'

    def libraries(**env):
        return subprocess.check_output(["/bin/sh", "-c", script], env=env, text=True).strip()

    assert libraries(LD_LIBRARY_PATH="/own") == "/own"
    (tmp_path / "lib64").mkdir()
    assert (libraries(), libraries(LD_LIBRARY_PATH="/own")) == (f"{tmp_path}/lib64", f"/own:{tmp_path}/lib64")


@pytest.mark.parametrize("seed", range(20))
def test_no_byte_is_lost_or_doubled_when_connections_break(seed):
    chance = random.Random(seed)
    ends, sent, received, in_flight = (End(), End()), [b"", b""], [b"", b""], [b"", b""]

    def carry(side, count):
        received[1 - side] += ends[1 - side].take(in_flight[side][:count])
        in_flight[side] = in_flight[side][count:]

    for _ in range(300):
        side, data = chance.randrange(2), chance.randbytes(chance.choice([0, 5, 900]))
        ends[side].unconfirmed += data
        sent[side] += data
        in_flight[side] += ends[side].frame()
        carry(side, chance.randrange(len(in_flight[side]) + 1))
        if chance.random() < 0.1:
            in_flight[:] = b"", b""
            for end in ends:
                end.reconnect()
    for side in (0, 1) * 4:
        in_flight[side] += ends[side].frame()
        carry(side, len(in_flight[side]))
    assert (received, [end.unconfirmed for end in ends]) == (sent[::-1], [b"", b""])
