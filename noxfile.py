"""Thin sessions around the stackproof command, and the project's own checks."""

import os

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.sessions = ["lint", "tests"]

LOCK = "dev-constraints.txt"
# nox would kill the command half a second after Ctrl-C, before it has removed its containers.
CLEAN_UP_S = 120
UV_WITH_PIP_SETTINGS = """
import os, sys, uv
from stackproof.builder.indexes import environment
os.execve(uv.find_uv_bin(), ["uv", *sys.argv[1:], "--python", sys.executable], environment())
"""


def _add_command(name: str, doc: str, session_name: str | None = None) -> None:
    def command(session: nox.Session) -> None:
        session.install("-e", ".")
        session.run("stackproof", name, *session.posargs, interrupt_timeout=CLEAN_UP_S)

    command.__doc__ = doc
    nox.session(name=session_name or name, reuse_venv=True)(command)


_add_command("matrix", "Build the stacks, run the checks, judge them and write the report.")
_add_command("build", "Only build the stacks, or images that run by themselves.")
_add_command("report", "Judge and render a stored run again.")
_add_command("runs", "List the stored runs with their stacks and verdicts.")
_add_command("status", "Show how far a run is and what it has found.")
_add_command("compare", "Compare stored runs.")
_add_command("publish", "Add runs to a static site.")
_add_command("import", "Store nccl-tests output as a run.")
_add_command("init", "Write a commented config file.")
_add_command("clean", "List and remove stackproof's own images, environments and containers.")
_add_command("doctor", "Check this host, and these stacks against it.")
_add_command("selftest", "Test stackproof itself on this host's GPUs, and keep the output in an archive.", "gpu")
_add_command("attach", "Say why a job that is already running hangs.")
_add_command("explain", "Name the cause in the logs of any job.")
_add_command("bisect", "Find the component and the release that changed a check.")
_add_command("base", "Make a base image from Debian's packages, for hosts that reach no registry.")


@nox.session(reuse_venv=True)
def watch(session: nox.Session) -> None:
    """Run your own job under the watcher."""
    session.install("-e", ".")
    # The job must find the user's own python, and nox would put this session's first.
    outer = [f"{name}={os.environ[name]}" for name in ("PATH", "VIRTUAL_ENV", "CONDA_PREFIX") if name in os.environ]
    command = ["env", "-u", "VIRTUAL_ENV", *outer, os.path.join(session.bin, "stackproof"), "watch", *session.posargs]
    session.run(*command, external=True, log=False, interrupt_timeout=CLEAN_UP_S)


def _install(session: nox.Session, extra: str) -> None:
    """Install stackproof and one of its extras, at the locked versions."""
    session.install("--constraint", LOCK, "-e", ".")
    # uv links torch from its cache, where pip would copy 5 GB into each session.
    arguments = ["pip", "install", "--quiet", "--constraint", LOCK, "-e", f".[{extra}]"]
    session.run_install("python", "-c", UV_WITH_PIP_SETTINGS, *arguments, log=False)
    # uv installs no bytecode, and without it each of the tests' commands would compile scipy and torch again.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""


def _pytest(session: nox.Session, paths: list[str], *options: str) -> None:
    """Run the tests in these paths, or in those that are named after `--`."""
    session.run(
        "pytest", "-o", f"testpaths={' '.join(paths)}", *options, *session.posargs, interrupt_timeout=CLEAN_UP_S
    )


@nox.session(reuse_venv=True)
def unit(session: nox.Session) -> None:
    """Run the quick tests, which need no torch, Docker or browser."""
    _install(session, "unit")
    _pytest(session, ["tests/unit"], "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal")


@nox.session(reuse_venv=True)
def tests(session: nox.Session) -> None:
    """Run all tests but the clusters', with pretend GPUs in place of real ones. Pass --cov for coverage."""
    _install(session, "dev")
    # Most tests wait for a rank or a deadline, so three keep two cores busy.
    parallel = ["--numprocesses=3", "--dist=loadgroup", "--no-loadscope-reorder"]
    _pytest(session, ["tests/unit", "tests/integration"], *parallel)


@nox.session(reuse_venv=True)
def clusters(session: nox.Session) -> None:
    """Run the tests across the nodes of a Slurm, a Kubernetes and ssh hosts that they start. They need root."""
    _install(session, "dev")
    # Each file has a cluster of its own, and most of their time is spent waiting.
    _pytest(session, ["tests/clusters"], "--numprocesses=2", "--dist=loadgroup")


@nox.session(name="gpu-kit", reuse_venv=True)
def gpu_kit(session: nox.Session) -> None:
    """Pack the `gpu` session into one file, for a host with no network, no Docker and no nox."""
    session.install("-e", ".")
    session.run("python", "images/gpu_kit/pack.py", *session.posargs)


@nox.session(reuse_venv=True)
def releases(session: nox.Session) -> None:
    """Run every check on each release of torch from 2.1, or on those named after `--`. It resumes."""
    _install(session, "unit")
    session.run("python", "-m", "releases", *session.posargs, env={"PYTHONPATH": "tests"}, interrupt_timeout=CLEAN_UP_S)


@nox.session(reuse_venv=True)
def lint(session: nox.Session) -> None:
    """Check style, types and import layers, and that the suites need no more than Python 3.6."""
    _install(session, "dev")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-logo")
    session.run("vermin", "--quiet", "--no-tips", "--eval-annotations", "--target=3.6-", "--violations", "suites")


@nox.session(reuse_venv=True)
def lock(session: nox.Session) -> None:
    """Pin the versions for development. Pass --upgrade to move those that are already pinned."""
    session.install("-e", ".")
    # Without a header or annotations, the file holds only names and versions, and so suits any index.
    options = ["--quiet", "--extra=dev", "--universal", "--no-header", "--no-annotate", f"--output-file={LOCK}"]
    session.run(
        "python", "-c", UV_WITH_PIP_SETTINGS, "pip", "compile", "pyproject.toml", *options, *session.posargs, log=False
    )


@nox.session(reuse_venv=True)
def benchmark(session: nox.Session) -> None:
    """Measure stackproof's own speed, memory and error rates against their targets."""
    _install(session, "dev")
    session.run(
        "python", "-m", "benchmark", *session.posargs, env={"PYTHONPATH": "tests"}, interrupt_timeout=CLEAN_UP_S
    )
