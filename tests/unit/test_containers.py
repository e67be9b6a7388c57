"""What is asked of a container engine, and whose fault its refusals are."""

import contextlib
import io

import docker
import pytest
import requests
from docker.errors import APIError

from stackproof.accelerators import nvidia
from stackproof.accelerators.nvidia import Gpu
from stackproof.config import Container
from stackproof.errors import BrokenStack, Halted, HarnessFault
from stackproof.runtimes import container_settings
from stackproof.runtimes.any_container import Entrypoints
from stackproof.runtimes.docker import containers, images, queries
from stackproof.runtimes.interface import StartRequest
from stackproof.stacks.spec import parse
from stackproof.store import Prepared
from stackproof_suites.protocol import Setup

GPUS = [Gpu(4, "GPU-4", "", "", 0, 0)]


def test_a_failed_pull_from_ngc_gets_the_login_hint():
    assert "$oauthtoken" in str(images.pull_failure("nvcr.io/nvidia/pytorch:25.06-py3", "unauthorized"))


@pytest.mark.parametrize(
    ("setting", "env", "network"),
    [
        ("auto", {}, "none"),
        ("auto", {"NCCL_SOCKET_IFNAME": "=lo"}, "none"),
        ("auto", {"NCCL_SOCKET_IFNAME": "eth0"}, "host"),
        ("host", {}, "host"),
    ],
)
def test_the_network_follows_the_interface_that_a_stack_names(setting, env, network):
    assert containers.network_for(Container(network=setting), env) == network


class Engine:
    """A double of an engine, which gives these refusals in turn and keeps what it was asked for."""

    def __init__(self, version="27.0.1", name="Docker", refusals=()):
        self.about = {"Version": version, "Components": [{"Name": f"{name} Engine"}]}
        self.refusals, self.asked = list(refusals), []
        self.containers = self.images = self
        self.attrs = {"Config": {}}

    def version(self):
        return self.about

    def get(self, image):
        return self

    def create(self, image, *command, **options):
        self.asked.append(options)
        raise APIError("refused", explanation=self.refusals.pop(0).format(**options))


def start(engine):
    request = StartRequest(
        parse("image:a"), Prepared(runtime="docker", target="a"), GPUS, Setup("cuda", [], False, False)
    )
    with contextlib.ExitStack() as cleanup:
        containers.ContainerLauncher(engine, Container()).start(request, cleanup)


@pytest.mark.parametrize(
    ("refusal", "kind"),
    [
        ('exec: "sh": executable file not found in $PATH', BrokenStack),
        ("unable to find user trainer", BrokenStack),
        ("nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0", BrokenStack),
        ("nvidia-container-cli: initialization error: nvml error: driver/library version mismatch", HarnessFault),
        ("failed to create shim task: cgroups: cannot find mount destination", HarnessFault),
    ],
)
def test_a_container_that_does_not_start_is_broken_only_if_its_image_is_why(refusal, kind):
    with pytest.raises(kind, match="does not start"):
        start(Engine(refusals=[refusal]))


@pytest.mark.parametrize(
    "refusal",
    ["could not select device driver", "invoking the NVIDIA Container Runtime Hook directly is not supported"],
)
def test_cdi_is_tried_when_the_plain_request_is_refused(refusal):
    engine = Engine(refusals=[refusal, "enough"])
    with pytest.raises(HarnessFault):
        start(engine)
    assert [options["device_requests"][0]["Driver"] for options in engine.asked] == ["", "cdi"]


def test_podman_is_asked_for_gpus_by_cdi_unless_it_would_drop_the_request():
    engine = Engine("5.4.0-dev", "Podman", ["enough"])
    with pytest.raises(HarnessFault):
        start(engine)
    assert engine.asked[0]["device_requests"][0]["DeviceIDs"] == ["nvidia.com/gpu=GPU-4"]
    with pytest.raises(Halted, match=r"Podman 4\.9\.3 gives no GPU"):
        start(Engine("4.9.3", "Podman"))


def test_an_engine_that_cannot_see_this_hosts_files_is_the_hosts_fault():
    engine = Engine(refusals=["bind source path does not exist: {mounts[0][Source]}"])
    with pytest.raises(Halted, match="Set TMPDIR"):
        containers.check_mounting(engine, "a")


