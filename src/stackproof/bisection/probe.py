"""Runs one stack of a bisection as a small matrix, says whether it is bad, and removes what was built for it."""

import enum
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from pydantic import BaseModel

from stackproof.bisection.lines import as_observed
from stackproof.bisection.search import Answer
from stackproof.diagnose.catalogue import Diagnosis
from stackproof.errors import HarnessFault, UsageError
from stackproof.judge import rates, traits
from stackproof.judge.checks import CheckResult
from stackproof.judge.enums import Change, Verdict
from stackproof.judge.verdicts import Judgement, StackResult
from stackproof.planning.settings import Settings
from stackproof.report import phrases
from stackproof.report.words import causes, checks, hardware, reasons, tallies
from stackproof.stacks.spec import Stack
from stackproof.system.progress import Progress
from stackproof_suites.holds import FreeText, Place, StackSpec
from stackproof_suites.protocol import SkipCause

MISS_CHANCE = 0.02  # of calling a bad release good
LEAST_TRIALS = 3
MOST_TRIALS = 500
FIRST_TRIALS = 30
Runner = Callable[[list[Stack], Settings, bool], Judgement]  # the stacks, and whether they are throwaways


class SymptomKind(enum.StrEnum):
    """The way in which the bad stack is bad."""

    BROKEN = "broken"
    MISSING = "missing"
    FAILS = "fails"
    FAILS_MORE_OFTEN = "fails more often"
    SLOWER = "slower"
    HEAVIER = "takes more memory"


@dataclass(frozen=True)
class Symptom:
    """What a release must show to count as bad."""

    kind: SymptomKind
    text: str
    check: CheckResult | None = None  # on the bad stack, unless that is broken

    @property
    def comparative(self) -> bool:
        """Tell whether the symptom shows only beside the good stack."""
        if self.check and self.check.needs_baseline:
            return True
        return self.kind in (SymptomKind.FAILS_MORE_OFTEN, SymptomKind.SLOWER, SymptomKind.HEAVIER)


def _first_reason(stack: StackResult) -> str:
    return reasons.text_of(stack.reasons[0])


def _tally(result: CheckResult) -> str:
    return f"{result.check}: {tallies.tally(result.trials)}"


def _trials_to_meet(result: CheckResult) -> int:
    """Return enough trials for the low end of the bad stack's rate, so that luck calls no flaky release good."""
    low = rates.interval(result.failed, len(result.trials))[0]
    trials = math.ceil(math.log(MISS_CHANCE) / math.log1p(-low))
    return min(max(trials, LEAST_TRIALS), MOST_TRIALS)


def _starts_alike(stack: StackResult, known: CheckResult | None) -> bool:
    """Tell whether a broken stack fails its start as the bad stack fails its check, which is the same symptom."""
    start = next((result for result in stack.checks.values() if result.traits.plain_start), None)
    if not (start and start.example and known and known.example):
        return False
    ways = {
        (trial.outcome, trial.phase, re.sub(r"\d+", "", trial.message or ""))
        for trial in (start.example, known.example)
    }
    return len(ways) == 1


def _symptom(good: StackResult, bad: StackResult) -> Symptom | None:
    if bad.verdict is Verdict.BROKEN:
        return Symptom(SymptomKind.BROKEN, _first_reason(bad))
    for result in bad.failing_checks:
        if result.lost or (result.gaps.lost and not result.example):
            return Symptom(SymptomKind.MISSING, _first_reason(bad), result)
        if result.example and not result.hazard and not good.checks[result.check].failed:
            return Symptom(SymptomKind.FAILS, _tally(result), result)
        if result.heavier:
            return Symptom(SymptomKind.HEAVIER, _first_reason(bad), result)
        if result.change is Change.WORSE:
            return Symptom(
                SymptomKind.FAILS_MORE_OFTEN if result.example else SymptomKind.SLOWER, _first_reason(bad), result
            )
    return None


