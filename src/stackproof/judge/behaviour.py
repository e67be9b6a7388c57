"""The seeded programs whose results differ between a stack and its baseline. They decide no verdict."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stackproof.store import Run
from stackproof_suites.protocol import ProgramResult

TOLERANCE = 1e-4  # of a result's largest number, which is far more than float32 rounds by


class Changed(NamedTuple):
    """One program's two results."""

    before: ProgramResult
    after: ProgramResult

    @property
    def place(self) -> int | None:
        """Return where the numbers differ most, or None if the results are not two lists of one length."""
        before, after = self.before.numbers, self.after.numbers
        if not before or len(before) != len(after):
            return None
        return max(range(len(before)), key=lambda place: abs(before[place] - after[place]))


def _are_alike(first: ProgramResult, second: ProgramResult) -> bool:
    if first.text or second.text:  # the words of an error may change
        return first.text.partition(":")[0] == second.text.partition(":")[0]
    if len(first.numbers) != len(second.numbers):
        return False
    allowed = TOLERANCE * max(map(abs, first.numbers), default=0)
    return all(math.isclose(a, b, abs_tol=allowed) for a, b in zip(first.numbers, second.numbers, strict=True))


def _steady(results: Sequence[ProgramResult]) -> dict[str, ProgramResult]:
    """Return each program's result, unless that varies between the launches of one stack."""
    first = {result.program: result for result in reversed(results)}
    varying = {result.program for result in results if not _are_alike(first[result.program], result)}
    return {result.program: first[result.program] for result in results if result.program not in varying}


def changes(run: Run, stack: str) -> list[Changed]:
    changed = []
    for check in run.manifest.checks:
        ours, theirs = run.of(stack, check), run.of(run.baseline_of(stack), check)
        if not ours or not theirs or ours[0].ranks != theirs[0].ranks:  # two compared runs may differ in their ranks
            continue
        before = _steady([result for trial in theirs for result in trial.results])
        after = _steady([result for trial in ours for result in trial.results])
        pairs = [Changed(before[program], result) for program, result in after.items() if program in before]
        changed += [pair for pair in pairs if not _are_alike(*pair)]
    return changed
