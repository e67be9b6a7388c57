"""From stored trials to one time per launch and size, and from those to the figures of a run."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from stackproof.judge import compare, stats
from stackproof.judge.compare import Comparison, Launch, Series
from stackproof.store import Json, Run, Trial
from stackproof_suites.harness.outcome import combine

REFERENCE = "bench/nccl_tests"


@dataclass
class Point:
    """One size in one launch, with the ranks combined."""

    series: Series
    size: int
    time_us: float
    extra: Json = field(default_factory=dict)
    calls_us: list[float] = field(default_factory=list)  # blocking mode only
    rank_us: dict[int, float] = field(default_factory=dict)


def points(trial: Trial) -> Iterator[Point]:
    by_size: dict[tuple[str, str, int], list[Json]] = defaultdict(list)
    for sample in trial.samples:
        by_size[sample["dtype"], sample["mode"], sample["bytes"]].append(sample)
    for (dtype, mode, size), ranks in by_size.items():
        times = combine(ranks)
        extra = {"api": ranks[0]["api"], "bus_factor": ranks[0]["bus_factor"]}
        point = Point(Series(trial.check, trial.ranks, dtype, mode, trial.nodes), size, statistics.median(times), extra)
        if mode == "blocking":
            point.calls_us = times
            point.rank_us = {sample["rank"]: statistics.fmean(sample["times_us"]) for sample in ranks}
        yield point


def startup_s(trial: Trial) -> float:
    return sum(seconds for phase, seconds in trial.phases_s.items() if phase != "import")


def _launches(run: Run, trials: list[Trial]) -> dict[Series, list[Launch]]:
    # Trials of one turn follow each other closely, so together they count as one launch.
    turns: dict[tuple[Series, int, int, bool], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        turn = (trial.round, trial.look, trial.confirming)
        for point in points(trial):
            turns[point.series, *turn][point.size].append(point.time_us)
        for row in trial.rows:
            if trial.check != REFERENCE and row["bytes"]:
                turns[Series(trial.check, trial.ranks, row["dtype"], row["mode"]), *turn][row["bytes"]].append(
                    row["time_us"]
                )
        if trial.check in run.manifest.timed and trial.timed:
            series = Series(
                trial.check, trial.ranks, None, "forked" if trial.launcher == "fork" else "cold", trial.nodes
            )
            turns[series, *turn][0].append(startup_s(trial))
    launches: dict[Series, list[Launch]] = defaultdict(list)
    for (series, _, look, confirming), by_size in turns.items():
        log_times = {size: math.log(max(statistics.median(times), 1e-9)) for size, times in by_size.items()}
        launches[series].append(Launch(log_times, look, confirming))
    return launches


def _by_stack(run: Run) -> dict[str, list[Trial]]:
    found: dict[str, list[Trial]] = {name: [] for name in run.facts}
    for (stack, _), trials in run.trials.items():
        found[stack] += trials
    return found


class Timings:
    """Compares the times of a run that is still growing, and reads only the checks that have gained trials."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._read: dict[tuple[str, str], int] = {}
        self._launches: dict[str, dict[Series, list[Launch]]] = {name: {} for name in run.facts}
        self._compared: dict[int, list[Comparison]] = {}

    def comparisons(self, least_family: int = 0) -> list[Comparison]:
        run = self._run
        if run.manifest.shared_gpu:
            return []
        for (stack, check), trials in run.trials.items():
            if self._read.get((stack, check)) != len(trials):
                self._read[stack, check] = len(trials)
                if found := _launches(run, [trial for trial in trials if trial.outcome == "ok"]):
                    self._launches[stack].update(found)
                    self._compared.clear()
        if least_family not in self._compared:
            baselines = {name: run.baseline_of(name) for name in self._launches}
            self._compared[least_family] = compare.compare(
                self._launches, baselines, run.manifest.device, run.manifest.threshold, least_family
            )
        return self._compared[least_family]


def comparisons(run: Run) -> list[Comparison]:
    return Timings(run).comparisons()


def _figures(group: list[Point]) -> Json:
    series, size = group[0].series, group[0].size
    times = [point.time_us for point in group]
    time_us = statistics.median(times)
    figures: Json = {
        "check": series.check,
        "bytes": size,
        "ranks": series.ranks,
        "nodes": series.nodes,
        "dtype": series.dtype,
        "mode": series.mode,
    }
    algbw = size / max(time_us, 1e-9) / 1e3
    figures.update(time_us=round(time_us, 3), algbw_gb_s=float(f"{algbw:.6g}"))
    figures.update(busbw_gb_s=float(f"{algbw * group[0].extra['bus_factor']:.6g}"), api=group[0].extra["api"])
    figures.update(launches=len(group), fastest_us=round(min(times), 3), slowest_us=round(max(times), 3))
    if ends := stats.median_interval(times):
        figures["interval_us"] = [round(end, 3) for end in ends]
    if calls := sorted(call for point in group for call in point.calls_us):
        by_rank = {r: sum(each.rank_us.get(r, 0) for each in group) for point in group for r in point.rank_us}
        figures.update(p50_us=statistics.median(calls), p99_us=calls[math.ceil(0.99 * len(calls)) - 1])
        figures.update(calls=len(calls), slowest_rank=max(by_rank, key=lambda rank: by_rank[rank]))
    return figures


def measurements(run: Run) -> list[Json]:
    found = []
    for stack, own in _by_stack(run).items():
        groups: dict[tuple[Series, int], list[Point]] = defaultdict(list)
        printed, hosts = [], run.facts[stack].observed.get("hosts", 1)
        for trial in own:
            printed += [{"check": trial.check, "ranks": trial.ranks, "nodes": hosts, **row} for row in trial.rows]
            for point in points(trial) if trial.outcome == "ok" else ():
                groups[point.series, point.size].append(point)
        found += [{"stack": stack, **figures} for figures in [*map(_figures, groups.values()), *printed]]
    return found