def _answer_by_speed(result: CheckResult, known: CheckResult) -> tuple[Answer, str]:
    """Judge a release that is not shown to be slower. It is good if a slowdown like the bad stack's is ruled out."""
    if not known.slower:  # the bad stack's NCCL fell back to sockets
        return "good", "its NCCL does not fall back to sockets"
    worst = max(known.slower, key=lambda comparison: comparison.shift.estimate)
    alike = [
        comparison
        for comparison in result.comparisons
        if (comparison.series, comparison.sizes) == (worst.series, worst.sizes)
    ]
    if alike and alike[0].shift.high < worst.shift.estimate and not alike[0].looks_worse:
        return "good", f"{result.check} is not as slow as on the bad stack"
    return "skipped", f"{result.check} is too noisy to tell"


def _answer_by_memory(result: CheckResult, known: CheckResult) -> tuple[Answer, str]:
    """Judge a release by the figures in which the bad stack is worse, as it may differ in others too."""
    subjects = {use.subject for use in known.heavier}
    alike = [use for use in result.memory if use.subject in subjects and use.theirs]
    if worse := [use for use in alike if use.change is Change.WORSE]:
        return "bad", reasons.fact(worse[0])
    if not alike or any(use.looks_worse for use in alike):
        return "skipped", f"{result.check} does not settle whether it takes more"
    return "good", f"{result.check} takes no more than on the good stack"


def _answer_by_trials(kind: SymptomKind, stack: StackResult, known: CheckResult) -> tuple[Answer, str]:
    result = stack.checks[known.check]
    if kind is SymptomKind.MISSING:
        lost = [part for part in result.gaps.lost if part in known.gaps.lost]
        return ("bad", f"{result.check} lacks {phrases.listed(lost)}") if lost else ("good", _tally(result))
    if kind is SymptomKind.FAILS:
        if result.doubts and not result.failed and known.needs_baseline:
            return "skipped", reasons.fact(result.doubts[0])
        if result.failed:
            return "bad", _tally(result)
        return "good", _tally(result)
    if kind is SymptomKind.HEAVIER:
        return _answer_by_memory(result, known)
    if result.change is Change.WORSE:
        return "bad", _first_reason(stack)
    if kind is SymptomKind.FAILS_MORE_OFTEN:
        answer: Answer = "skipped" if result.change is Change.INCONCLUSIVE else "good"
        return answer, _tally(result)
    return _answer_by_speed(result, known)


def _answer(symptom: Symptom, judgement: Judgement) -> tuple[Answer, str]:
    """Say whether the last stack of a run has the symptom, and why."""
    stack = judgement.stacks[-1]
    if stack.verdict is Verdict.BROKEN:
        built = judgement.run.facts[stack.name].prepared
        same = symptom.kind is SymptomKind.BROKEN or _starts_alike(stack, symptom.check)
        answer: Answer = "bad" if built and same else "skipped"
        return answer, _first_reason(stack)
    if not symptom.check:
        return ("skipped", _first_reason(stack)) if stack.verdict is Verdict.INCOMPLETE else ("good", "it starts")
    result = stack.checks.get(symptom.check.check)
    if not result:
        return "skipped", "the check could not be run"
    if symptom.kind is SymptomKind.MISSING and result.skip_cause == SkipCause.MISSING:
        return "bad", f"{result.check}: {checks.skip_reason(result)}"
    if result.skipped or judgement.run.faults:
        return "skipped", checks.skip_reason(result) or "the check could not be run"
    return _answer_by_trials(symptom.kind, stack, symptom.check)


class BisectStep(BaseModel):
    """One stack that was tried."""

    stack: StackSpec
    result: Answer
    reason: FreeText
    run: Place | None  # the folder of the step's run


