"""The time that a dry run gives, against the time of the real run on CPU."""

import tempfile

from benchmark import Figure
from support.harness import HERE, Cli

CASES = {
    "a workload": ("--workload", "sleep 1", "--only", "workload/*"),
    "the conformance checks": ("--only", "conform/*"),
    "a run that --budget ends": ("--profile", "soak", "--only", "init/startup", "--budget", "45s"),
}


def figures():
    for what, options in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            cli = Cli(folder)
            told = cli.matrix(HERE, *options, "--dry-run").json
            seconds = cli.matrix(HERE, *options).records("end")[0]["seconds"]
        if told["run_time"] == "unknown":
            measured, met = f"marked as unknown; the run took {seconds:.0f} s", True
        else:
            ratio = told["estimated_run_s"] / seconds
            measured, met = f"{ratio:.2f}x ({told['estimated_run_s']} s against {seconds:.0f} s)", abs(ratio - 1) <= 0.2
        yield Figure(f"the dry run's estimate for {what}", measured, "within 20%, or marked as unknown", met)
