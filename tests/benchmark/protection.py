"""What protecting a folder of 100 GB adds to a launch of a workload."""

import contextlib
import itertools
import statistics
import sys
import tempfile
from pathlib import Path

import docker

from benchmark import Figure
from support.harness import HERE, Cli, build_image

SHARDS, SHARD_BYTES = 1000, 100 * 10**6
LAUNCHES = 9
TAG = "stackproof-test/protection:benchmark"


def _launch_s(folder, stack, mount, *options):
    """From the start of one launch to that of the next, so with all that is set up and removed."""
    cli = Cli(folder / "job")
    folders = ("--results", folder / "results", "--reports", folder / "reports")
    job = ("--workload", "date +began=%s.%N; echo new > checkpoint", "--mount", mount, "--rounds", LAUNCHES + 1)
    result = cli.matrix(stack, *job, *folders, *options, only=["workload/*"])
    (log,) = Path(result.json["path"]).glob("logs/*workload*")
    began = [float(line.removeprefix("began=")) for line in log.read_text().splitlines() if line.startswith("began=")]
    return statistics.median(after - before for before, after in itertools.pairwise(began))


def _figure(where, folder, stack, *options):
    protected, open_ = (_launch_s(folder, stack, mount, *options) for mount in (".", ".:rw"))
    measured = f"{protected - open_:.2f} s more ({protected:.2f} against {open_:.2f})"
    return Figure(
        f"a launch in a protected folder of 100 GB, {where}", measured, "under 2 s more", protected - open_ < 2
    )


def figures():
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as cleanup:
        folder = Path(name)
        (folder / "job/data").mkdir(parents=True)
        for number in range(SHARDS):
            with (folder / f"job/data/shard-{number}").open("wb") as shard:
                shard.truncate(SHARD_BYTES)
        yield _figure("in a virtual environment", folder, HERE)
        try:
            engine = docker.from_env()
            build_image(engine, TAG, {"Dockerfile": f"FROM stackproof/base:local\nENV PATH={sys.prefix}/bin:$PATH\n"})
        except docker.errors.DockerException:
            yield Figure("the same in Docker", "it needs the image from `nox -s base`", "under 2 s more", None)
            return
        cleanup.callback(engine.images.remove, TAG)
        interpreter = [word for path in {sys.prefix, sys.base_prefix} for word in ("--mount", f"{path}:ro")]
        yield _figure("in Docker", folder, f"image:{TAG}", *interpreter)
