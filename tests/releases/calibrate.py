"""Installs one release, runs on it what is still open, and removes it again."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import pretend_gpus
from releases import proofs
from stackproof.config import Config
from stackproof.runtimes.venv.runtime import VenvRuntime
from stackproof.stacks import spec
from stackproof_suites.api.registry import named
from support.harness import Cli

GPUS = 4
# Every check once, and no more work than shows whether it is right.
OPTIONS = ("--profile", "standard", "--budget", "2h", "--trials", 1, "--sizes", "8,64K", "--timeout", 3)
LIMIT_S = 3600
# Pretend GPUs move their data on the CPU, where the large cases of a GPU would take most of the time.
SMALLER_CASES = "from stackproof.planning import settings; settings.LARGE_CASE_ON_GPUS = settings.LARGE_CASE"


def _matrix(cli, stacks, checks, device, env):
    if checks:
        options = [*OPTIONS, "--only", ",".join(checks), "--device", device, "--experiment-budget", 0]
        ended = cli.finish(cli.start("matrix", *stacks, *options, env=env), LIMIT_S)
        (cli.folder / "matrix.log").write_text(ended.err + ended.out)


def _run(results, checks, python, env):
    cli = Cli(results.folder, first=SMALLER_CASES)
    pairs = [name for name in checks if named(name).hands_over]  # these need a stack to read what another wrote
    stack = f"python:{python},name={results.version}"
    _matrix(cli, [stack], [name for name in checks if name not in pairs], results.device, env)
    _matrix(cli, [f"python:{python},name=writer", stack], pairs, results.device, env)
    for defect in results.open_proofs():
        results.record_proof(defect, proofs.shows(defect, python, env, results.folder / f"{defect.id}.log"))


def _on_pretend_gpus(results, checks, python):
    with tempfile.TemporaryDirectory(prefix="stackproof-releases-") as folder:
        stack = Path(folder)
        subprocess.run([pretend_gpus.SOURCES / "make-stack", python, stack], check=True, stdout=subprocess.DEVNULL)
        with pretend_gpus.Gpus(Cli(results.folder), stack / "ledgers", None, GPUS) as gpus:
            _run(results, checks, stack / "bin/python", gpus.env)


def run_on(results, checks, python):
    """Run these checks and the open proofs, with an interpreter that has the release."""
    results.folder.mkdir(parents=True, exist_ok=True)
    if results.device == "cuda":
        _on_pretend_gpus(results, checks, python)
    else:
        _run(results, checks, python, {"CUDA_VISIBLE_DEVICES": ""})


def calibrate(version, work):
    """`work` pairs each device's results with the checks to run there."""
    with contextlib.ExitStack() as cleanup:
        runtime = VenvRuntime(Config(), throwaway=True)
        cleanup.callback(runtime.discard)
        python = runtime.prepare(spec.parse(f"torch={version}"), lambda line: None).target
        for results, checks in work:
            print(f"torch {version} on {results.device}: {len(checks)} checks", flush=True)
            run_on(results, checks, python)
