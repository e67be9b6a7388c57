"""A comparison changes nothing of the user's: in a virtual environment and in Docker, as root and as a plain user."""

import contextlib
import json
import os
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from support import engines, plain_user
from support.harness import ROOT, Cli, build_image, loopback_only, unavailable

USER, OTHER_GROUP = 4242, 4343
# It fails unless it finds the user's files, and unless it then sees its own changes.
JOB = """set -e
test "$(cat checkpoint.txt data/rows.txt shared/notes.txt)" = "$(printf '1000\\nrows\\nnotes')"
test ! -e added.txt
echo 1030 > checkpoint.txt; echo more >> shared/notes.txt; echo new > shared/new.txt; echo new > added.txt
rm -r data; mkdir data; test ! -e data/rows.txt
mkdir -p deep/er; chmod 500 deep; chmod 600 job.sh; mv last.txt first.txt
test "$(cat "$1/weights.txt")" = weights; echo other > "$1/weights.txt"
test "$(cat checkpoint.txt)" = 1030
echo launched >> "$2/launches.txt"
"""
FILES = {
    "job/job.sh": JOB,
    "job/checkpoint.txt": "1000\n",
    "job/last.txt": "",
    "job/data/rows.txt": "rows\n",
    "job/shared/notes.txt": "notes\n",
    "store/weights.txt": "weights\n",
    "job/out/launches.txt": "",
}


def state(*folders):
    paths = [path for folder in folders for path in (folder, *folder.rglob("*")) if "out" not in path.parts]
    about = {path: path.lstat() for path in paths}
    return {
        path: (path.is_file() and path.read_bytes(), each.st_mode, each.st_uid, each.st_gid, each.st_mtime_ns)
        for path, each in about.items()
    }


@pytest.fixture
def home(request):
    if os.geteuid():
        unavailable("root, to make files of other users")
    comma = "" if "podman" in request.node.name else ","  # Podman itself cannot lay an overlay over such a path
    with tempfile.TemporaryDirectory(prefix=f"jos\u00e9 m{comma}") as name:
        folder = Path(name)
        for path, text in FILES.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        (folder / "job/linked").symlink_to(folder / "store")
        for path in (folder, *folder.rglob("*")):
            # A team's files often have the project's group, which a user namespace cannot map.
            os.lchown(path, USER, OTHER_GROUP if {"shared", "checkpoint.txt"} & set(path.parts) else USER)
        yield folder


@pytest.fixture(scope="module")
def environment(oldest):
    return Path(oldest.removeprefix("python:")).parents[1]


@pytest.fixture(scope="module")
def image(engine):
    """Its torch is mounted, which keeps it small. It runs as the files' owner."""
    tag = f"stackproof-test/mounted:{uuid.uuid4().hex[:8]}"
    lines = f"FROM stackproof/base:local\nENV PATH=/stack/bin:$PATH\nUSER {USER}:{USER}\n"
    build_image(engine, tag, {"Dockerfile": lines})
    yield tag
    engine.images.remove(tag)


def command(home, who, environment, *first):
    groups = [OTHER_GROUP, *(path.stat().st_gid for path in Path("/var/run").glob("docker.sock"))]
    user = plain_user.prefix(home, USER, groups, [ROOT, environment]) if who == "user" else []
    return Cli(home / "job", [*loopback_only(), *first, *user])


def compare(cli, home, stack, store, *options, env=None):
    folders = ("--results", home / "results", "--reports", home / "reports")
    job = ("--workload", f"sh job.sh '{store}' out", "--mount", "out:rw", "--rounds", 2)
    env = {"STACKPROOF_CACHE": str(home / "cache"), **(env or {})}
    return cli.matrix(stack, *job, *folders, *options, only=["workload/*"], env=env)


def assert_unchanged(home, run):
    before = state(home / "job", home / "store")
    result = run()
    assert result.check("workload/job")["outcomes"]["ok"] == 2, result.json["stacks"][0]["reasons"]
    assert state(home / "job", home / "store") == before
    assert (home / "job/out/launches.txt").read_text() == "launched\n" * 2


@pytest.mark.parametrize("who", ["root", "user"])
def test_in_a_virtual_environment(home, who, oldest, environment):
    cli = command(home, who, environment)
    (home / "job/out/tmp").mkdir()
    os.chown(home / "job/out/tmp", USER, USER)
    assert_unchanged(home, lambda: compare(cli, home, oldest, "linked", env={"TMPDIR": str(home / "job/out/tmp")}))
    assert list((home / "job/out/tmp").iterdir()) == []


@pytest.mark.parametrize("who", ["root", "user"])
def test_in_docker(home, who, image, engine, environment):
    cli = command(home, who, environment)
    mounts = ("--mount", ".", "--mount", f"{home}/store:/store", "--mount", f"{environment}:/stack:ro")
    volumes = {volume.name for volume in engine.volumes.list()}
    assert_unchanged(home, lambda: compare(cli, home, f"image:{image}", "/store", *mounts))
    left = [volume for volume in engine.volumes.list() if volume.name not in volumes]
    assert [volume.attrs for volume in left if "jos" in json.dumps(volume.attrs)] == []


def test_in_podman_and_with_a_mounted_file(home, image, engine, environment):
    mounts = (
        "--mount",
        ".",
        "--mount",
        f"{home}/store/weights.txt:/store/weights.txt",
        "--mount",
        f"{environment}:/stack:ro",
    )
    with engines.podman() as (env, client):
        client.images.load(b"".join(engine.images.get(image).save(named=True)))
        cli = command(home, "root", environment)
        assert_unchanged(home, lambda: compare(cli, home, f"image:{image}", "/store", *mounts, env=env))


@contextlib.contextmanager
def mounted(source, target):
    subprocess.run(["mount", "--bind", source, target], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", target], check=True)


def test_what_is_mounted_inside_the_folder_is_seen_and_protected_or_else_refused(home, oldest, environment):
    (home / "job/inner").mkdir()
    with mounted(home / "store", home / "job/inner"):
        refused = compare(command(home, "user", environment), home, oldest, "inner")
        assert (refused.code, "only root can lay an overlay" in refused.err) == (2, True), refused.err
        assert_unchanged(home, lambda: compare(command(home, "root", environment), home, oldest, "inner"))


def test_where_no_overlay_can_be_made_nothing_is_launched_until_the_user_allows_real_writes(home, oldest, environment):
    # As in a container: root, with no right to mount and no user namespace left to make.
    confined = ["sh", "-c", 'echo 0 > /proc/sys/user/max_user_namespaces; exec "$@"', "sh"]
    confined = ["unshare", "--map-root-user", *confined, "setpriv", "--bounding-set", "-sys_admin"]
    subprocess.run(["chown", "-hR", "0:0", home], check=True)
    cli = command(home, "root", environment, *confined)
    before = state(home / "job")
    refused = compare(cli, home, oldest, "linked")
    assert (refused.code, f"--mount '{home}/job':rw" in refused.err, state(home / "job")) == (2, True, before)
    compare(cli, home, oldest, "linked", "--mount", ".:rw", "--mount", f"{home}/store:rw")
    assert (home / "job/checkpoint.txt").read_text() == "1030\n"
