"""Whether the command that a run offers settles its doubt. The runs are on the virtual clock, with invented noise."""

import concurrent.futures
import itertools
import shlex

from benchmark import Figure
from stackproof.report.words import tallies
from support import virtual_host
from support.virtual_host import Host, Stack

CHECKS = ["bench/all_reduce", "init/startup"]
NOISES = (0.04, 0.07, 0.1, 0.2)  # of a benchmark. A start has four times as much
SLOWDOWNS = (1.0, 1.0, 1.02, 1.1)  # most upgrades change nothing. The threshold is 1.05
SEEDS = 12
OFFERED_NOTHING = "too noisy"


def run_as_offered(command, host, *stacks):
    """Run a matrix with the checks and the counts that this command has."""
    words = shlex.split(command)
    options = list(itertools.pairwise(words))
    only = [value for flag, value in options if flag == "--only"]
    counts = {flag[2:]: int(value) for flag, value in options if flag in ("--trials", "--rounds")}
    return virtual_host.run(host, *stacks, only=only, **counts)


def attempt(noise, slowdown, seed):
    """True if a doubt was settled by its command, False if not, and None if the first run left no doubt."""
    stacks = (Stack(), Stack(slowdown={"bench/all_reduce": slowdown}))

    def host(number):
        return Host(gpus=2, noise=noise, start_noise=4 * noise, seed=f"{noise}/{slowdown}/{seed}/{number}")

    first = virtual_host.run(host(1), *stacks, only=CHECKS, profile="quick").stacks[1]
    if first.verdict != "inconclusive":
        return None
    command = first.reasons[0].settle
    if not command:
        return OFFERED_NOTHING
    return run_as_offered(command, host(2), *stacks).stacks[1].verdict != "inconclusive"


def figures():
    cases = [
        (noise, slowdown, f"{place}/{seed}")
        for noise, (place, slowdown), seed in itertools.product(NOISES, enumerate(SLOWDOWNS), range(SEEDS))
    ]
    with concurrent.futures.ProcessPoolExecutor() as pool:
        results = list(pool.map(attempt, *zip(*cases, strict=True)))
    settled, offered = results.count(True), results.count(True) + results.count(False)
    measured = f"{tallies.describe(settled, offered)}; {results.count(OFFERED_NOTHING)} more were told too noisy"
    yield Figure(
        "the offered command settles the doubt, on the virtual clock", measured, "80%", settled >= 0.8 * offered
    )