def test_the_containerd_store_is_not_under_the_data_root(monkeypatch, tmp_path):
    monkeypatch.setattr(queries, "CONTAINERD_FOLDER", tmp_path)
    classic = {"DockerRootDir": "/data", "DriverStatus": [["Backing Filesystem", "extfs"]]}
    newer = classic | {"DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]]}
    assert [str(queries.image_folder(about)) for about in (classic, newer)] == ["/data", str(tmp_path)]


def test_an_error_is_read_from_either_field():
    events = [{"errorDetail": {"message": "a"}}, {"error": "b"}, {"status": "c", "errorDetail": None}]
    assert [images.error_in(event) for event in events] == ["a", "b", None]


@pytest.mark.parametrize(
    ("reason", "kind"),
    [
        ("manifest unknown", BrokenStack),
        ("read tcp: connection reset by peer", HarnessFault),
        ("proxyconnect tcp: connection refused", HarnessFault),
        ("unexpected EOF", HarnessFault),
        ("toomanyrequests: You have reached your pull rate limit", HarnessFault),
        ("received unexpected HTTP status: 503 Service Unavailable", HarnessFault),
        ("write /var/lib/docker/tmp/blob: no space left on device", Halted),
    ],
)
def test_a_failed_pull_is_the_stacks_fault_only_if_the_image_is_not_there(reason, kind):
    assert type(images.pull_failure("a/b:1", reason)) is kind


def test_a_folder_can_be_mounted_twice_and_with_any_mode():
    assert containers.volumes(["/a:/b:ro,z", "/a:/c"]) == {
        "/a": {"bind": "/b", "mode": "ro,z"},
        "/a/.": {"bind": "/c", "mode": "rw"},
    }


@pytest.mark.parametrize(("network", "given"), [("none", False), ("host", True)])
def test_rdma_devices_go_only_to_a_container_with_a_network(monkeypatch, tmp_path, network, given):
    monkeypatch.setattr(containers, "INFINIBAND", str(tmp_path))
    options = containers.ContainerLauncher(Engine(), Container()).options(parse("image:a"), tmp_path, [], network)
    assert (str(tmp_path) in options["devices"]) is given


def test_a_build_runs_no_credential_helper(monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text('{"credsStore": "no-such-helper"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    api = docker.APIClient(f"unix://{tmp_path}/engine.sock", version="1.43")
    sent = []
    monkeypatch.setattr(api, "send", lambda request, **_: sent.append(request.path_url) or requests.Response())
    with pytest.raises(images.ENGINE_ERRORS, match="no-such-helper"), pytest.warns(UserWarning):
        api.build(fileobj=io.BytesIO(), custom_context=True)
    images.forget_logins(api)
    api.build(fileobj=io.BytesIO(), custom_context=True)
    assert [url.partition("?")[0] for url in sent] == ["/v1.43/build"]


def test_docker_is_not_taken_for_podman_because_of_a_word_in_its_answer():
    engine = Engine()
    engine.about["KernelVersion"] = "6.8.0-podman-machine"
    assert queries.podman_release(engine) is None


@pytest.mark.parametrize(
    ("runtimes", "is_installed"),
    [
        ({"nvidia": {}}, True),
        ({"gpu": {"path": "/usr/bin/nvidia-container-runtime"}}, True),
        ({"runc": {"path": "runc", "runtimeArgs": ["--log=/home/nvidia/runc.log"]}}, False),
    ],
)
def test_the_gpu_toolkit_is_known_by_a_runtimes_name_or_program(monkeypatch, tmp_path, runtimes, is_installed):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(nvidia, "CDI_FOLDERS", ())
    assert bool(nvidia.sign_of_container_toolkit(runtimes)) is is_installed


def test_each_refusal_gives_up_one_setting_until_none_is_left():
    refused = []
    while setting := container_settings.next_refused("Unable to apply caps", Container(), False, refused):
        refused.append(setting)
    settings = container_settings.choose(Container(), parse("image:a"), False, refused, [])
    assert (refused, settings.capabilities, settings.init) == (["SYS_NICE", "SYS_PTRACE"], [], True)


def test_an_entrypoint_is_kept_until_it_is_skipped_for_that_image():
    entrypoints = Entrypoints(Container())
    entrypoints.to_check("a", lambda: False).skip()
    assert [entrypoints.override(image) for image in "ab"] == [[], None]
    assert entrypoints.to_check("a", lambda: False) is None


def test_a_configured_entrypoint_is_never_skipped():
    entrypoints = Entrypoints(Container(entrypoint=["env"]))
    assert (entrypoints.override("a"), entrypoints.to_check("a", lambda: False)) == (["env"], None)
