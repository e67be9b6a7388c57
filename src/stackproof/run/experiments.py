"""Reruns a failed or slower check with one setting changed at a time, taking turns with the unchanged stack."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Literal

from stackproof.diagnose import nodes, remedies
from stackproof.errors import BrokenStack, HarnessFault
from stackproof.judge import experiments, launches
from stackproof.judge.checks import CheckResult
from stackproof.judge.compare import Series
from stackproof.judge.enums import ExperimentResult
from stackproof.judge.experiments import Experiment
from stackproof.judge.verdicts import StackResult
from stackproof.planning.settings import MIB, Settings
from stackproof.report.words import causes
from stackproof.run.pair_tests import PairTester, one_all_reduce
from stackproof.run.requests import Request, on_gpus, request_for
from stackproof.run.stack_runner import StackRunner
from stackproof.store import Attempt, Note, SettingChange, Trial
from stackproof.store.writer import RunWriter
from stackproof.system import redact
from stackproof.system.progress import Progress
from stackproof_suites.api import registry
from stackproof_suites.protocol import Outcome, Params, Sweep

MOST_TURNS = 300
PATIENCE = 5  # times the trials that one failure took, before it counts as not recurring
SPEED_TESTS_AT = (7, 12)  # turns
SPEED_SCREEN = 3  # turns, after which a setting that does not seem to help is given up
COST_LAUNCHES = 4
PAIRS_SHARE = 0.4  # of the time that is left
Side = Literal["changed", "unchanged", "baseline"]
Opener = Callable[[str, SettingChange | None], AbstractContextManager[StackRunner]]


class OutOfTime(Exception):
    """The budget for experiments on this stack is spent."""


def _findings(stack: StackResult) -> Iterator[tuple[CheckResult, bool]]:
    """Yield one check of each kind of finding, marked True, and then the others, marked False."""
    kinds: dict[object, list[CheckResult]] = {}
    plain_start = registry.plain_start().name  # the cheapest to repeat
    for result in sorted(stack.checks.values(), key=lambda result: result.check != plain_start):
        settled = result.hazard or result.accepted or result.defect or result.gpus_at_fault
        if result.explanation and not settled and (result.example or result.slower_in_time):
            kinds.setdefault((result.explanation.cause.id, result.worst, result.phase), []).append(result)
    for alike in kinds.values():
        yield alike[0], True
    for alike in kinds.values():
        for result in alike[1:]:
            yield result, False


def _slowest(result: CheckResult, settings: Settings) -> tuple[Series, Params]:
    """Return where a check is slowest, and the parameters that time just that."""
    worst = max(result.slower_in_time, key=lambda comparison: comparison.shift.estimate)
    sweep = Sweep(worst.series.dtype or "float32", [worst.series.mode], list(worst.sizes))
    return worst.series, settings.params()._replace(sweeps={result.check: [sweep]})


def _taking_turns(sides: list[tuple[Side, StackRunner]], turn: int) -> list[tuple[Side, StackRunner]]:
    return sides[::-1] if turn % 2 else sides


class Experimenter:
    """The experiments on one stack, within their own budget."""

    def __init__(
        self, stack: StackResult, open_runner: Opener, settings: Settings, writer: RunWriter, progress: Progress
    ) -> None:
        self._stack = stack
        self._open = open_runner
        self._settings = settings
        self._writer = writer
        self._progress = progress
        self._ends_at = time.monotonic() + settings.experiment_budget_s
        self._cures: list[SettingChange] = []
        self._held = ExitStack()

    @functools.cached_property
    def _unchanged(self) -> StackRunner:
        return self._held.enter_context(self._open(self._stack.name, None))

    def _launch(self, runner: StackRunner, check: str, shape: Trial | Series, params: Params | None = None) -> Trial:
        if time.monotonic() > self._ends_at:
            raise OutOfTime
        checks = [self._settings.known[check]]
        return runner.experiment(Request(checks, shape.ranks, nodes=range(shape.nodes), params=params))

    def _launch_like(self, runner: StackRunner, example: Trial) -> list[Trial]:
        """Launch a failed trial again. A start on a pair is made on that pair, and on other pairs beside it."""
        settings = self._settings
        numbers = [number for number in range(settings.gpu_count) if runner.gpu_name(number) in example.pair]
        if not numbers:
            return [self._launch(runner, example.check, example)]
        if time.monotonic() > self._ends_at:
            raise OutOfTime
        others = [number for number in range(len(settings.gpus)) if number not in numbers]
        pairs = [numbers, *zip(others[::2], others[1::2], strict=False)]
        return runner.side_by_side([on_gpus(settings.known[example.check], settings, pair) for pair in pairs])

    def _attempt(self, result: CheckResult, change: SettingChange, side: Side, trial: Trial) -> Attempt:
        return Attempt(
            stack=result.stack,
            check=result.check,
            change=change.model_copy(update={"env": redact.masked(change.env)}),
            cures="failure" if result.example else "speed",
            side=side,
            outcome=trial.outcome,
        )

    def _record(self, result: CheckResult, attempt: Attempt) -> Experiment:
        """Store one attempt, and return what its experiment shows so far."""
        self._writer.add(attempt)
        return self._so_far(result)[attempt.change.label]

    def _so_far(self, result: CheckResult) -> dict[str, Experiment]:
        return {
            experiment.change.label: experiment
            for experiment in experiments.of(self._writer.run, result.stack, result.check)
        }

    def _sides(self, changed: StackRunner, turn: int) -> Iterator[tuple[Side, StackRunner]]:
        # The changed side opens, so a setting that does not help costs one trial and no second supervisor.
        if turn % 2 == 0:
            yield "changed", changed
        yield "unchanged", self._unchanged
        if turn % 2 == 1:
            yield "changed", changed

    def _against_failure(
        self, result: CheckResult, example: Trial, change: SettingChange, changed: StackRunner
    ) -> Experiment:
        patience = max(PATIENCE * len(result.trials) / result.failed, 10)
        for turn in range(MOST_TURNS):
            for side, runner in self._sides(changed, turn):
                for trial in self._launch_like(runner, example):
                    experiment = self._record(result, self._attempt(result, change, side, trial))
                if experiment.failed:
                    return experiment
            if experiment.verified or (len(experiment.changed) > patience + 1 and not experiment.promising):
                break
        return experiment

    def _time_us(self, trial: Trial, series: Series) -> float | None:
        if series.measure:
            seconds = launches.job_figures(self._writer.run.manifest, trial).get(series.measure)
            return seconds * 1e6 if seconds else None
        if trial.kernels:
            by_title = {kernel.title: statistics.median(kernel.times_us) for kernel in trial.kernels}
            return by_title.get(series.kernel_title)
        times = [point.time_us for point in launches.points(trial)] or [launches.startup_s(trial) * 1e6]
        return statistics.geometric_mean(times)

    def _against_slowdown(self, result: CheckResult, change: SettingChange, changed: StackRunner) -> Experiment:
        series, params = _slowest(result, self._settings)
        for turn in range(1, SPEED_TESTS_AT[-1] + 1):
            for side, runner in self._sides(changed, turn - 1):
                trial = self._launch(runner, result.check, series, params)
                attempt = self._attempt(result, change, side, trial)
                if trial.timed:
                    attempt.time_us = self._time_us(trial, series)
                experiment = self._record(result, attempt)
                if experiment.failed:
                    return experiment
            if (turn >= SPEED_SCREEN and not experiment.promising) or (turn in SPEED_TESTS_AT and experiment.verified):
                break
        return experiment

    def _time_all_reduce(self, result: CheckResult, change: SettingChange, side: Side, runner: StackRunner) -> bool:
        """Record one all-reduce's bandwidth, and tell whether it could run."""
        settings = self._settings
        size = 256 * MIB if settings.gpus and not settings.shared_gpu else 16 * MIB
        request = request_for([registry.leading_sweep()], settings)
        trial = runner.experiment(replace(request, params=one_all_reduce(settings, size)))
        attempt = self._attempt(result, change, side, trial)
        attempt.cost = True
        attempt.bytes = size
        points = list(launches.points(trial)) if trial.outcome is Outcome.OK else []
        if points:
            attempt.busbw_gb_s = points[0].size / points[0].time_us / 1e3 * points[0].bus_factor
        self._writer.add(attempt)
        return bool(points)

    def _measure_cost(
        self, result: CheckResult, change: SettingChange, changed: StackRunner, baseline: StackRunner | None
    ) -> None:
        """Time an all-reduce with a cure, against the unchanged stack or, if that cannot run one, the baseline."""
        others: list[tuple[Side, StackRunner]] = [("unchanged", self._unchanged)]
        if baseline:
            others.append(("baseline", baseline))
        for turn in range(COST_LAUNCHES):
            for side, runner in _taking_turns([("changed", changed), *others[:1]], turn):
                if self._time_all_reduce(result, change, side, runner):
                    continue
                if side == "changed":
                    return
                others = others[1:]

    def _try(self, result: CheckResult, change: SettingChange, baseline: StackRunner | None) -> Experiment | None:
        earlier = self._so_far(result).get(change.label)  # before the run was resumed
        if earlier and earlier.result in (ExperimentResult.VERIFIED, ExperimentResult.NO_CURE):
            return earlier
        self._progress.doing(f"{result.check} on {result.stack}, with {change.label}")
        try:
            with self._open(result.stack, change) as changed:
                if result.example:
                    experiment = self._against_failure(result, result.example, change, changed)
                else:
                    experiment = self._against_slowdown(result, change, changed)
                if experiment.verified and change not in self._cures:
                    self._cures.append(change)
                    self._measure_cost(result, change, changed, baseline)
        except BrokenStack as error:
            self._writer.add(Note(text=f"{result.stack} does not start with {change.label}: {error}"))
            return None
        outcome = f"{experiment.result} ({causes.experiment(experiment)})"
        self._progress.say(f"  {result.check} on {result.stack}, with {change.label}: {outcome}")
        return experiment

    def _test_pairs(self, result: CheckResult, first_of_its_kind: bool) -> None:
        """Look for a pair of GPUs or a node at fault. On one host, that is done once per kind of finding."""
        settings = self._settings
        worthwhile = settings.nodes > 2 or (first_of_its_kind and len(settings.gpus) > 2)
        if result.traits.own_job or result.traits.alone:  # neither runs on the ranks that we choose
            return
        if result.traits.on_pairs:  # its own trials have tried every pair
            return
        if not worthwhile or result.bad_nodes or (result.stack, result.check) in self._writer.run.pairs:
            return
        tester = PairTester(self._unchanged, settings, self._writer, PAIRS_SHARE * (self._ends_at - time.monotonic()))
        tester.narrow(result, None if result.example else _slowest(result, settings)[1])

    def _likely_cures(
        self, result: CheckResult, first_of_its_kind: bool, larger_shm: str | None
    ) -> list[SettingChange]:
        """Return the settings that cured another finding, and for the first of a kind those of the catalogue."""
        if result.traits.alone or result.failed_parts:  # the catalogue's settings are for communication
            return []
        changes = list(self._cures)
        # In a rehearsal a slowdown decides nothing.
        if first_of_its_kind and result.explanation and (result.example or not self._settings.rehearsal):
            cures = "failure" if result.example else "speed"
            changes += remedies.worth_trying(
                self._writer.run, result.stack, result.explanation.causes, cures, larger_shm
            )
        return changes

    def _study(
        self, result: CheckResult, first_of_its_kind: bool, larger_shm: str | None, baseline: StackRunner | None
    ) -> None:
        """Try every setting that the user gave, and then ours until one cures the finding."""
        self._test_pairs(result, first_of_its_kind)
        if result.bad_nodes or nodes.blamed(self._writer.run, result.stack, result.check):
            return  # no setting cures a node
        given = self._settings.tries if first_of_its_kind else []
        changes = {
            change.label: change for change in (*given, *self._likely_cures(result, first_of_its_kind, larger_shm))
        }
        cured = False
        for change in changes.values():
            if cured and change not in given:
                continue
            experiment = self._try(result, change, baseline)
            if experiment and experiment.result is ExperimentResult.DID_NOT_RECUR:
                return
            cured = cured or bool(experiment and experiment.verified)

    def run(self, larger_shm: str | None, healthy: Sequence[StackRunner]) -> None:
        name = self._stack.name
        others = {runner.name: runner for runner in healthy if runner.name != name}
        baseline = others.get(self._writer.run.baseline_of(name))
        with self._held:
            try:
                for result, first_of_its_kind in _findings(self._stack):
                    if time.monotonic() > self._ends_at:
                        raise OutOfTime
                    self._study(result, first_of_its_kind, larger_shm, baseline)
            except OutOfTime:
                self._writer.add(Note(text=f"The experiments on {name} ran out of time; see --experiment-budget."))
            except HarnessFault as fault:
                self._writer.add(Note(text=f"The experiments on {name} could not go on: {fault}."))
