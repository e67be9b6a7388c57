"""Counts the time that one stack has spent in hangs, so that the other stacks do not pay for it."""

from collections import defaultdict

from stackproof.judge import acceptance, shared
from stackproof.judge.enums import Verdict
from stackproof.store import Run
from stackproof_suites.protocol import Outcome

HANGS_IN_A_ROW = 3
HUNG_SHARE = 0.5  # of the budget. A stack that has hung for this long has shown enough


class Hangs:
    """The hangs of one stack, and the checks that are not repeated because of them."""

    def __init__(self, run: Run, stack: str, budget_s: float) -> None:
        self._run = run
        self._stack = stack
        self._limit_s = HUNG_SHARE * budget_s
        self._seconds_by_check: dict[str, float] = defaultdict(float)
        self._given_up: set[str] = set()
        self._first_start_s = 0.0

    @property
    def total_s(self) -> float:
        return sum(self._seconds_by_check.values())

    @property
    def lost_s(self) -> float:
        """Return the time that no budget pays for."""
        return self.total_s + self._first_start_s

    def add_first_start(self, seconds: float) -> None:
        """Note a first start that hung. Its deadline is far longer than any other, so it does not stop the stack."""
        self._first_start_s = seconds

    def add(self, check: str, seconds: float) -> None:
        self._seconds_by_check[check] += seconds
        if self.total_s > self._limit_s:
            self.give_up(check)

    def give_up(self, check: str) -> None:
        self._given_up.add(check)

    def always_hangs(self, check: str) -> bool:
        trials = self._run.of(self._stack, check)
        return len(trials) >= HANGS_IN_A_ROW and all(trial.outcome is Outcome.HANG for trial in trials)

    def worth_repeating(self, check: str) -> bool:
        return check not in self._given_up and not self.always_hangs(check)

    def have_taken_too_long(self) -> bool:
        """Tell whether the stack has hung for too long. A hang that may be accepted or shared decides nothing."""
        if self.total_s <= self._limit_s:
            return False
        deciding_s = sum(
            seconds for check, seconds in self._seconds_by_check.items() if not self._may_be_excused(check)
        )
        return deciding_s > self._limit_s

    def _may_be_excused(self, check: str) -> bool:
        if acceptance.may_be_accepted(self._run, self._stack, check, Verdict.HANGS):
            return True
        return shared.may_prove_shared(self._run, self._stack, check)
