"""Runs the real command, and checks that it leaves nothing running."""

import contextlib
import functools
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import time
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOUBLES = ROOT / "tests" / "support" / "doubles"
HERE = f"python:{sys.executable}"
# Brings loopback up in a new network namespace, then becomes the command.
_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
os.execvp(sys.argv[1], sys.argv[1:])
"""
# For tests that wait out many hangs: the real command, with shorter floors under its deadlines.
_IMPATIENT = "from stackproof.planning import deadlines; deadlines.FLOOR_S.update(cpu=3, cuda=3)"


def unavailable(what):
    """CI installs everything, so there a missing thing is a failure and not a skip."""
    if os.environ.get("STACKPROOF_TEST_REQUIRE_ALL"):
        pytest.fail(f"CI needs {what}")
    pytest.skip(f"needs {what}")


@functools.cache
def loopback_only():
    """A command prefix that keeps torch's name lookups away from the host's resolver, where the host allows it."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", "--net", *user, sys.executable, "-I", "-c", _LOOPBACK]
    resolves = [sys.executable, "-c", "import socket; socket.gethostbyname(socket.gethostname())"]
    with contextlib.suppress(OSError):
        if subprocess.run([*prefix, *resolves], capture_output=True).returncode == 0:
            return prefix
    return []


def python_path(*first):
    """These folders, then the inherited ones, which hold the dependencies after `pip install --target`."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return os.pathsep.join([*map(str, first), *map(os.path.abspath, inherited)])


def doubled(double, name="planted", stack=HERE, folder=None):
    """A stack with one of tests/support/doubles planted in it. `folder` is where a container has them."""
    return f"{stack},name={name},env.PYTHONPATH={folder or python_path(DOUBLES)},env.DOUBLE={double}"


def build_image(engine, tag, files):
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    context.seek(0)
    return engine.images.build(fileobj=context, custom_context=True, tag=tag, rm=True)[0]


def wait_until(condition, limit_s=90):
    limit = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < limit, "gave up waiting"
        time.sleep(0.1)


def assert_resumes(cli, trials, **options):
    """The latest run opens as incomplete, and --resume adds just the trials that it lacks."""
    before, opened = cli.recorded(), cli("report", "--json")
    assert (opened.code, set(opened.verdicts.values())) == (3, {"incomplete"})
    resumed = cli("matrix", "--resume", opened.json["run"], "--json", **options)
    assert (resumed.code, cli.recorded().startswith(before)) == (0, True), resumed.err
    assert sum(check["trials"] for check in resumed.json["checks"]) == trials
    assert cli("report", "--json").json == resumed.json
    return resumed


class Result:
    def __init__(self, code, out, err):
        self.code, self.out, self.err = code, out, err

    @functools.cached_property
    def json(self):
        assert self.out.startswith("{"), self.err
        return json.loads(self.out)

    @property
    def verdicts(self):
        return {stack["name"]: stack["verdict"] for stack in self.json["stacks"]}

    def stack(self, name):
        return next(stack for stack in self.json["stacks"] if stack["name"] == name)

    def check(self, check, stack=None):
        return next(c for c in self.json["checks"] if c["check"] == check and stack in (None, c["stack"]))

    def records(self, kind="trial"):
        lines = Path(self.json["path"], "records.jsonl").read_text().splitlines()
        return [
            record
            for record in map(json.loads, filter(lambda line: line.endswith("}"), lines))
            if record["kind"] == kind
        ]

    @property
    def page(self):
        return Path(self.json["report"]).read_text()


class Cli:
    """The real command, in a folder of its own."""

    coverage_file = None  # set by conftest.py under --cov

    def __init__(self, folder, prefix=(), first=None):
        """`first` is a line of Python that runs before the command."""
        self.prefix = prefix
        self._first = first
        self.folder = Path(folder)
        self.mark = uuid.uuid4().hex
        self._running = set()

    def _entry(self, impatient):
        if first := _IMPATIENT if impatient else self._first:
            return ["-c", f"{first}; from stackproof import cli; cli.main()"]
        if self.coverage_file:
            options = ["--parallel-mode", f"--rcfile={ROOT / 'pyproject.toml'}", f"--data-file={self.coverage_file}"]
            return ["-m", "coverage", "run", *options, "-m", "stackproof"]
        return ["-m", "stackproof"]

    def start(self, *arguments, env=None, network=False, stdin=False, impatient=False, out=subprocess.PIPE):
        path = python_path(ROOT / "src", ROOT / "suites")
        own = {"PYTHONPATH": path, "TEST_MARK": self.mark, "STACKPROOF_CACHE": str(self.folder / "cache")}
        prefix = self.prefix
        if not prefix and not network:
            prefix = loopback_only()
        command = [*prefix, sys.executable, *self._entry(impatient), *map(str, arguments)]
        pipes = {"stdout": out, "stderr": out, "text": True}
        pipes["stdin"] = subprocess.PIPE if stdin else subprocess.DEVNULL
        process = subprocess.Popen(command, cwd=self.folder, env=os.environ | own | (env or {}), **pipes)
        self._running.add(process)
        return process

    def finish(self, process, limit_s=1200):
        try:
            out, err = process.communicate(timeout=limit_s)
        finally:
            process.kill()
        assert not re.search(r'File ".*/src/stackproof/', err), err  # a traceback of ours, not of a job
        self._running = {other for other in self._running if other is not process and other.returncode is None}
        assert self._running or not self.processes(), "processes outlived the command"
        return Result(process.returncode, out, err)

    def __call__(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def matrix(self, *arguments, only=(), device="cpu", experiments=False, **options):
        chosen = [word for pattern in only for word in ("--only", pattern)]
        chosen += [] if experiments else ["--experiment-budget", "0"]
        return self("matrix", *arguments, *chosen, "--device", device, "--json", **options)

    def processes(self):
        """The processes that descend from a command started here."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    def recorded(self):
        return "".join(path.read_text() for path in self.folder.glob("results/*/records.jsonl"))
