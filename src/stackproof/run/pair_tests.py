"""Runs a check on pairs of GPUs or of nodes, to tell where it goes wrong. Pairs that are apart run side by side."""

import math
import statistics
import time
from collections.abc import Callable, Iterator

from stackproof.diagnose import nodes
from stackproof.judge import launches
from stackproof.judge.checks import CheckResult
from stackproof.planning import links
from stackproof.planning.settings import MIB, Settings
from stackproof.run.requests import Request, on_gpus
from stackproof.run.stack_runner import StackRunner
from stackproof.store import Pair
from stackproof.store.writer import RunWriter
from stackproof_suites.api import registry
from stackproof_suites.api.registry import Check
from stackproof_suites.protocol import Outcome, Params, Sweep

MOST_PASSES = 10
TIMED_PASSES = 3
Members = tuple[int, int]


def one_all_reduce(settings: Settings, size: int) -> Params:
    """Return the parameters with which the leading benchmark times just this size."""
    sweep = Sweep("float32", ["pipelined"], [size])
    return settings.params()._replace(sweeps={registry.leading_sweep().name: [sweep]})


def _passes(result: CheckResult) -> int:
    """Return how often to try each pair. A failure that comes now and then needs several tries to rule out."""
    if not result.example:
        return TIMED_PASSES
    rate = result.failed / len(result.trials)
    if rate == 1:
        return 1
    return min(math.ceil(math.log(0.05) / math.log1p(-rate)), MOST_PASSES)


class PairTester:
    """The tests of pairs on one stack, within a budget."""

    def __init__(self, runner: StackRunner, settings: Settings, writer: RunWriter, budget_s: float) -> None:
        self._runner = runner
        self._settings = settings
        self._writer = writer
        self._ends_at = time.monotonic() + budget_s

    def _failed(self, name: str, of_nodes: bool) -> set[Members]:
        pairs = self._writer.run.pairs.get((self._runner.name, name), [])
        return {pair.members for pair in pairs if pair.outcome is not Outcome.OK and bool(pair.hosts) == of_nodes}

    def _in_time(self, rounds: list[list[Members]], failed: Callable[[], set[Members]]) -> Iterator[list[Members]]:
        """Yield the rounds that the budget allows, without the pairs that have already failed."""
        for pairs in rounds:
            if time.monotonic() >= self._ends_at:
                return
            known = failed()
            yield [pair for pair in pairs if pair not in known]

    def _on_gpus(self, check: Check, passes: int) -> None:
        gpus = self._settings.gpus

        def indexes(pair: Members) -> Members:
            return gpus[pair[0]].index, gpus[pair[1]].index

        def failed() -> set[Members]:
            places = {gpu.index: place for place, gpu in enumerate(gpus)}
            return {(places[a], places[b]) for a, b in self._failed(check.name, of_nodes=False)}

        for pairs in self._in_time(links.tournament(len(gpus)) * passes, failed):
            requests = [on_gpus(check, self._settings, pair) for pair in pairs]
            for pair, trial in zip(pairs, self._runner.side_by_side(requests), strict=True):
                self._writer.add(
                    Pair(stack=self._runner.name, check=check.name, members=indexes(pair), outcome=trial.outcome)
                )

    def _on_nodes(self, name: str, check: Check, passes: int, params: Params | None) -> None:
        rounds = links.node_rounds(self._settings.nodes) * passes
        for pairs in self._in_time(rounds, lambda: self._failed(name, of_nodes=True)):
            requests = [Request([check], 2 * self._settings.per_node, nodes=pair, params=params) for pair in pairs]
            for pair, trial in zip(pairs, self._runner.side_by_side(requests), strict=True):
                times = [point.time_us for point in launches.points(trial)] if params else []
                record = Pair(
                    stack=self._runner.name,
                    check=name,
                    members=pair,
                    hosts=[self._runner.supervisor.nodes[node].name for node in pair],
                    outcome=trial.outcome,
                    time_us=statistics.geometric_mean(times) if times else None,
                )
                self._writer.add(record)

    def survey(self) -> None:
        """Time an all-reduce on pairs of nodes. A slow node slows every stack alike, so no comparison would show it."""
        params = one_all_reduce(self._settings, 64 * MIB if self._settings.gpus else MIB)
        self._on_nodes(nodes.SURVEY, registry.leading_sweep(), TIMED_PASSES, params)

    def narrow(self, result: CheckResult, params: Params | None) -> None:
        """Repeat a finding on pairs. `params` are given for a slowdown, and say what to time."""
        check = self._settings.known[result.check]
        node_count = result.example.nodes if result.example else result.slower[0].series.nodes
        if node_count > 1:
            if self._settings.nodes > 2:
                self._on_nodes(check.name, check, _passes(result), params)
        elif result.worst == Outcome.HANG and len(self._settings.gpus) > 2 and check.layout is registry.one_job:
            self._on_gpus(check, _passes(result))
