"""Runs one stack of a bisection as a small matrix, says whether it is bad, and removes what was built for it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from stackproof.bisection.search import Answer
from stackproof.errors import HarnessFault, UsageError
from stackproof.judge import rates
from stackproof.judge.checks import CheckResult
from stackproof.judge.verdicts import FINDINGS, Judgement, StackResult
from stackproof.planning.settings import Settings
from stackproof.stacks.spec import Stack
from stackproof.store import Json
from stackproof.system.progress import Progress

MISS_CHANCE = 0.02  # of calling a bad release good
MOST_TRIALS = 500
FIRST_TRIALS = 30
Runner = Callable[[list[Stack], Settings, bool], Judgement]  # the stacks, and whether they are throwaways


@dataclass
class Symptom:
    kind: str  # broken, missing, fails, fails more often, or slower
    text: str
    check: CheckResult | None = None


def _trials_to_meet(result: CheckResult) -> int:
    """Judged by the low end of the bad stack's rate, so that a flaky release is not called good by luck."""
    low = rates.interval(result.failed, len(result.trials))[0]
    return min(max(math.ceil(math.log(MISS_CHANCE) / math.log1p(-low)), 3), MOST_TRIALS)


def _fail_alike(start: CheckResult | None, known: CheckResult | None) -> bool:
    """A failure at start-up that comes often enough makes a stack `broken`, and is still the same symptom."""
    if not (start and start.example and known and known.example):
        return False
    ways = {(t.outcome, t.phase, re.sub(r"\d+", "", t.message or "")) for t in (start.example, known.example)}
    return len(ways) == 1


def _symptom(good: StackResult, bad: StackResult) -> Symptom | None:
    if bad.verdict == "broken":
        return Symptom("broken", bad.reasons[0].text)
    for result in bad.findings:
        if result.lost:
            return Symptom("missing", bad.reasons[0].text, result)
        if result.example and not result.hazard and not good.checks[result.check].failed:
            return Symptom("fails", f"{result.check}: {rates.tally(result.trials)}", result)
        if result.change == "worse":
            return Symptom("fails more often" if result.example else "slower", bad.reasons[0].text, result)
    return None


class Prober:
    def __init__(self, good: Stack, settings: Settings, run: Runner, progress: Progress) -> None:
        self._good = good
        self._settings = settings
        self._run = run
        self._progress = progress
        self.steps: list[Json] = []
        self.symptom: Symptom | None = None
        self.why: Json | None = None

    def _note(self, stack: Stack, answer: Answer, text: str, judgement: Judgement | None) -> Answer:
        run = str(judgement.run.folder) if judgement else None
        self.steps.append({"stack": stack.spec, "result": answer, "reason": text, "run": run})
        self._progress.say(f"{stack.name} is {answer}: {text}", "bold")
        return answer

    def _judged(self, stacks: list[Stack], settings: Settings, throwaway: bool) -> Judgement:
        judgement = self._run(stacks, settings, throwaway)
        if stopped := next((fault for fault in judgement.run.faults if fault.stack is None), None):
            raise HarnessFault(f"{stopped.reason.rstrip('.')}. The steps so far are in {judgement.run.folder.parent}.")
        return judgement

    def compare_the_ends(self, bad: Stack, checked: bool) -> None:
        """Finds the symptom. `checked` is False if the user named no check."""
        settings = self._settings
        if checked and not settings.trials and not any(check.group == "bench" for check in settings.checks):
            settings = replace(settings, trials=FIRST_TRIALS)
        judgement = self._judged([self._good, bad], settings, False)
        before, after = judgement.stacks
        if not judgement.run.facts[after.name].prepared or "incomplete" in (before.verdict, after.verdict):
            raise HarnessFault(f"the two stacks could not both be run: {(after.reasons or before.reasons)[0].text}")
        if not checked and after.verdict != "broken":
            raise UsageError(f"{bad.name} is not broken, so say which check it changes, as in --only init/startup.")
        self.symptom = _symptom(before, after)
        if before.verdict == "broken" or (before.verdict in FINDINGS and not self.symptom):
            raise HarnessFault(f"{before.name} is not good: {before.reasons[0].text} Give the good stack first.")
        if not self.symptom and after.verdict == "inconclusive":
            raise HarnessFault(f"the two stacks cannot be told apart. {after.reasons[0].text} Raise --trials.")
        self._note(self._good, "good", "it is the reference", judgement)
        self._note(bad, *(("bad", self.symptom.text) if self.symptom else ("good", "nothing is worse")), judgement)
        why = self.symptom.check.why if self.symptom and self.symptom.check else after.why
        self.why = why.cause.as_json() if why else None

    def _settings_for(self, symptom: Symptom) -> Settings:
        settings, result = self._settings, symptom.check
        if not result:
            return replace(
                settings,
                checks=[c for c in settings.checks if c.name == "init/startup"] or settings.checks[:1],
                trials=1,
            )
        settings = replace(settings, checks=[check for check in settings.checks if check.name == result.check])
        if symptom.kind in ("slower", "missing"):
            return settings
        wanted = _trials_to_meet(result) if symptom.kind == "fails" else len(result.trials)
        return replace(
            settings, checks=settings.checks or self._settings.checks, trials=max(wanted, settings.trials or 0)
        )

    def _answer(self, symptom: Symptom, judgement: Judgement) -> tuple[Answer, str]:
        stack, known = judgement.stacks[-1], symptom.check
        if stack.verdict == "broken":
            built = judgement.run.facts[stack.name].prepared
            same = symptom.kind == "broken" or _fail_alike(stack.checks.get("init/startup"), known)
            return "bad" if built and same else "skipped", stack.reasons[0].text
        if not known:
            return ("skipped", stack.reasons[0].text) if stack.verdict == "incomplete" else ("good", "it starts")
        result = stack.checks.get(known.check)
        if symptom.kind == "missing" and result and result.skip_cause == "missing":
            return "bad", f"{result.check}: {result.skipped}"
        if not result or not result.trials or judgement.run.faults:
            return "skipped", (result and result.skipped) or "the check could not be run"
        told = f"{result.check}: {rates.tally(result.trials)}"
        if symptom.kind == "missing":
            return "good", told
        if symptom.kind == "fails":
            return "bad" if result.failed else "good", told
        if result.change == "worse":
            return "bad", stack.reasons[0].text
        if symptom.kind == "fails more often":
            return "skipped" if result.change == "inconclusive" else "good", told
        # Noise may leave the threshold open, and still rule out a slowdown like the bad stack's.
        if not known.slower:  # the bad stack's NCCL fell back to sockets
            return "good", "its NCCL does not fall back to sockets"
        worst = max(known.slower, key=lambda each: each.shift.estimate)
        alike = [each for each in result.comparisons if (each.series, each.sizes) == (worst.series, worst.sizes)]
        if alike and alike[0].shift.high < worst.shift.estimate and not alike[0].looks_worse:
            return "good", f"{result.check} is not as slow as on the bad stack"
        return "skipped", f"{result.check} is too noisy to tell"

    def __call__(self, stack: Stack) -> Answer:
        assert self.symptom
        beside = [] if self.symptom.kind in ("broken", "missing", "fails") else [self._good]
        try:
            judgement = self._judged([*beside, stack], self._settings_for(self.symptom), True)
        except UsageError as error:  # no such build, no Python for it, or no room
            return self._note(stack, "skipped", str(error), None)
        return self._note(stack, *self._answer(self.symptom, judgement), judgement)
