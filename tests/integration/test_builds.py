"""Both runtimes against a private index on loopback, whose `torch` is a tiny double so that builds take seconds."""

import base64
import http.server
import io
import json
import re
import signal
import threading
import time
import uuid
import zipfile

import pytest

from stackproof.runtimes.docker import images
from support import engines
from support.harness import build_image, wait_until

PASSWORD = "planted-index-password"
TORCH = {
    "torch/__init__.py": "from torch import cuda, version\n__version__ = 'a double'\n",
    "torch/version.py": "cuda = None\n",
    "torch/cuda/__init__.py": "",
    "torch/cuda/nccl.py": "",
    "torch/distributed/__init__.py": "def is_available(): return True\ndef init_process_group(): pass\n",
}


def wheel(name, version, files, requires=""):
    stream, info = io.BytesIO(), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
        for path, text in files.items():
            archive.writestr(path, text)
    return {f"{name}-{version}-py3-none-any.whl": stream.getvalue()}


class Index(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.open.wait(60)
        name, wheels = self.path.strip("/").rpartition("/")[2], self.server.wheels
        links = "".join(f'<a href="/files/{file}">{file}</a>' for file in wheels if file.startswith(name + "-"))
        body = wheels.get(name) or links.encode()
        allowed = self.headers["Authorization"] == "Basic " + base64.b64encode(f"user:{PASSWORD}".encode()).decode()
        self.send_response(401 if not allowed else 200 if body else 404)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body) * allowed))
        self.end_headers()
        self.wfile.write(body * allowed * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def index(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        # A version of its own for each test, so that no test finds another's image.
        server.torch = f"99.{time.time_ns()}.0"
        server.wheels = wheel("torch", server.torch, TORCH, "Requires-Dist: helper\n") | wheel("helper", "1", {})
        server.asked, server.open = [], threading.Event()
        server.open.set()
        server.url = f"http://user:{PASSWORD}@127.0.0.1:{server.server_port}"
        (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {server.url}/simple\n")
        env = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "UV_CACHE_DIR": str(tmp_path / "uv")}
        server.options = {"env": env, "network": True}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.open.set()
        server.shutdown()


@pytest.fixture(params=["venv", "docker"])
def runtime(request):
    if request.param == "venv":
        yield "venv"
        return
    engine = request.getfixturevalue("engine")
    before = {image.id for image in engine.images.list(images.REPOSITORY)}
    yield "docker"
    for image in sorted(engine.images.list(images.REPOSITORY), key=lambda each: -len(each.attrs["RootFS"]["Layers"])):
        if image.id not in before:
            engine.images.remove(image.id)


@pytest.fixture(scope="module")
def quick_base(engine):
    """A double of a base image that has the compiler and the RDMA libraries, which take a minute to install.

    test_containers.py builds on the bare base, and uses them.
    """
    tag = f"stackproof-test/quick-base:{uuid.uuid4().hex[:8]}"
    headers = "/usr/include/python3.11"
    pretend = f"mkdir -p /etc/libibverbs.d {headers} && touch {headers}/Python.h && ln -s /bin/false /usr/bin/g++"
    build_image(engine, tag, {"Dockerfile": f"FROM stackproof/base:local\nRUN {pretend}\n"})
    yield tag
    engine.images.remove(tag)


@pytest.fixture
def where(runtime, request):
    """The options that choose the runtime."""
    base = ["--base-image", request.getfixturevalue("quick_base")] if runtime == "docker" else []
    return ["--runtime", runtime, *base]


def holds(content, text):
    """In the clear, or in any of the three alignments that base64 can give it."""
    encoded = [base64.b64encode(text[start : start + 18].encode()) for start in range(3)]
    return any(secret in content for secret in (text.encode(), *encoded))


def test_a_locked_build_has_the_packages_of_the_run_and_no_login_is_kept(cli, index, runtime, where, request):
    run = cli.matrix(f"torch={index.torch}", *where, only=["init/startup"], **index.options)
    first = run.json["stacks"][0]["build"]
    assert first["packages"] == ["helper==1", f"torch=={index.torch}"]
    index.wheels |= wheel("helper", "2", {})
    locked = cli("build", "--locked", run.json["run"], "--json", **index.options)
    rebuilt = locked.json["stacks"][0]["build"]
    assert (locked.code, rebuilt["packages"], rebuilt["runtime"]) == (0, first["packages"], runtime)
    assert rebuilt["target"] != first["target"]
    kept = (run.err + run.page + cli.recorded()).encode()
    if runtime == "docker":
        image = request.getfixturevalue("engine").images.get(first["image_id"])
        kept += b"".join(image.save()) + json.dumps([image.history(), image.attrs]).encode()
    assert not holds(kept, PASSWORD)


def test_a_cuda_build_comes_from_the_users_mirror(cli, index):
    (cli.folder / "c.toml").write_text(f'torch_index = "{index.url}/whl"')
    result = cli("build", f"torch={index.torch},cuda=12.6", "--config", "c.toml", "--runtime", "venv", **index.options)
    assert result.code == 0
    assert "/whl/cu126/torch/" in index.asked


def test_a_version_that_the_index_lacks_is_refused_before_any_build(cli, index):
    result = cli("matrix", "torch=2.5.7", "--runtime", "venv", "--device", "cpu", **index.options)
    assert (result.code, len(result.err.splitlines())) == (2, 1)
    assert "no torch 2.5.7. The nearest known releases are 2.5.0, 2.5.1, 2.6.0" in result.err
    assert not (cli.folder / "cache").exists()


def test_a_failed_build_is_broken_with_the_installers_reason(cli, index, where):
    result = cli("build", "torch=2.4.0", *where, "--json", **index.options)
    assert result.code == 1
    assert "no version of torch==2.4.0" in result.json["stacks"][0]["broken"]


def test_an_interrupted_build_leaves_nothing(cli, index, engine, quick_base):
    def present():
        """All that descends from the base has its label."""
        ours = {"all": True, "filters": {"label": cli.mark}}
        return {each.id for each in (*engine.containers.list(**ours), *engine.images.list(**ours))}

    tag = f"stackproof-test/base:{cli.mark}"
    base = build_image(engine, tag, {"Dockerfile": f"FROM {quick_base}\nLABEL {cli.mark}=yes\n"})
    try:
        index.open.clear()
        process = cli.start("build", "torch=2.4.0", "--runtime", "docker", "--base-image", tag, **index.options)
        wait_until(lambda: index.asked or process.poll() is not None, limit_s=600)
        assert index.asked, cli.finish(process).err
        during = present()
        process.send_signal(signal.SIGINT)
        assert (cli.finish(process).code, len(during) > 2, present()) == (3, True, {base.id})
    finally:
        engine.images.remove(tag)


def test_a_teams_packages_are_added_and_one_that_replaces_torch_is_reported(cli, index, where):
    index.wheels |= wheel("private", "1", {}) | wheel("torch", "98", TORCH)
    # Like torchvision, whose every release pins its own torch.
    index.wheels |= wheel("extra", "1", {}, f"Requires-Dist: torch=={index.torch}\n")
    index.wheels |= wheel("extra", "2", {}, "Requires-Dist: torch==98\n")
    ((name, content),) = wheel("local", "1", {}).items()
    (cli.folder / name).write_bytes(content)
    (cli.folder / "team.txt").write_text(f"./{name}\nprivate @ {index.url}/files/private-1-py3-none-any.whl\n")
    stacks = (f"torch={index.torch},pip=extra,requirements=team.txt", f"torch={index.torch},pip=extra==2")
    result = cli("build", *stacks, *where, "--json", **index.options)
    added, replaced = result.json["stacks"]
    assert set(added["build"]["packages"]) >= {"extra==1", "local==1", "private==1", f"torch=={index.torch}"}
    assert (result.code, bool(re.search("would replace its torch.*torch==98", replaced["broken"]))) == (1, True)
    assert PASSWORD not in result.out + result.err


@pytest.mark.parametrize("runtime", ["docker"], indirect=True)
def test_an_image_takes_packages_without_a_login_in_a_layer_or_a_credential_helper(cli, index, where, engine):
    (cli.folder / "config.json").write_text('{"credsStore": "no-such-helper"}')
    index.options["env"]["DOCKER_CONFIG"] = str(cli.folder)
    below = cli("build", f"torch={index.torch}", *where, "--json", **index.options).json["stacks"][0]["build"]["target"]
    tag = f"stackproof-test/team:{cli.mark}"
    build_image(engine, tag, {"Dockerfile": f"FROM {below}\nUSER nobody\n"})
    index.wheels |= wheel("private", "1", {})
    stack = f"image:{tag},pip=private @ {index.url}/files/private-1-py3-none-any.whl"
    result = cli("build", stack, "--json", **index.options)
    image = engine.images.get(result.json["stacks"][0]["build"]["target"])
    kept = b"".join(image.save()) + json.dumps([image.history(), image.attrs, result.out, result.err]).encode()
    engine.images.remove(image.id)
    engine.images.remove(tag)
    assert ("private==1" in result.json["stacks"][0]["build"]["packages"], result.code) == (True, 0)
    assert (image.attrs["Config"]["User"], holds(kept, PASSWORD)) == ("nobody", False)


def test_a_run_whose_stacks_are_built_asks_nothing_of_the_index(cli, index, runtime, where):
    index.wheels |= wheel("extra", "1", {})
    stack = f"torch={index.torch},pip=extra==1"
    assert cli("build", stack, *where, **index.options).code == 0
    index.asked.clear()
    # The base image is not here, and its registry would be the index's server.
    absent = ["--base-image", f"127.0.0.1:{index.server_port}/base"] if runtime == "venv" else where
    run = cli.matrix(stack, *absent, only=["init/startup"], **index.options)
    assert (run.json["stacks"][0]["build"]["runtime"], index.asked) == (runtime, [])


def test_an_unpinned_package_follows_its_releases_and_stays_while_the_index_is_away(cli, index):
    def installed():
        stack = f"torch={index.torch},pip=extra"
        result = cli.matrix(stack, "--runtime", "venv", only=["init/startup"], **index.options)
        return [each for each in result.json["stacks"][0]["build"]["packages"] if "extra" in each]

    for version in "12":
        index.wheels |= wheel("extra", version, {})
        assert installed() == [f"extra=={version}"]
    index.wheels = {}
    assert installed() == ["extra==2"]


def test_podman_builds_a_stack_and_keeps_no_login(cli, index, engine, quick_base):
    with engines.podman() as (env, client):
        client.images.load(engine.images.get(quick_base).save(named=True))
        index.options["env"] |= env
        result = cli(
            "build",
            f"torch={index.torch}",
            "--runtime",
            "docker",
            "--base-image",
            quick_base,
            "--json",
            **index.options,
        )
        assert result.code == 0, result.err
        image = client.images.get(result.json["stacks"][0]["build"]["target"])
        assert not holds(b"".join(image.save()) + json.dumps([image.history(), image.attrs]).encode(), PASSWORD)
