"""packages/import on a real torch, with small packages that load or fail in each way."""

import json
from pathlib import Path

import pytest

from support import packages

IMPORT = "packages/import"
HIDES_ITS_ERROR = """
import ctypes, os
try:
    ctypes.CDLL(os.path.join(os.path.dirname(__file__), "_C.so"))
except OSError:
    pass
"""


def stack(python, name, site):
    return f"python:{python},name={name},env.PYTHONPATH={site}"


@pytest.fixture(scope="module")
def sites(module_cli):
    old, new = module_cli.folder / "old", module_cli.folder / "new"
    for site in (old, new):
        packages.install(site, "healthy")
        packages.install(site, "always-broken", "raise ValueError('never worked')")
        packages.install(site, "unrelated", "raise SystemExit('must not be imported')", requires=())
    for name in ("acme-pinned", "crashes", "for-another-cuda", "hides-its-error", "dropped"):
        packages.install(old, name)
    packages.install(new, "acme-pinned", "import torch; torch.removed_api", requires=["torch==2.5.1"], version="2.0")
    packages.install(new, "crashes", "import os; os.abort()")
    packages.compile_library(new / "for_another_cuda/_C.so", needs="libcudart.so.9")
    packages.install(new, "for-another-cuda", "from . import _C")
    packages.compile_library(new / "hides_its_error/_C.so", packages.FOR_ANOTHER_TORCH)
    packages.install(new, "hides-its-error", HIDES_ITS_ERROR, requires=(), files=["hides_its_error/_C.so"])
    packages.compile_library(new / "built_in_place.so", packages.FOR_ANOTHER_TORCH)
    return old, new


@pytest.fixture(scope="module")
def upgrade(module_cli, old_release, sites):
    return module_cli.matrix(stack(old_release, "old", sites[0]), stack(old_release, "new", sites[1]), only=[IMPORT])


def test_each_package_that_no_longer_loads_is_named_and_one_that_never_did_is_not(upgrade):
    result = upgrade.check(IMPORT, "new")
    problems = dict(line.split(" fails: ") for line in result["message"].splitlines())
    assert sorted(problems) == ["acme-pinned", "built-in-place", "crashes", "for-another-cuda", "hides-its-error"]
    assert problems["crashes"] == "its import was killed by signal 6"
    assert "undefined symbol: _ZN3c10" in problems["hides-its-error"]
    assert "libcudart.so.9" in problems["for-another-cuda"]
    assert (upgrade.verdicts["new"], result["lost"], result["shown"]) == ("regresses", ["dropped"], ["healthy"])


def test_the_report_names_the_pin_and_lists_what_changed(upgrade):
    diagnosis = upgrade.check(IMPORT, "new")["diagnosis"]
    assert diagnosis["id"] == "package-pin"
    assert diagnosis["evidence"][0].startswith("acme-pinned 2.0 requires torch==2.5.1, and the stack has torch 2.6.0")
    changes = [change["text"] for change in upgrade.stack("new")["changes"] if change["kind"] == "package"]
    assert changes == ["acme-pinned: 1.0 \u2192 2.0", "dropped: 1.0 \u2192 none"]
    assert "1 package changed, 0 added, 1 removed" in upgrade.page


def test_a_redacted_site_names_no_package_of_the_team(upgrade, module_cli):
    assert module_cli("publish", "./site", upgrade.json["run"], "--redact").code == 0
    files = [path for path in Path(module_cli.folder, "site").rglob("*") if path.suffix in (".html", ".json", ".md")]
    everything = "".join(path.read_text() for path in files)
    assert "requires torch==2.5.1" in everything
    assert [name for name in ("acme", "always-broken", "built-in-place", "built_in_place") if name in everything] == []


def test_a_package_that_fails_on_both_stacks_is_a_caveat(cli, old_release, sites):
    result = cli.matrix(stack(old_release, "a", sites[0]), stack(old_release, "b", sites[0]), only=[IMPORT])
    assert (result.code, result.stack("b")["shared_faults"]) == (0, [IMPORT])
    assert "always-broken fails: ValueError: never worked" in json.dumps(result.json["caveats"])
