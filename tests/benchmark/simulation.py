"""Seeded simulation of the standard profile on 8 GPUs with four stacks. Only the times are invented:
the sizes, the order of turns, the comparisons and the added rounds are the product's own."""

import collections
import concurrent.futures
import functools
import math
import random

from benchmark import Figure
from stackproof.accelerators.nvidia import Gpu
from stackproof.judge import compare, sequential
from stackproof.judge.compare import Series, TimedLaunch
from stackproof.planning import plan
from stackproof.planning.settings import Settings, select_checks
from stackproof.report.words import tallies
from stackproof.run.settling import CONFIRMATIONS_AT_ONCE
from stackproof.store import Traits
from stackproof_suites.api.registry import all_checks
from stackproof_suites.protocol import Timing

STACKS = ("baseline", "a", "b", "c")
SLOWED = Series("bench/all_reduce", 8, "float32", "pipelined")
RUNS = 1000
CALL_US = 100  # long enough for the threshold to decide, and not the floor on latency
TRAITS = {name: Traits(timing=check.timing, essential=check.essential) for name, check in all_checks().items()}

# Each has a standard deviation of about 1.
NOISES = {
    "normal": lambda rng: rng.gauss(0, 1),
    "skewed": lambda rng: rng.lognormvariate(0, 1) / 2.16,
    "two modes": lambda rng: rng.choice((-1, 1)) + rng.gauss(0, 0.05),
    "drift": lambda rng: rng.gauss(0, 1),
}


@functools.cache
def measured():
    """Return the sizes of every series that the standard profile compares."""
    settings = Settings(select_checks([]), [Gpu(i, "", "", "", 0, 0) for i in range(8)], [8], "standard")
    starts = [check for check in settings.checks if check.timing is Timing.START]
    series = {Series(check.name, 8, None, "forked"): [0] for check in starts}
    steps = [check for check in settings.checks if check.timing is Timing.WHOLE]
    series.update({Series(check.name, 8, "float32", "pipelined"): [1] for check in steps})
    for check, sweeps in settings.params().sweeps.items():
        series.update({Series(check, 8, sweep.dtype, mode): sweep.sizes for sweep in sweeps for mode in sweep.modes})
    return series


def simulate(seed, noise="normal", sd=0.15, rounds=8, slowdown=1.0, sizes=range(32 << 20, 1 << 40)):
    """Return the comparisons that come out worse. Stack `a` is slowed at `sizes` of the fp32 all-reduce."""
    rng = random.Random(f"{seed}/{noise}/{sd}")
    launches = {stack: collections.defaultdict(list) for stack in STACKS}
    clock = [0]

    def launch(stack, series, step):
        drift = sd * 0.2 * clock[0] if noise == "drift" else 0
        # A slowdown is hardest to find if all sizes move together; a false alarm is likeliest if none do.
        together = NOISES[noise](rng)
        times = {size: drift + sd * (together if slowdown > 1 else NOISES[noise](rng)) for size in measured()[series]}
        usual = 0 if series.is_startup else math.log(CALL_US)
        times = {size: usual + time for size, time in times.items()}
        if (stack, series) == ("a", SLOWED):
            times = {size: time + math.log(slowdown) * (size in sizes) for size, time in times.items()}
        return TimedLaunch(times, step.extension, step.confirmation)

    def add_rounds(step):
        stacks = [stack for stack in STACKS if stack in step.stacks]
        wanted = [series for series in measured() if series.check in step.checks]
        for number in range(step.rounds):
            for place in plan.turns(len(stacks), number):
                clock[0] += 1
                for series in wanted:
                    launches[stacks[place]][series].append(launch(stacks[place], series, step))
        comparisons[:] = compare.compare(launches, dict.fromkeys(STACKS, STACKS[0]), "cuda", 0.05, TRAITS)

    def confirm():
        for _ in range(CONFIRMATIONS_AT_ONCE):
            if step := sequential.confirmation(comparisons, checks, lambda stack: STACKS[0]):
                add_rounds(step)

    checks, comparisons = frozenset(series.check for series in measured()), []
    add_rounds(sequential.Step(checks, frozenset(STACKS), rounds))
    confirm()
    for extension in range(1, len(sequential.EXTENSION_ROUNDS) + 1):
        if step := sequential.extension(comparisons, checks, extension, lambda stack: STACKS[0]):
            add_rounds(step)
            confirm()
    return [
        (comparison.stack, comparison.series, comparison.range, comparison.sizes)
        for comparison in comparisons
        if comparison.change == "worse"
    ]


def found(worse):
    return any((stack, series) == ("a", SLOWED) for stack, series, *_ in worse)


def figures():
    with concurrent.futures.ProcessPoolExecutor() as pool:

        def count(test, runs, **options):
            return sum(map(test, pool.map(functools.partial(simulate, **options), range(runs), chunksize=10)))

        for noise in NOISES:
            alarms = count(bool, RUNS, noise=noise)
            yield Figure(
                f"false alarms, {noise} noise of 15%",
                tallies.describe(alarms, RUNS),
                "1% or less",
                alarms <= RUNS / 100,
            )
        for slowdown, sd, rounds in ((1.08, 0.015, 8), (2.0, 0.15, 6)):
            hits = count(found, RUNS // 2, slowdown=slowdown, sd=sd, rounds=rounds)
            what = f"a {slowdown:g}x slowdown found, at {sd:.1%} noise with {rounds} rounds"
            yield Figure(what, tallies.describe(hits, RUNS // 2), "95% or more", hits >= 0.95 * (RUNS // 2))
