"""What `standard` makes of 20 minutes on 8 GPUs. All of it is on the virtual clock, whose costs are assumed."""

import collections
import concurrent.futures
import statistics

from benchmark import Figure
from stackproof.judge import gpu_faults
from stackproof.report.words import tallies
from stackproof_suites.api.registry import all_checks
from support import virtual_host
from support.virtual_host import Host, Stack

WHERE = "standard on 8 virtual GPUs at 9 s a start"
HEALTHY_RUNS = 21
RUNS = 200
RULED_OUT = 0.01


def _kind(launch):
    check = all_checks()[launch.checks[0]]
    if check.on_pairs:
        return "starts on pairs"
    if check.plain_start:
        return "init/startup" if len(launch.gpus) == 8 else "proving GPUs"
    return check.group


def _healthy(seed):
    host = Host(seed=seed)
    judgement = virtual_host.run(host, Stack(), Stack())
    spent = collections.Counter()
    for launch in host.launches:
        spent[_kind(launch)] += (launch.ended - launch.began) * len(launch.gpus) / host.gpus / 2
    spent["imports and idle GPUs"] = host.now / 2 - spent.total()
    return {
        "minutes": virtual_host.minutes_per_stack(host, judgement),
        "full": len(judgement.run.starts["b"]),
        "pairs": len(gpu_faults.starts_of(judgement.run, "b")),
        "cut": len(virtual_host.cut(judgement)),
        "first table": host.shown_at[0] / 2 / 60,
        "spent": spent,
    }


def _with_a_rare_hang(seed):
    judgement = virtual_host.run(Host(seed=seed), Stack(), Stack(start_hangs=RULED_OUT))
    return judgement.stacks[1].verdict == "hangs", bool(judgement.bad_gpus)


def _of_healthy_runs(runs):
    minutes, full, pairs, table = ([run[key] for run in runs] for key in ("minutes", "full", "pairs", "first table"))
    usual = statistics.median(minutes)
    measured = f"{usual:.1f} minutes a stack in the median run, {max(minutes):.1f} at most"
    nothing_cut = not any(run["cut"] for run in runs)
    yield Figure(f"{WHERE}, with every check run", measured, "20 minutes", nothing_cut and round(usual, 1) <= 20)
    measured = f"{statistics.median(full)} in the median run, {min(full)} at least"
    yield Figure("its starts on all ranks", measured, "45, or 30 if not all fits", statistics.median(full) >= 45)
    yield Figure("its starts on pairs", f"{min(pairs)} at least", "300", min(pairs) >= 300)
    yield Figure("its first table", f"after {max(table):.1f} minutes a stack at most", "3 minutes", max(table) <= 3)
    spent = sum((run["spent"] for run in runs), collections.Counter())
    parts = ", ".join(f"{kind} {seconds / len(runs):.0f}" for kind, seconds in spent.most_common())
    print(f"  Seconds a stack, in the mean, each launch counted by its share of the GPUs: {parts}")


def figures():
    with concurrent.futures.ProcessPoolExecutor() as pool:
        yield from _of_healthy_runs(list(pool.map(_healthy, range(HEALTHY_RUNS))))
        seen, blamed = map(sum, zip(*pool.map(_with_a_rare_hang, range(RUNS)), strict=True))
    yield Figure(f"{WHERE} sees a hang in 1 start of 100", tallies.describe(seen, RUNS), "95%", seen >= 0.95 * RUNS)
    yield Figure("it blames the host for that hang", tallies.describe(blamed, RUNS), "1% or less", blamed <= RUNS / 100)