class Prober:
    """Answers the search's questions, and keeps a record of each step."""

    def __init__(self, good: Stack, settings: Settings, run: Runner, progress: Progress) -> None:
        self._good = good
        self._settings = settings
        self._run = run
        self._progress = progress
        self.steps: list[BisectStep] = []
        self.symptom: Symptom | None = None
        self.why: Diagnosis | None = None

    def _note(self, stack: Stack, answer: Answer, text: str, judgement: Judgement | None) -> Answer:
        run = str(judgement.run.folder) if judgement else None
        self.steps.append(BisectStep(stack=stack.spec, result=answer, reason=text, run=run))
        self._progress.say(f"{stack.name} is {answer}: {text}", "bold")
        return answer

    def _judged(self, stacks: list[Stack], settings: Settings, throwaway: bool) -> Judgement:
        judgement = self._run(stacks, settings, throwaway)
        if stopped := next((fault for fault in judgement.run.faults if fault.stack is None), None):
            raise HarnessFault(f"{stopped.reason.rstrip('.')}. The steps so far are in {judgement.run.folder.parent}.")
        if bad := judgement.bad_gpus:
            raise HarnessFault(f"the host is at fault, in {hardware.named(bad)}. {hardware.advice(bad)}")
        return judgement

    def _run_the_ends(self, bad: Stack, checked: bool) -> Judgement:
        settings = self._settings
        benchmarks = any(check.is_benchmark for check in settings.checks)
        readings = any(check.takes_readings for check in settings.checks)
        may_race = not all(check.alone for check in settings.checks)
        if checked and may_race and not (settings.trials or benchmarks or readings):
            settings = replace(settings, trials=FIRST_TRIALS)
        judgement = self._judged([self._good, bad], settings, False)
        before, after = judgement.stacks
        if not judgement.run.facts[after.name].prepared or Verdict.INCOMPLETE in (before.verdict, after.verdict):
            raise HarnessFault(
                f"the two stacks could not both be run: {_first_reason(after if after.reasons else before)}"
            )
        if not checked and after.verdict is not Verdict.BROKEN:
            example = traits.plain_start(judgement.run.manifest)
            raise UsageError(f"{bad.name} is not broken, so say which check it changes, as in --only {example}.")
        return judgement

    def compare_the_ends(self, bad: Stack, checked: bool) -> tuple[Stack, Stack]:
        """Find the symptom and its cause, and give both stacks as they proved to be.

        `checked` is False if the user named no check.
        """
        judgement = self._run_the_ends(bad, checked)
        before, after = judgement.stacks
        symptom = self.symptom = _symptom(before, after)
        if before.verdict is Verdict.BROKEN or (before.rejected and not symptom):
            raise HarnessFault(f"{before.name} is not good: {_first_reason(before)} Give the good stack first.")
        if not symptom and after.verdict is Verdict.INCONCLUSIVE:
            raise HarnessFault(f"the two stacks cannot be told apart. {_first_reason(after)} Raise --trials.")
        self._note(self._good, "good", "it is the reference", judgement)
        if symptom:
            self._note(bad, "bad", symptom.text, judgement)
        else:
            self._note(bad, "good", "nothing is worse", judgement)
        explanation = symptom.check.explanation if symptom and symptom.check else after.explanation
        self.why = causes.cause(explanation) if explanation else None
        facts = judgement.run.facts
        return as_observed(self._good, facts[before.name].observed), as_observed(bad, facts[after.name].observed)

    def _settings_for(self, symptom: Symptom) -> Settings:
        """Return the least that must be run to tell whether a release has the symptom."""
        settings = self._settings
        result = symptom.check
        if not result:
            starts = [check for check in settings.checks if check.plain_start]
            return replace(settings, checks=starts or settings.checks[:1], trials=1)
        checks = [check for check in settings.checks if check.name == result.check]
        if symptom.kind in (SymptomKind.SLOWER, SymptomKind.HEAVIER, SymptomKind.MISSING):
            return replace(settings, checks=checks)
        wanted = _trials_to_meet(result) if symptom.kind is SymptomKind.FAILS else len(result.trials)
        return replace(settings, checks=checks or settings.checks, trials=max(wanted, settings.trials or 0))

    def __call__(self, stack: Stack) -> Answer:
        assert self.symptom
        beside = [self._good] if self.symptom.comparative else []
        try:
            judgement = self._judged([*beside, stack], self._settings_for(self.symptom), True)
        except UsageError as error:  # no such build, no Python for it, or no room
            return self._note(stack, "skipped", str(error), None)
        answer, reason = _answer(self.symptom, judgement)
        return self._note(stack, answer, reason, judgement)
