"""The words for what one check showed on one stack."""

from stackproof.judge import traits
from stackproof.judge.checks import CheckResult
from stackproof.judge.compare import Comparison
from stackproof.judge.enums import Change, SizeRange
from stackproof.report import phrases
from stackproof.report.summary import Tone
from stackproof.report.words import comparisons, memory, tallies
from stackproof.store import Rollback
from stackproof.system import units
from stackproof_suites.protocol import Outcome, Phase

MOST_RISES = 8


def known_defect(result: CheckResult) -> str | None:
    """Name the defect that explains the failures, as in "a known defect of torch 2.9.1, mended in 2.10.0"."""
    if not result.defect:
        return None
    mended = f"mended in {result.defect.mended_in}" if result.defect.mended_in else "not mended yet"
    return f"a known defect of torch {result.torch.partition('+')[0]}, {mended}"


def skip_reason(result: CheckResult) -> str | None:
    """Say why a check has no trials."""
    if not result.skipped:
        return None
    if result.skip:
        return result.skip.reason
    return "the stack is broken" if result.stack_broken else "not run"


def failed_parts(result: CheckResult) -> str:
    """Say how the first of a check's failed parts fails, and name the others."""
    first, *others = result.failed_parts
    text = first.text.rstrip(".")
    return f"{text}. These fail too: {phrases.listed([part.name for part in others])}" if others else text


def failure_rate(result: CheckResult) -> str | None:
    return tallies.describe(result.failed, len(result.trials)) if result.trials else None


def failure(result: CheckResult) -> str | None:
    """Say how often a check failed, and when its worst outcome first came."""
    trial = result.example
    if not trial:
        return None
    when = []
    if trial.phase and trial.phase is not Phase.WORK:  # "work" names no place
        when.append(f"in {trial.phase}")
    if trial.failed_after_s is not None:
        when.append(f"after {units.show_seconds(trial.failed_after_s)}")
    text = f"Not ok in {failure_rate(result)}."
    outcome = "wrong result" if trial.outcome is Outcome.WRONG else trial.outcome
    return f"{text} The first {outcome} came {', '.join(when)}." if when else text


def shortfalls(result: CheckResult) -> list[str]:
    """Say how a check falls short of the baseline, other than by failing or by being slower."""
    sentences = []
    if result.gaps.lost:
        sentences.append(f"On the baseline it runs with these, and here without: {', '.join(result.gaps.lost)}.")
    if result.lost:
        sentences.append(f"The baseline runs it, but this stack has {skip_reason(result)}.")
    if result.fallback:
        sentences.append(result.fallback)
    return sentences + [f"The {memory.rise(use)}." for use in result.heavier[:MOST_RISES]]


def _is_worse(result: CheckResult) -> bool:
    return result.change is Change.WORSE or bool(result.failed and not result.hazard)


def _is_unsettled(result: CheckResult) -> bool:
    return bool(result.doubts or result.gaps.unseen) or any(comparison.open for comparison in result.comparisons)


def tone(result: CheckResult) -> Tone:
    if result.gaps.not_run:
        return "accepted" if result.accepted else "doubt"
    if result.skipped and not result.lost:
        return "skipped"
    if result.hardware_at_fault or result.looks_worse or result.looks_heavier:
        return "doubt"
    if result.shared and not (result.slower or result.heavier):
        return "known"
    if _is_worse(result):
        return "accepted" if result.accepted else "bad"
    if result.hazardous:
        return "known"
    if _is_unsettled(result):
        return "doubt"
    return "plain" if result.hazard else "good"


def leading_comparison(result: CheckResult) -> Comparison | None:
    """Return the comparison that stands for a benchmark or a workload: the worst of those that decide its verdict."""
    if result.failed or result.fallback or result.traits.plain_start or not traits.is_time_critical(result.traits):
        return None
    deciding = [comparison for comparison in result.comparisons if comparison.primary or comparison.suspect]
    if result.slower:
        candidates = result.slower
    elif result.change is Change.BETTER:
        candidates = [comparison for comparison in deciding if comparison.change is Change.BETTER] or deciding
    else:
        candidates = deciding
    ranges = [comparison for comparison in result.comparisons if comparison.range is not SizeRange.ONE_SIZE]
    return max(candidates or ranges, key=lambda comparison: comparison.shift.estimate, default=None)


def _without_a_failure(result: CheckResult) -> str | None:
    """Return the few words for a check whose trials were all ok, if there is more to say than their count."""
    if result.gaps.lost:
        return "partly missing"
    if (result.doubts or result.gaps.unseen) and not result.slower:
        return "not judged"
    if leading := leading_comparison(result):
        return comparisons.factor(leading)
    if result.slower:
        return "slower"
    if result.heavier:
        return "takes more"
    if result.change is Change.BASELINE and traits.is_benchmark(result.traits):
        return "ok"
    return None


def in_short(result: CheckResult) -> str:
    """Say in a few words how a check went."""
    if result.lost:
        return "missing"
    if result.skipped:
        return "skipped"
    if not result.failed and (words := _without_a_failure(result)):
        return words
    return "over sockets" if result.fallback else tallies.tally(result.trials)


def qualifier(result: CheckResult) -> str | None:
    """Return what may follow `in_short`, where that alone does not show how the check compares with the baseline."""
    if result.change is Change.BETTER:
        return "better"
    if result.defect:
        return "a known defect"
    if result.change is Change.WORSE and result.hazard:
        return "worse"
    return "looks worse" if result.looks_worse or result.looks_heavier else None


def hint(result: CheckResult) -> str:
    """Spell out `in_short`."""
    if leading := leading_comparison(result):
        return f"{comparisons.ratio(leading)}, {comparisons.where(leading)}"
    return skip_reason(result) or tallies.tally(result.trials)


def rollback(tried: Rollback) -> str:
    """Say whether a job could go back to the baseline with what it has saved since."""
    if not tried.problem:
        return f"Rolling back is possible: the baseline reads what this stack wrote in {tried.check}."
    problem = tried.problem.splitlines()[0].rstrip(".")
    return f"Rolling back is at risk: the baseline cannot read what this stack wrote in {tried.check} ({problem})."
