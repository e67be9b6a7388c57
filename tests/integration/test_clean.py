"""`clean` takes what is ours, and nothing else."""

import fcntl
import uuid

from stackproof.app import clean
from stackproof.options.commands import CleanOptions
from stackproof.runtimes.docker import containers, images
from support.harness import build_image

NO_DOCKER = {"DOCKER_HOST": "unix:///no/such/socket"}


def test_on_disk(cli):
    ours = ["cache/venvs/0123456789abcdef/bin/python", "cache/images/0123456789abcdef.sif"]
    ours += ["tmp/stackproof-dead/exchange/lifeline"]
    theirs = [
        "results/run/run.json",
        "cache/venvs/mine/x",
        "tmp/stackproof-notes/x",
        "tmp/stackproof-live/exchange/lifeline",
    ]
    for path in (cli.folder / name for name in ours + theirs):
        path.parent.mkdir(parents=True)
        path.touch()
    env = NO_DOCKER | {"TMPDIR": str(cli.folder / "tmp")}
    with open(cli.folder / theirs[-1]) as lifeline, open(cli.folder / "cache/in-use.lock", "w") as in_use:
        fcntl.flock(lifeline, fcntl.LOCK_EX)
        fcntl.flock(in_use, fcntl.LOCK_SH)
        assert (len(cli("clean", "--dry-run", "--json", env=env).json["items"]), cli("clean", env=env).code) == (3, 2)
        assert all((cli.folder / name).exists() for name in ours)
        fcntl.flock(in_use, fcntl.LOCK_UN)
        assert cli("clean", env=env).code == 0
    assert [name for name in ours + theirs if (cli.folder / name).exists()] == theirs


def test_in_docker(engine, tmp_path):
    """Only this test's own things are removed, since the host may have stacks that its user wants."""
    mark = uuid.uuid4().hex[:12]
    ours, theirs = f"{images.REPOSITORY}:{mark}", f"stackproof-test/theirs:{mark}"
    build_image(engine, ours, {"Dockerfile": f"FROM stackproof/base:local\nENV MARK={mark}\n"}).tag(theirs)
    engine.containers.create(theirs, "true", name=f"stackproof-{mark}", labels={containers.LABEL: str(tmp_path)})
    other = engine.containers.create(theirs, "true", name=f"stackproof-other-{mark}")
    try:
        with clean.leftovers(CleanOptions(), only_looking=True) as found:
            own = [each for each in found if mark in each.name]
        assert [(each.name, each.remove()) for each in own] == [(f"stackproof-{mark}", None), (ours, None)]
        assert engine.images.get(theirs).tags == [theirs]
    finally:
        other.remove()
        engine.images.remove(theirs, force=True)
