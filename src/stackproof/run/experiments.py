"""Reruns a failed or slower check with one setting changed at a time, taking turns with the unchanged stack."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack

from stackproof.diagnose import nodes, remedies
from stackproof.errors import BrokenStack, HarnessFault
from stackproof.judge import experiments, launches
from stackproof.judge.checks import CheckResult
from stackproof.judge.compare import Series
from stackproof.judge.experiments import Experiment
from stackproof.judge.verdicts import StackResult
from stackproof.planning.settings import MIB, Settings
from stackproof.run.pair_tests import PairTester
from stackproof.run.stack_runner import Request, StackRunner, request_for
from stackproof.store import Attempt, Change, Json, Note, Trial
from stackproof.store.writer import RunWriter
from stackproof.system import redact
from stackproof.system.progress import Progress
from stackproof_suites.api.registry import all_checks

MOST_TURNS = 300
PATIENCE = 5  # times the trials that one failure took, before it counts as not recurring
SPEED_LOOKS = (7, 12)
SPEED_SCREEN = 3
COST_LAUNCHES = 4
PAIRS_SHARE = 0.4
Opener = Callable[[str, Change | None], AbstractContextManager[StackRunner]]


class OutOfTime(Exception):
    pass


def _findings(stack: StackResult) -> Iterator[tuple[CheckResult, bool]]:
    """One check of each kind of finding first, marked True, and then the others."""
    kinds: dict[object, list[CheckResult]] = {}
    for result in sorted(stack.checks.values(), key=lambda result: result.check != "init/startup"):
        if result.why and not (result.hazard or result.accepted) and (result.example or result.slower):
            kinds.setdefault((result.why.cause.id, result.worst, result.phase), []).append(result)
    yield from ((alike[0], True) for alike in kinds.values())
    yield from ((result, False) for alike in kinds.values() for result in alike[1:])


def _slowest(result: CheckResult) -> tuple[Series, Json]:
    """Where a check is slowest, and the parameters that time just that."""
    worst = max(result.slower, key=lambda each: each.shift.estimate)
    sweep = {"dtype": worst.series.dtype, "modes": [worst.series.mode], "sizes": list(worst.sizes)}
    return worst.series, {"sweeps": {result.check: [sweep]}}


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
        self._cures: list[Change] = []
        self._held = ExitStack()

    @functools.cached_property
    def _unchanged(self) -> StackRunner:
        return self._held.enter_context(self._open(self._stack.name, None))

    def _launch(self, runner: StackRunner, check: str, shape: Trial | Series, params: Json | None = None) -> Trial:
        if time.monotonic() > self._ends_at:
            raise OutOfTime
        return runner.experiment(Request([all_checks()[check]], shape.ranks, nodes=range(shape.nodes)), params)

    def _record(self, result: CheckResult, change: Change, side: str, trial: Trial, **figures: object) -> Experiment:
        stored = change.model_copy(update={"env": redact.masked(change.env)})
        cures = "failure" if result.example else "speed"
        fields: Json = {"change": stored, "cures": cures, "side": side, "outcome": trial.outcome, **figures}
        self._writer.add(Attempt(stack=result.stack, check=result.check, **fields))
        return self._so_far(result)[stored.label]

    def _so_far(self, result: CheckResult) -> dict[str, Experiment]:
        return {each.change.label: each for each in experiments.of(self._writer.run, result.stack, result.check)}

    def _sides(self, changed: StackRunner, turn: int) -> Iterator[tuple[str, StackRunner]]:
        # The changed side opens, so a setting that does not help costs one trial and no second supervisor.
        for side in ("changed", "unchanged")[:: -1 if turn % 2 else 1]:
            yield side, changed if side == "changed" else self._unchanged

    def _against_failure(self, result: CheckResult, example: Trial, change: Change, changed: StackRunner) -> Experiment:
        patience = max(PATIENCE * len(result.trials) / result.failed, 10)
        for turn in range(MOST_TURNS):
            for side, runner in self._sides(changed, turn):
                found = self._record(result, change, side, self._launch(runner, result.check, example))
                if found.failed:
                    return found
            if found.verified or (turn > patience and not found.promising):
                break
        return found

    def _against_slowdown(self, result: CheckResult, change: Change, changed: StackRunner) -> Experiment:
        series, params = _slowest(result)
        for turn in range(1, SPEED_LOOKS[-1] + 1):
            for side, runner in self._sides(changed, turn - 1):
                trial = self._launch(runner, result.check, series, params)
                times = [point.time_us for point in launches.points(trial)] or [launches.startup_s(trial) * 1e6]
                time_us = statistics.geometric_mean(times) if trial.timed else None
                found = self._record(result, change, side, trial, time_us=time_us)
                if found.failed:
                    return found
            if (turn >= SPEED_SCREEN and not found.promising) or (turn in SPEED_LOOKS and found.verified):
                break
        return found

    def _measure_cost(
        self, result: CheckResult, change: Change, changed: StackRunner, baseline: StackRunner | None
    ) -> None:
        size = 256 * MIB if self._settings.gpus and not self._settings.shared_gpu else 16 * MIB
        params = {"sweeps": {"bench/all_reduce": [{"dtype": "float32", "modes": ["pipelined"], "sizes": [size]}]}}
        others = [("unchanged", self._unchanged), *([("baseline", baseline)] if baseline else [])]
        for turn in range(COST_LAUNCHES):
            for side, runner in [("changed", changed), *others[:1]][:: -1 if turn % 2 else 1]:
                trial = runner.experiment(request_for([all_checks()["bench/all_reduce"]], self._settings, {}), params)
                point = next(launches.points(trial), None) if trial.outcome == "ok" else None
                busbw = point and point.size / point.time_us / 1e3 * point.extra["bus_factor"]
                self._record(result, change, side, trial, cost=True, bytes=size, busbw_gb_s=busbw)
                if not point and side == "changed":
                    return
                others = others if point else others[1:]

    def _try(self, result: CheckResult, change: Change, baseline: StackRunner | None) -> Experiment | None:
        earlier = self._so_far(result).get(change.label)  # before the run was resumed
        if earlier and earlier.result in ("verified", "no cure"):
            return earlier
        self._progress.doing(f"{result.check} on {result.stack}, with {change.label}")
        try:
            with self._open(result.stack, change) as changed:
                if result.example:
                    found = self._against_failure(result, result.example, change, changed)
                else:
                    found = self._against_slowdown(result, change, changed)
                if found.verified and change not in self._cures:
                    self._cures.append(change)
                    self._measure_cost(result, change, changed, baseline)
        except BrokenStack as error:
            self._writer.add(Note(text=f"{result.stack} does not start with {change.label}: {error}"))
            return None
        self._progress.say(f"  {result.check} on {result.stack}, with {change.label}: {found.result} ({found.text})")
        return found

    def _study(self, result: CheckResult, first: bool, larger_shm: str | None, baseline: StackRunner | None) -> None:
        tries, known = self._settings.tries if first else [], list(self._cures)
        # In a rehearsal a slowdown decides nothing.
        if first and result.why and (result.example or not self._settings.rehearsal):
            cures = "failure" if result.example else "speed"
            known += remedies.worth_trying(self._writer.run, result.stack, result.why.causes, cures, larger_shm)
        run, many = self._writer.run, max(len(self._settings.gpus), self._settings.nodes) > 2
        if (
            many
            and (first or self._settings.nodes > 2)
            and not result.bad_nodes
            and (result.stack, result.check) not in run.pairs
        ):
            tester = PairTester(
                self._unchanged, self._settings, self._writer, PAIRS_SHARE * (self._ends_at - time.monotonic())
            )
            tester.narrow(result, None if result.example else _slowest(result)[1])
        if result.bad_nodes or nodes.blamed(run, result.stack, result.check):
            return  # no setting cures a node
        cured = False
        for change in {change.label: change for change in (*tries, *known)}.values():
            if change in tries or not cured:
                found = self._try(result, change, baseline)
                if found and found.result == "did not recur":
                    return
                cured |= bool(found and found.verified)

    def run(self, larger_shm: str | None, healthy: Sequence[StackRunner]) -> None:
        name = self._stack.name
        baseline = next((d for d in healthy if d.name == self._writer.run.baseline_of(name) != name), None)
        with self._held:
            try:
                for result, first in _findings(self._stack):
                    if time.monotonic() > self._ends_at:
                        raise OutOfTime
                    self._study(result, first, larger_shm, baseline)
            except OutOfTime:
                self._writer.add(Note(text=f"The experiments on {name} ran out of time; see --experiment-budget."))
            except HarnessFault as fault:
                self._writer.add(Note(text=f"The experiments on {name} could not go on: {fault}."))
