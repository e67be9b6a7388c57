"""Runs a check on pairs of GPUs or of nodes, to tell where it goes wrong. Pairs that are apart run side by side."""

import math
import statistics
import time
from collections.abc import Iterator

from stackproof.diagnose import nodes as node_words
from stackproof.judge import launches
from stackproof.judge.checks import CheckResult
from stackproof.planning import plan
from stackproof.planning.settings import MIB, Settings
from stackproof.run.stack_runner import Request, StackRunner
from stackproof.store import Json, Pair
from stackproof.store.writer import RunWriter
from stackproof_suites.api.registry import Check, all_checks, one_job

MOST_SWEEPS = 10
TIMED_SWEEPS = 3


def _sweeps(result: CheckResult) -> int:
    """A failure that comes now and then needs several before a pair can be called clean."""
    if not result.example:
        return TIMED_SWEEPS
    rate = result.failed / len(result.trials)
    return 1 if rate == 1 else min(math.ceil(math.log(0.05) / math.log1p(-rate)), MOST_SWEEPS)


class PairTester:
    def __init__(self, runner: StackRunner, settings: Settings, writer: RunWriter, budget_s: float) -> None:
        self._runner = runner
        self._settings = settings
        self._writer = writer
        self._ends_at = time.monotonic() + budget_s

    def _rounds(self, name: str, rounds: list[list[tuple[int, int]]], across: bool) -> Iterator[list[tuple[int, int]]]:
        """Leaves out the pairs that have already failed."""
        gpus = self._settings.gpus
        for chosen in rounds:
            failed = {
                p.members
                for p in self._writer.run.pairs.get((self._runner.name, name), [])
                if p.outcome != "ok" and bool(p.hosts) == across
            }
            if time.monotonic() < self._ends_at:
                yield [p for p in chosen if (p if across else (gpus[p[0]].index, gpus[p[1]].index)) not in failed]

    def _on_gpus(self, check: Check, sweeps: int) -> None:
        gpus = self._settings.gpus
        for chosen in self._rounds(check.name, plan.tournament(len(gpus)) * sweeps, False):
            visible = [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[place].uuid for place in pair)} for pair in chosen]
            trials = self._runner.side_by_side([(Request([check], 2, nodes=(0,)), env) for env in visible])
            for pair, trial in zip(chosen, trials, strict=True):
                members = (gpus[pair[0]].index, gpus[pair[1]].index)
                self._writer.add(
                    Pair(stack=self._runner.name, check=check.name, members=members, outcome=trial.outcome)
                )

    def _on_nodes(self, name: str, check: Check, sweeps: int, params: Json | None) -> None:
        """Each node meets about log2(N) others, which is enough to tell it from its partners."""
        count, hosts = self._settings.nodes, self._runner.supervisor.nodes
        rounds = plan.tournament(count)[: math.ceil(math.log2(count)) + 1]
        for chosen in self._rounds(name, rounds * sweeps, True):
            requests = [Request([check], 2 * self._settings.per_node, nodes=pair) for pair in chosen]
            trials = self._runner.side_by_side([(request, {}) for request in requests], params)
            for pair, trial in zip(chosen, trials, strict=True):
                times = [point.time_us for point in launches.points(trial)] if params else []
                about: Json = {"members": pair, "hosts": [hosts[node].name for node in pair], "outcome": trial.outcome}
                about["time_us"] = statistics.geometric_mean(times) if times else None
                self._writer.add(Pair(stack=self._runner.name, check=name, **about))

    def survey(self) -> None:
        """A slow node slows every stack alike, so no comparison of stacks would show it."""
        size = 64 * MIB if self._settings.gpus else MIB
        params = {"sweeps": {"bench/all_reduce": [{"dtype": "float32", "modes": ["pipelined"], "sizes": [size]}]}}
        self._on_nodes(node_words.SURVEY, all_checks()["bench/all_reduce"], TIMED_SWEEPS, params)

    def narrow(self, result: CheckResult, params: Json | None) -> None:
        """`params` are given for a slowdown, and say what to time."""
        check, settings = all_checks()[result.check], self._settings
        across = (result.example.nodes if result.example else result.slower[0].series.nodes) > 1
        if across and settings.nodes > 2:
            self._on_nodes(check.name, check, _sweeps(result), params)
        elif not across and result.worst == "hang" and len(settings.gpus) > 2 and check.layout is one_job:
            self._on_gpus(check, _sweeps(result))
