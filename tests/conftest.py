import contextlib
import os
import shutil
import sys
from pathlib import Path

import pytest

import pretend_gpus
from support.harness import ROOT, Cli, unavailable

LONGEST = "gpu_kit containers training kernels faults pairs cuda watch real_jobs recovery real_stacks why"


def pytest_configure(config):
    if config.getoption("--cov", default=None):
        Cli.coverage_file = ROOT / ".coverage"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay in one process, and so do those that share Docker's tags."""
    for item in items:
        uses_docker_tags = item.path.stem in ("test_clean", "test_standalone") or item.name.endswith("[docker]")
        group = "test_containers" if uses_docker_tags else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    # The longest first, so that none is left to run alone at the end.
    places = {f"test_{name}": place for place, name in enumerate(LONGEST.split())}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture(scope="module")
def module_cli(tmp_path_factory):
    return Cli(tmp_path_factory.mktemp("cli"))


def _pretend_python():
    lacking = pretend_gpus.lacking()
    return unavailable(lacking) if lacking else pretend_gpus.build()


def _pretending(cli, tmp_path_factory):
    with contextlib.ExitStack() as made:

        def make(count, **env):
            ledgers = tmp_path_factory.mktemp("ledgers")
            return made.enter_context(pretend_gpus.Gpus(cli, ledgers, _pretend_python, count, **env))

        yield make


@pytest.fixture
def pretend(cli, tmp_path_factory):
    """`pretend(count, **variables)` makes pretend GPUs that are this test's own."""
    yield from _pretending(cli, tmp_path_factory)


@pytest.fixture(scope="module")
def module_pretend(module_cli, tmp_path_factory):
    yield from _pretending(module_cli, tmp_path_factory)


@pytest.fixture(scope="session")
def shared():
    """Other people's logs, which are kept outside the project."""
    if not (ROOT.parent / "shared" / "nccl-tests-logs").is_dir():
        pytest.skip("needs the real logs in ../shared")
    return ROOT.parent / "shared"


@pytest.fixture(scope="session")
def needs_git():
    if not shutil.which("git"):
        unavailable("git")


@pytest.fixture(scope="session")
def oldest():
    path = os.environ.get("STACKPROOF_TEST_OLDEST")
    return f"python:{path}" if path else unavailable("Python 3.6 with torch 1.2.0 in STACKPROOF_TEST_OLDEST")


@pytest.fixture(scope="session")
def old_release():
    return os.environ.get("STACKPROOF_TEST_OLD") or unavailable("a Python with torch 2.6.0 in STACKPROOF_TEST_OLD")


@pytest.fixture(scope="session")
def quickest():
    """For tests that any torch serves: 1.2 imports in a tenth of the time."""
    return f"python:{os.environ.get('STACKPROOF_TEST_OLDEST', sys.executable)}"


@pytest.fixture(scope="session")
def horovod():
    path = os.environ.get("STACKPROOF_TEST_HOROVOD")
    return f"python:{path}" if path else unavailable("a Python with Horovod and mpirun in STACKPROOF_TEST_HOROVOD")


@pytest.fixture(scope="session")
def apptainer():
    path = os.environ.get("STACKPROOF_TEST_APPTAINER")
    return Path(path) if path else unavailable("Apptainer in STACKPROOF_TEST_APPTAINER")


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        unavailable("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="session")
def engine():
    import docker

    try:
        client = docker.from_env(timeout=300)
        client.images.get("stackproof/base:local")
    except docker.errors.DockerException:
        unavailable("Docker, and the image from `nox -s base`")
    return client
