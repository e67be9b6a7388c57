"""Long real runs of a healthy stack, in which nothing may grow, stay behind or raise a false alarm."""

import statistics
import tempfile
import time
from pathlib import Path

from benchmark import Figure
from stackproof_suites.system import procs
from support.harness import HERE, Cli

SOAK_MINUTES = 30
RUNS = 20


def _use(pid):
    """Resident MB and open descriptors."""
    rows = [line.split() for line in procs.read(pid, "status").splitlines() if line.startswith("VmRSS")]
    return int(rows[0][1]) / 1000 if rows else 0, len(procs.open_files(pid))


def soak():
    with tempfile.TemporaryDirectory() as folder:
        cli, samples = Cli(folder), []
        options = ("--device", "cpu", "--profile", "soak", "--budget", f"{SOAK_MINUTES}m", "--json")
        with open(Path(folder, "said"), "w") as said:
            process = cli.start("matrix", HERE, *options, out=said)
            while process.poll() is None:
                time.sleep(5)
                # The command, its warden and its supervisor last; all below them come and go.
                if len(lasting := [process.pid, *procs.descendants(process.pid)[:2]]) == 3:
                    samples.append([_use(pid) for pid in lasting])
        left, summary = cli.processes(), cli("report", "--json").json
    fifth = len(samples) // 5
    for place, name in ((0, "the command"), (2, "the supervisor")):
        early, late = (
            [statistics.median(sample[place][kind] for sample in part) for kind in (0, 1)]
            for part in (samples[fifth : 2 * fifth], samples[-fifth:])
        )
        text = f"{early[0]:.0f} to {late[0]:.0f} MB, {early[1]:.0f} to {late[1]:.0f} descriptors"
        yield Figure(
            f"{name}, from the second fifth of a soak to the last",
            text,
            "flat: under 50 MB and no descriptor more",
            late[0] - early[0] < 50 and late[1] <= early[1],
        )
    correct = [check for check in summary["checks"] if not check["check"].startswith("hazard/")]
    trials, hangs = sum(check["trials"] for check in correct), sum(check["outcomes"]["hang"] for check in correct)
    text = f"{hangs} hangs in {trials} correct trials over {len(samples) / 12:.0f} min, {len(left)} processes left"
    yield Figure("the soak", text, "none", not hangs and not left)


def against_itself():
    with tempfile.TemporaryDirectory() as folder:
        results = [Cli(folder).matrix(HERE, HERE, only=["bench/*", "init/startup"]) for _ in range(RUNS)]
    alarms = sum(result.code != 0 for result in results)
    yield Figure(
        "real runs of a stack against itself that raise an alarm", f"{alarms} of {RUNS}", "1 at most", alarms <= 1
    )
