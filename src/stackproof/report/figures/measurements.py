"""The figures of a run: for each stack, check and size, the median over its launches."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from stackproof.judge import launches, stats
from stackproof.judge.compare import Series
from stackproof.judge.launches import Point
from stackproof.report.summary import Measurement
from stackproof.store import Run, Trial
from stackproof_suites.protocol import Outcome


def _with_single_calls(measurement: Measurement, points: Sequence[Point]) -> Measurement:
    """Add what only blocking mode shows: the spread of single calls, and the slowest rank."""
    if measurement.mode != "blocking":
        return measurement
    calls = sorted(call for point in points for call in point.times_us)
    by_rank: dict[int, float] = defaultdict(float)
    for point in points:
        for sample in point.ranks:
            by_rank[sample.rank] += sum(sample.times_us) / len(sample.times_us)
    return measurement.model_copy(
        update={
            "p50_us": statistics.median(calls),
            "p99_us": calls[math.ceil(0.99 * len(calls)) - 1],
            "calls": len(calls),
            "slowest_rank": max(by_rank, key=lambda rank: by_rank[rank]),
        }
    )


def _over_launches(stack: str, points: Sequence[Point]) -> Measurement:
    first = points[0]
    times = [point.time_us for point in points]
    time_us = statistics.median(times)
    algbw = first.size / max(time_us, 1e-9) / 1e3
    measurement = Measurement(
        stack=stack,
        **first.series._asdict(),
        bytes=first.size,
        time_us=round(time_us, 3),
        algbw_gb_s=float(f"{algbw:.6g}"),
        busbw_gb_s=float(f"{algbw * first.bus_factor:.6g}"),
        api=first.ranks[0].api,
        launches=len(points),
        fastest_us=round(min(times), 3),
        slowest_us=round(max(times), 3),
    )
    if ends := stats.median_interval(times):
        measurement = measurement.model_copy(update={"interval_us": (round(ends[0], 3), round(ends[1], 3))})
    return _with_single_calls(measurement, points)


def _timed_by_us(stack: str, trials: Sequence[Trial]) -> list[Measurement]:
    by_size: dict[tuple[Series, int], list[Point]] = defaultdict(list)
    for trial in trials:
        if trial.outcome == Outcome.OK:
            for point in launches.points(trial):
                by_size[point.series, point.size].append(point)
    return [_over_launches(stack, points) for points in by_size.values()]


def _printed_by_nccl_tests(stack: str, trials: Sequence[Trial]) -> list[Measurement]:
    """Return a row for each size of each launch."""
    rows = []
    for trial in trials:
        setting = {"stack": stack, "check": trial.check, "ranks": trial.ranks, "nodes": trial.nodes}
        rows += [Measurement.model_validate({**setting, **row}) for row in trial.rows]
    return rows


def measurements(run: Run) -> list[Measurement]:
    """Return every figure of a run, stack by stack."""
    by_stack: dict[str, list[Trial]] = {name: [] for name in run.facts}
    for (stack, _), trials in run.trials.items():
        by_stack[stack] += trials
    rows = []
    for stack, trials in by_stack.items():
        rows += _timed_by_us(stack, trials)
        rows += _printed_by_nccl_tests(stack, trials)
    return rows
