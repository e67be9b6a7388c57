"""Why a stack does not pass: its findings, what was promised and not run, and what is still in doubt."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stackproof.judge import explanation, launches, rates
from stackproof.judge.checks import CheckResult, describe
from stackproof.judge.compare import Comparison
from stackproof.planning.settings import ESSENTIAL
from stackproof.store import Acceptance, Earlier, Run

NAMED_CHECKS = 4
SETTLING_TRIALS = 12  # at least; enough for any one check to be significant


@dataclass
class Reason:
    verdict: str
    text: str
    comparative: bool = False  # it rests on a comparison, which decides nothing in a rehearsal
    check: str | None = None
    accepted: Acceptance | None = None
    settle: str | None = None  # the command that would settle a doubt
    after_hang: bool = False  # the stack's own hangs left it unfinished
    earlier: Earlier | None = None  # it comes from the stack's own run, in a comparison of runs

    @property
    def in_full(self) -> str:
        return f"{self.text} To settle it: {self.settle}" if self.settle else self.text


def listed(names: Sequence[str]) -> str:
    text = ", ".join(names[:NAMED_CHECKS])
    return f"{text} and {len(names) - NAMED_CHECKS} more" if len(names) > NAMED_CHECKS else text


def _against_baseline(run: Run, result: CheckResult) -> str:
    theirs = rates.tally(run.of(run.baseline_of(result.stack), result.check))
    return f"{result.check}: {rates.tally(result.trials)}, against {theirs} on the baseline."


def findings(run: Run, result: CheckResult) -> Iterator[Reason]:
    check = result.check
    if result.lost:
        yield Reason("regresses", f"{check} runs on the baseline, but this stack has {result.skipped}.", True, check)
    elif result.hazard and result.change == "worse":
        yield Reason(rates.VERDICTS[result.severity], _against_baseline(run, result), True, check)
    elif not result.hazard and result.example:
        told = result.blame.text or result.example.message
        text = f"{check}: {rates.tally(result.trials)}"
        text += (f", in {result.phase}" if result.phase else "") + (f": {told}" if told else "")
        yield Reason(rates.VERDICTS[rates.SEVERITY[result.worst]], text.rstrip(".") + ".", False, check)
    if result.fallback:
        yield Reason("regresses", result.fallback, True, check)
    for each in result.slower:
        yield Reason("regresses", describe(each), True, check)


def _cut(run: Run, stack: str) -> list[str]:
    """The promised checks that this stack could have run, and did not."""
    if run.manifest.source != "matrix":
        return []
    lacking = [check for check in run.manifest.promised if not run.of(stack, check)]
    return [check for check in lacking if (stack, check) not in run.skips or run.skips[stack, check].cut]


def _broken_promises(run: Run, stack: str, checks: dict[str, CheckResult]) -> Iterator[Reason]:
    by_cause: dict[str | None, list[CheckResult]] = {}
    for check in _cut(run, stack):
        by_cause.setdefault(checks[check].skip_cause, []).append(checks[check])
    for cause, results in by_cause.items():
        names = [result.check for result in results]
        text = f"{listed(names)} {'was' if len(names) == 1 else 'were'} promised and {results[0].skipped}."
        yield Reason("incomplete", text, after_hang=cause == "hung")


def gaps(run: Run, stack: str, checks: dict[str, CheckResult]) -> Iterator[Reason]:
    """What was not finished."""
    faults = [fault for fault in run.faults if fault.stack in (None, stack)]
    for fault in faults:
        yield Reason("incomplete", fault.reason[0].upper() + fault.reason[1:].rstrip(".") + ".")
    if not run.end:
        yield Reason("incomplete", "The run has not ended: it was killed, or is still going.")
    if faults or not run.end:
        return
    yield from _broken_promises(run, stack, checks)
    nothing_ran, cut = not any(result.trials for result in checks.values()), _cut(run, stack)
    for result in checks.values():
        essential = result.check in ESSENTIAL and run.manifest.source == "matrix"
        if result.skipped and result.check not in cut and (nothing_ran or essential):
            yield Reason("incomplete", f"{result.check} was skipped: {result.skipped}.")


def _with_command(run: Run, stack: str, text: str, checks: Sequence[str], trials: int) -> Reason:
    """A doubt, and the command that would settle it: these checks alone, with twice the trials."""
    words = [word for check in checks for word in ("--only", check)]
    words += ["--trials", str(max(2 * trials, SETTLING_TRIALS))]
    settle = explanation.command(run, [run.entries[run.baseline_of(stack)], run.entries[stack]], *words)
    return Reason("inconclusive", text, True, settle=settle)


def _why_unsettled(run: Run, comparison: Comparison) -> str:
    launched = min(len(comparison.before), len(comparison.after))
    if launched == 1 and run.manifest.source == "import":
        return "One log per side cannot show significance"
    if math.isinf(comparison.shift.high):
        return "Too few launches to tell"
    if comparison.looks_worse and not comparison.retested:
        return "What looks slower was not rerun to confirm it"
    return "Too noisy to tell"


def _timing_doubt(run: Run, stack: str, checks: dict[str, CheckResult]) -> Iterator[Reason]:
    unsettled = [
        each
        for result in checks.values()
        for each in result.comparisons
        if each.open and not result.slower and (each.looks_worse or result.check not in run.manifest.optional)
    ]
    if not unsettled:
        return
    worst = max(unsettled, key=lambda each: (each.looks_worse, each.shift.estimate - each.limit))
    count = "1 comparison" if len(unsettled) == 1 else f"{len(unsettled)} comparisons"
    text = f"{_why_unsettled(run, worst)}: a {math.expm1(worst.limit) * 100:.3g}% slowdown is not ruled out in {count}."
    text += f" The nearest to one: {describe(worst)}"
    names = list(dict.fromkeys(each.series.check for each in unsettled))
    yield _with_command(run, stack, text, names, len(worst.after))


def _baseline_doubt(run: Run, stack: str, checks: dict[str, CheckResult]) -> Iterator[Reason]:
    """Where the baseline gives nothing to compare with, "no worse" is not shown."""
    baseline = run.baseline_of(stack)
    ran = [check for check, result in checks.items() if result.trials and check != launches.REFERENCE]
    usable = {c for c in ran if any(t.outcome == "ok" or c.startswith("hazard/") for t in run.of(baseline, c))}
    lacking = [check for check in ran if check not in usable and (check in ESSENTIAL or not usable)]
    lacking += _cut(run, baseline)
    if lacking:
        yield Reason("inconclusive", f"The baseline has no usable result for {lacking[0]} to compare with.", True)
        return
    unmatched = [c for c in ESSENTIAL if c in usable and not checks[c].comparisons and not checks[c].failed]
    if unmatched and not run.manifest.shared_gpu:
        yield Reason("inconclusive", f"{unmatched[0]} has no timing in common with the baseline.", True)


def doubts(run: Run, stack: str, checks: dict[str, CheckResult]) -> Iterator[Reason]:
    """What was run and still cannot be called a pass."""
    manifest = run.manifest
    compared = stack != run.baseline_of(stack) and manifest.source != "watch"
    for result in checks.values() if compared else ():
        if result.looks_worse:
            text = f"A hazard looks worse, in too few trials to be sure. {_against_baseline(run, result)}"
            reason = _with_command(run, stack, text, [result.check], len(result.trials))
            reason.check = result.check
            yield reason
    if manifest.shared_gpu:
        yield Reason("inconclusive", "Its ranks shared a GPU over sockets, so no timing is judged.")
    if manifest.source == "import":
        trials = [trial for result in checks.values() for trial in result.trials]
        if any(trial.ranks < 2 for trial in trials):
            yield Reason("inconclusive", "It ran on one rank, so NCCL moved no data.")
        if not any(t.samples or any(row["wrong"] is not None for row in t.rows) for t in trials):
            yield Reason("inconclusive", "nccl-tests did not check the values in this log.")
    if compared:
        yield from _baseline_doubt(run, stack, checks)
        yield from _timing_doubt(run, stack, checks)


def from_own_run(run: Run, stack: str, known: Sequence[Reason]) -> Iterator[Reason]:
    """In a comparison of runs, what the stack's own run held against it and the comparison has not found again."""
    found = {(reason.verdict, reason.check) for reason in known}
    for each in run.earlier:
        if each.stack == stack and (each.verdict, each.check) not in found:
            text = f"In its own run, {each.run}: {each.text}"
            yield Reason(each.verdict, text, each.comparative, each.check, after_hang=each.after_hang, earlier=each)
