"""What every runtime with several nodes must do alike."""

import contextlib
import os
import signal
import subprocess

from stackproof_suites.system import procs
from support.harness import doubled, wait_until
from support.user_jobs import JOBS, answer, bug_in, first_clause

STUCK = JOBS / "stuck_elsewhere.py"
# torch 1.2 has no torchrun, so a shell does its part.
ONE_RANK_EACH = f"RANK=$NODE_RANK WORLD_SIZE=$NNODES exec python {STUCK}"
LONG_RUN = ("--nodes", 2, "--ranks", 2, "--device", "cpu", "--only", "init/late-rank", "--trials", 4, "--json")


def assert_the_usual_verdicts(cli, stack, *options):
    """Two stacks on two nodes. The second has one wrong element in its all-reduce."""
    stacks = (f"{stack},name=good", doubled("one_element", "bad", stack))
    only = ["init/rendezvous-env", "conform/all_reduce"]
    result = cli.matrix(*stacks, *options, "--nodes", 2, "--ranks", 4, "--trials", 1, only=only)
    assert (result.verdicts, result.code, result.json["bad_nodes"]) == ({"good": "pass", "bad": "wrong"}, 1, [])
    assert {trial["nodes"] for trial in result.records()} == {2}
    return result


def assert_a_slow_node_is_blamed(cli, network, stack, *options):
    with network.slow("node3"):
        more = ("--nodes", 3, "--ranks", 3, "--rounds", 1, "--sizes", "1K")
        result = cli.matrix(f"{stack},name=a", f"{stack},name=b", *options, *more, only=["bench/all_reduce"])
    assert [node["node"] for node in result.json["bad_nodes"]] == ["node3"]
    assert (result.verdicts, result.code) == ({"a": "pass", "b": "inconclusive"}, 1)
    return result


def assert_a_workload_runs_on_two_nodes(cli, stack, *options):
    more = ("--nodes", 2, "--rounds", 1, "--workload", f"HEALTHY=1 {ONE_RANK_EACH}")
    (trial,) = cli.matrix(stack, *options, *more, only=["workload/*"]).records()
    assert (trial["outcome"], trial["ranks"], trial["nodes"]) == ("ok", 2, 2)
    # Each rank's loss is its number.
    assert (trial["training"]["steps"]["seen"], set(trial["training"]["losses"]["curve"]["means"])) == (20, {0.5})


def assert_the_stuck_rank_is_named(result, rank, node):
    assert (answer(result), result.code) == (("hangs", "straggler-timeout", [rank]), 1), result.err
    assert first_clause(result) == f"rank {rank} is at {bug_in(STUCK.name)}"
    assert result.json["checks"][0]["suspect_nodes"] == [node]


def next_trial(cli):
    before = cli.recorded().count('"kind":"trial"')
    wait_until(lambda: cli.recorded().count('"kind":"trial"') > before)


def assert_stops_and_says(cli, process, words):
    """The run ends as incomplete, no trial is put down to the stack, and nothing of it stays."""
    process.wait(120)
    wait_until(lambda: not cli.processes(), 40)
    stopped = cli.finish(process)
    assert (list(stopped.verdicts.values()), stopped.code) == (["incomplete"], 3), stopped.err
    assert words in stopped.records("fault")[-1]["reason"]
    assert {trial["outcome"] for trial in stopped.records()} == {"ok"}
    return stopped.json["run"]


@contextlib.contextmanager
def running(log, *commands, ranks=2):
    """A job that stackproof did not start, once its ranks have reached the step at which one of them stops."""
    with open(log, "a") as out:
        started = [subprocess.Popen(list(map(str, command)), stdout=out, stderr=out) for command in commands]
    try:
        wait_until(lambda: log.read_text().count("is at step 3") == ranks)
        yield started
    finally:
        for process in started:
            for pid in [*procs.descendants(process.pid), process.pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()
