"""What a stack's runner keeps across a fault of the harness, and hands on to an experiment."""

import pytest

from stackproof.errors import HarnessFault
from stackproof.planning.settings import Settings, select_checks
from stackproof.run.requests import request_for
from stackproof.run.stack_runner import StackRunner
from stackproof.store import Manifest, SkipCause, StackEntry
from stackproof.store.writer import RunWriter
from stackproof.system.redact import Redactor
from stackproof_suites.protocol import Tags

SETTINGS = Settings(checks=select_checks(["init/startup"]), gpus=[], rank_counts=[2], profile_name="quick")


class SupervisorDouble:
    def __init__(self, starts=True):
        self._starts = starts

    def start(self):
        if not self._starts:
            raise HarnessFault("it does not start")

    def wait_until_ready(self):
        pass

    def stop(self):
        pass

    def submit(self, batch, nodes):
        return batch


def runner(folder, supervisor):
    manifest = Manifest(device="cpu", ranks=2, stacks=[StackEntry(name="a", spec="image:a")], checks={})
    writer = RunWriter.new(folder, manifest, Redactor())
    return StackRunner("a", {}, supervisor, None, lambda *_: iter(()), SETTINGS, writer)


@pytest.mark.parametrize(
    ("had_hung", "restarts", "cause"),
    [(False, True, None), (True, True, SkipCause.HUNG), (False, False, SkipCause.FAULT)],
)
def test_a_new_supervisor_does_not_revive_a_stack_that_was_stopped(tmp_path, had_hung, restarts, cause):
    stack = runner(tmp_path, SupervisorDouble(restarts))
    if had_hung:
        stack.stop_running_checks(SkipCause.HUNG, "it hung for too long")
    stack.recover(HarnessFault("processes could not be killed"), "init/startup")
    assert (stack.stopped and stack.stopped[0]) == cause


def test_an_experiment_times_cold_starts_where_the_run_did(tmp_path):
    original, stand_in = (runner(tmp_path, SupervisorDouble()) for _ in range(2))
    original.use_common_rules(hazard_timeout_s=3, fork_timed_starts=False)
    stand_in.stand_in_for(original, [])
    assert stand_in.submit([request_for(SETTINGS.checks, SETTINGS, Tags())]).fork is False
