"""From stored trials to one time per launch and size."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stackproof.judge import compare, measures, traits
from stackproof.judge.compare import Comparison, Series, TimedLaunch
from stackproof.store import Manifest, Run, Trial
from stackproof_suites.protocol import Phase, Sample, Timing, combine_ranks


class Point(NamedTuple):
    """One size in one launch, with the ranks combined."""

    series: Series
    size: int
    time_us: float
    times_us: Sequence[float]  # of which that is the median: of single calls in blocking mode, and otherwise of batches
    ranks: Sequence[Sample]  # each one's own

    @property
    def bus_factor(self) -> float:
        """Return the ratio of bus bandwidth to algorithm bandwidth."""
        return self.ranks[0].bus_factor


def points(trial: Trial) -> Iterator[Point]:
    """Yield what a trial measured at each size, type and mode."""
    by_size: dict[tuple[str, str, int], list[Sample]] = defaultdict(list)
    for sample in trial.samples:
        by_size[sample.dtype, sample.mode, sample.bytes].append(sample)
    for (dtype, mode, size), ranks in by_size.items():
        times = combine_ranks(ranks)
        series = Series(trial.check, trial.ranks, dtype, mode, trial.nodes)
        yield Point(series, size, statistics.median(times), times, ranks)


def startup_s(trial: Trial) -> float:
    """Return the time from init to the end of teardown."""
    return sum(seconds for phase, seconds in trial.phases_s.items() if phase != Phase.IMPORT)


def start_series(trial: Trial) -> Series:
    """Return the series of a trial's start. Forked and cold starts are never pooled."""
    return Series(trial.check, trial.ranks, None, "forked" if trial.launcher == "fork" else "cold", trial.nodes)


def job_figures(manifest: Manifest, trial: Trial) -> dict[measures.Measure, float]:
    """Return what one launch of a workload measured."""
    return measures.figures(trial.training, manifest.workloads[trial.check])


def _times(manifest: Manifest, trial: Trial) -> Iterator[tuple[Series, int, float]]:
    """Yield each time of a trial that is compared, with its series and its size. A workload's memory counts too."""
    timing = traits.of(manifest, trial.check).timing
    if timing is Timing.JOB:
        for measure, figure in job_figures(manifest, trial).items():
            yield Series(trial.check, trial.ranks, None, measure), 0, figure
    for kernel in trial.kernels:
        yield Series(trial.check, trial.ranks, kernel.dtype, kernel.case), 0, statistics.median(kernel.times_us)
    # A workload and a kernel have the GPU to themselves, even where the ranks of the other checks must share it.
    if timing is Timing.REFERENCE or manifest.shared_gpu:
        return
    for point in points(trial):
        yield point.series, point.size, point.time_us
    for row in trial.rows:
        if row["bytes"]:
            yield Series(trial.check, trial.ranks, row["dtype"], row["mode"], trial.nodes), row["bytes"], row["time_us"]
    if timing is Timing.START and trial.timed:
        yield start_series(trial), 0, startup_s(trial)


def _launches(manifest: Manifest, trials: Sequence[Trial]) -> dict[Series, list[TimedLaunch]]:
    # Trials of one turn follow each other closely, so together they count as one launch.
    turns: dict[tuple[Series, int, int, bool], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        for series, size, time in _times(manifest, trial):
            turns[series, trial.round, trial.look, trial.confirming][size].append(time)
    launches: dict[Series, list[TimedLaunch]] = defaultdict(list)
    for (series, _, look, confirming), by_size in turns.items():
        log_times = {size: math.log(max(statistics.median(times), 1e-9)) for size, times in by_size.items()}
        # A trial's `look` is the number of its confirmation if it has one, and otherwise that of its extension.
        launch = TimedLaunch(log_times, confirmation=look) if confirming else TimedLaunch(log_times, extension=look)
        launches[series].append(launch)
    return launches


class Timings:
    """Compares the times of a run that is still growing, and reads only the checks that have gained trials."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._read: dict[tuple[str, str], int] = {}
        self._launches: dict[str, dict[Series, list[TimedLaunch]]] = {name: {} for name in run.facts}
        self._compared: dict[int, list[Comparison]] = {}

    def _read_new_trials(self) -> None:
        for (stack, check), trials in self._run.trials.items():
            if self._read.get((stack, check)) == len(trials):
                continue
            self._read[stack, check] = len(trials)
            healthy = [trial for trial in trials if trial.ran_to_its_end]
            if by_series := _launches(self._run.manifest, healthy):
                self._launches[stack].update(by_series)
                self._compared.clear()

    def comparisons(self, least_family: int = 0) -> list[Comparison]:
        """Compare the times so far. `least_family` corrects as if the primary family had that many members."""
        manifest = self._run.manifest
        self._read_new_trials()
        if least_family not in self._compared:
            baselines = {name: self._run.baseline_of(name) for name in self._launches}
            declared = {check: traits.of(manifest, check) for _, check in self._read}
            self._compared[least_family] = compare.compare(
                self._launches,
                baselines,
                manifest.device,
                manifest.threshold,
                declared,
                least_family,
                manifest.confirmation_alpha,
            )
        return self._compared[least_family]


def comparisons(run: Run) -> list[Comparison]:
    """Return every comparison of times in a run as it stands."""
    return Timings(run).comparisons()
