"""Carries what the baseline wrote to each candidate, and what each candidate wrote back to the baseline."""

from collections.abc import Sequence
from dataclasses import replace

from stackproof.diagnose.blame import blame
from stackproof.errors import HarnessFault
from stackproof.planning.settings import Settings
from stackproof.planning.workloads import Workload
from stackproof.run.requests import request_for
from stackproof.run.stack_runner import StackRunner
from stackproof.store import Rollback, SkipCause, Trial
from stackproof.store.writer import RunWriter
from stackproof_suites.api.registry import Check
from stackproof_suites.protocol import Outcome, Written


class Handover:
    """The exchange of files between the stacks of one run."""

    def __init__(self, runners: Sequence[StackRunner], settings: Settings, writer: RunWriter) -> None:
        self._runners = {runner.name: runner for runner in runners}
        self._settings = settings
        self._writer = writer
        self._asked: set[tuple[str, str]] = set()  # the stacks and checks whose files have been asked for

    def _unjudged(self, runner: StackRunner, check: Check, handed: list[Written]) -> Trial | None:
        params = self._settings.params()._replace(handed={check.name: handed})
        try:
            return runner.experiment(replace(request_for([check], self._settings), params=params))
        except HarnessFault as fault:
            runner.recover(fault, check.name)
            return None

    def _written_by(self, runner: StackRunner | None, check: Check) -> list[Written]:
        """Return a stack's files. The run does not store them, so after a resume the stack writes them again, once."""
        if not runner:
            return []
        run = self._writer.run
        lost = run.resumed and run.of(runner.name, check.name) and not runner.written_in(check.name)
        first_asked = (runner.name, check.name) not in self._asked
        self._asked.add((runner.name, check.name))
        if lost and first_asked and not runner.stopped:
            self._unjudged(runner, check, [])
        return runner.written_in(check.name)

    def write_again(self, checks: Sequence[Check]) -> None:
        """After a resume, get the baseline's files back now, since that launch must not overlap others."""
        for runner in self._runners.values():
            for check in checks:
                if check.hands_over and not self._writer.run.of(runner.name, check.name):
                    self._written_by(self._baseline_of(runner), check)

    def _baseline_of(self, runner: StackRunner) -> StackRunner | None:
        return self._runners.get(self._writer.run.baseline_of(runner.name))

    def _save_on_baseline(self, runner: StackRunner, saving: Workload) -> None:
        """Launch a workload once on the baseline for its checkpoint, as after --resume or with --only."""
        baseline = self._baseline_of(runner)
        if baseline and not baseline.stopped and (baseline.name, saving.name) not in self._asked:
            self._asked.add((baseline.name, saving.name))
            self._unjudged(baseline, saving.check, [])

    def _provide_checkpoint(self, runner: StackRunner, check: Check, saving: Workload) -> None:
        if not runner.can_resume_from(saving.name):
            self._save_on_baseline(runner, saving)
        if not runner.can_resume_from(saving.name):
            reason = f"no save was seen, as the baseline wrote nothing to {saving.checkpoint}"
            runner.skip(check.name, SkipCause.UNSUPPORTED, reason)

    def before_turn(self, runner: StackRunner, checks: Sequence[Check]) -> None:
        """Give a candidate the baseline's files. The baseline has the first turn of the first round."""
        baseline = self._baseline_of(runner)
        for check in checks:
            workload = self._settings.workloads.get(check.name)
            if workload and workload.resumes and runner.can_run(check):
                self._provide_checkpoint(runner, check, self._settings.workloads[workload.resumes])
            if not (check.hands_over and runner.can_run(check)):
                continue
            if len(self._writer.run.entries) == 1:
                runner.skip(check.name, SkipCause.UNSUPPORTED, "needs a second stack, to read what the first wrote")
            elif runner is not baseline:
                written = self._written_by(baseline, check)
                runner.hand(check.name, written)
                if not written:
                    runner.skip(check.name, SkipCause.UNSUPPORTED, "the baseline wrote nothing for it to read")

    def lacking_rollbacks(self, checks: Sequence[Check]) -> list[tuple[StackRunner, Check]]:
        """Return the candidates and checks whose files the baseline has not yet tried to read."""
        run = self._writer.run
        lacking = []
        for name, runner in self._runners.items():
            if run.baseline_of(name) == name or run.entries[name].control:
                continue
            for check in checks:
                if check.hands_over and run.of(name, check.name) and (name, check.name) not in run.rollbacks:
                    lacking.append((runner, check))
        return lacking

    def roll_back(self, candidate: StackRunner, check: Check) -> None:
        """Have the baseline read a candidate's files, in a launch whose outcome is not held against the baseline."""
        baseline = self._baseline_of(candidate)
        written = self._written_by(candidate, check)
        if not (written and baseline and baseline.can_run(check)):
            return
        trial = self._unjudged(baseline, check, written)
        if not trial:
            return
        if trial.outcome is Outcome.OK:
            problem = None
        elif trial.wrong:
            problem = blame(trial).text
        else:
            problem = trial.message or f"it ends in a {trial.outcome}"
        self._writer.add(Rollback(stack=candidate.name, check=check.name, problem=problem))
