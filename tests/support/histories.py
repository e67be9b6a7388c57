"""Synthetic runs, for testing what is judged and rendered from them."""

import random
from pathlib import Path

from stackproof.judge.verdicts import judge
from stackproof.planning.workloads import Workload
from stackproof.store import End, Manifest, Run, StackEntry, Trial, traits
from stackproof_suites.api import registry

MIB = 1 << 20
REINIT = "hazard/reinit-same-port"


def trials(stack, check, **outcomes):
    return [Trial(stack=stack, check=check, outcome=o, ranks=2) for o, count in outcomes.items() for _ in range(count)]


def bench(stack, factor=1.0, sd=0.005, rounds=10, sizes=(8, 64, MIB, 4 * MIB), **tags):
    rng = random.Random(stack + str(tags))
    made = []
    for number in range(rounds):
        times = {size: 100 * rng.lognormvariate(0, sd) * (factor if size >= MIB else 1) for size in sizes}
        labels = {"dtype": "float32", "mode": "pipelined", "api": "all_reduce", "bus_factor": 1.0, "rank": 0}
        samples = [{"bytes": size, "times_us": [time], **labels} for size, time in times.items()]
        made.append(
            Trial(stack=stack, check="bench/all_reduce", outcome="ok", ranks=2, round=number, samples=samples, **tags)
        )
    return made


def declared(manifest):
    """With the traits of its checks. One that does not exist is like the others of its group."""
    known = registry.all_checks()
    known = known | {name: Workload(name, "", ".", 600).check for name in manifest.workloads}
    return traits.declare(manifest, [known.get(name) or registry.Check(name, None, "") for name in manifest.checks])


def judged(*records, stacks=("old", "new"), device="cpu", **settings):
    flat = [each for record in records for each in (record if isinstance(record, list) else [record])]
    checks = {record.check: "" for record in flat if hasattr(record, "check")}
    entries = [StackEntry(name=name, spec=name, control=name == "control") for name in stacks]
    run = Run(Path(), declared(Manifest(device=device, ranks=2, stacks=entries, checks=checks, **settings)))
    for record in (*flat, End(seconds=1)):
        run.add(record)
    return judge(run)
