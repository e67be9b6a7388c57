"""The verdict on each stack, and the exit code of the run."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date

from stackproof.diagnose import nodes
from stackproof.judge import acceptance, launches, rates, why
from stackproof.judge.checks import CheckResult, describe, judge_check
from stackproof.judge.compare import Comparison
from stackproof.judge.why import Why
from stackproof.settings import ESSENTIAL
from stackproof.store import Acceptance, Run, StackEntry

VERDICTS = ("broken", "wrong", "hangs", "regresses", "incomplete", "inconclusive", "pass")
FINDINGS = VERDICTS[:4]
BY_SEVERITY = {1: "regresses", 2: "hangs", 3: "wrong"}


@dataclass
class Reason:
    verdict: str
    text: str
    comparative: bool = False  # it rests on a comparison, which decides nothing in a rehearsal
    check: str | None = None
    accepted: Acceptance | None = None


@dataclass(eq=False)
class StackResult:
    entry: StackEntry
    baseline: bool
    checks: dict[str, CheckResult]
    reasons: list[Reason]
    broken_why: Why | None = None

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def verdict(self) -> str:
        return self.reasons[0].verdict if self.reasons else "pass"

    @property
    def accepted(self) -> bool:
        """It has findings, and all are accepted."""
        return self.verdict in FINDINGS and all(r.accepted for r in self.reasons if r.verdict in FINDINGS)

    @property
    def known_hazards(self) -> list[CheckResult]:
        hazards = [check for check in self.checks.values() if check.hazard and check.change != "worse"]
        return [check for check in hazards if check.hazardous]

    @property
    def findings(self) -> list[CheckResult]:
        """The checks behind a bad verdict, the worst first."""
        found = [c for c in self.checks.values() if c.why and (c.change == "worse" or not c.hazard)]
        return sorted(
            found, key=lambda c: (c.acquitted, bool(c.accepted), -rates.SEVERITY[c.worst], c.check != "init/startup")
        )

    @property
    def why(self) -> Why | None:
        return self.broken_why or next((check.why for check in self.findings), None)

    @property
    def skipped(self) -> list[CheckResult]:
        return [check for check in self.checks.values() if check.skipped]


@dataclass
class Judgement:
    run: Run
    stacks: list[StackResult]
    comparisons: list[Comparison]
    notes: list[str]
    bad_nodes: dict[str, str]

    @property
    def gpu_tested(self) -> bool:
        """NCCL ran between two ranks or more."""
        trials = [trial for trials in self.run.trials.values() for trial in trials]
        if self.run.manifest.source == "watch":
            trials = [trial for trial in trials if trial.evidence.get("used_nccl")]
        return self.run.manifest.device == "cuda" and any(t.ranks > 1 and (t.outcome == "ok" or t.rows) for t in trials)

    def gates(self, stack: StackResult, reason: Reason) -> bool:
        """Whether this reason alone makes the exit code other than 0."""
        manifest = self.run.manifest
        if stack.entry.control or reason.verdict == "incomplete":
            return not stack.entry.control
        if stack.baseline and any(not (other.baseline or other.entry.control) for other in self.stacks):
            return False
        excused = reason.accepted or (manifest.rehearsal and reason.comparative)
        return not excused and (reason.verdict in FINDINGS or manifest.strict)

    @property
    def exit_code(self) -> int:
        if not self.run.end or any(fault.stack is None for fault in self.run.faults):
            return 3
        gating = {reason.verdict for stack in self.stacks for reason in stack.reasons if self.gates(stack, reason)}
        return 1 if gating & set(FINDINGS) or self.bad_nodes else 3 if "incomplete" in gating else int(bool(gating))


def _findings(run: Run, result: CheckResult) -> Iterator[Reason]:
    what = f"{result.check}: {rates.tally(result.trials)}"
    if result.hazard and result.change == "worse":
        theirs = rates.tally(run.of(run.baseline_of(result.stack), result.check))
        yield Reason(BY_SEVERITY[result.severity], f"{what}, against {theirs} on the baseline.", comparative=True)
    elif not result.hazard and result.example:
        told = result.blame.text or result.example.message
        text = what + (f", in {result.phase}" if result.phase else "") + (f": {told}" if told else "")
        yield Reason(BY_SEVERITY[rates.SEVERITY[result.worst]], text.rstrip(".") + ".")
    if result.fallback:
        yield Reason("regresses", result.fallback, comparative=True)
    for each in result.slower:
        yield Reason("regresses", describe(each), comparative=True)


def _gaps(run: Run, name: str, checks: dict[str, CheckResult]) -> Iterator[Reason]:
    """What was not finished."""
    for fault in run.faults:
        if fault.stack in (None, name):
            yield Reason("incomplete", fault.reason[0].upper() + fault.reason[1:].rstrip(".") + ".")
    if not run.end:
        yield Reason("incomplete", "The run has not ended: it was killed, or is still going.")
    elif not any(fault.stack in (None, name) for fault in run.faults):
        nothing_ran = not any(result.trials for result in checks.values())
        for result in checks.values():
            if result.skipped and (nothing_ran or (result.check in ESSENTIAL and run.manifest.source == "matrix")):
                yield Reason("incomplete", f"{result.check} was skipped: {result.skipped}.")


def _why_unsettled(run: Run, comparison: Comparison) -> str:
    if comparison.suspect and not comparison.retested:
        return "What looks slower was not rerun to confirm it"
    launched = min(len(comparison.before), len(comparison.after))
    if launched == 1 and run.manifest.source == "import":
        return "One log per side cannot show significance"
    return "Too few launches to tell" if math.isinf(comparison.shift.high) else "Too noisy to tell"


def _doubts(run: Run, name: str, checks: dict[str, CheckResult]) -> Iterator[Reason]:
    """What was run and still cannot be called a pass."""
    manifest = run.manifest
    baseline = run.baseline_of(name)
    if manifest.shared_gpu:
        yield Reason("inconclusive", "Its ranks shared a GPU over sockets, so no timing is judged.")
    if manifest.source == "import":
        trials = [trial for result in checks.values() for trial in result.trials]
        if any(trial.ranks < 2 for trial in trials):
            yield Reason("inconclusive", "It ran on one rank, so NCCL moved no data.")
        if not any(t.samples or any(row["wrong"] is not None for row in t.rows) for t in trials):
            yield Reason("inconclusive", "nccl-tests did not check the values in this log.")
    if name == baseline or manifest.source == "watch":
        return
    ran = [check for check, result in checks.items() if result.trials and check != launches.REFERENCE]
    usable = {c for c in ran if any(t.outcome == "ok" or c.startswith("hazard/") for t in run.of(baseline, c))}
    lacking = [c for c in ran if c not in usable and (c in ESSENTIAL or not usable)]
    if lacking:
        yield Reason("inconclusive", f"The baseline has no usable result for {lacking[0]} to compare with.", True)
        return
    unmatched = [c for c in ESSENTIAL if c in usable and not checks[c].comparisons and not checks[c].failed]
    if unmatched and not manifest.shared_gpu:
        yield Reason("inconclusive", f"{unmatched[0]} has no timing in common with the baseline.", True)
    unsettled = [each for result in checks.values() for each in result.comparisons if each.open]
    if unsettled:
        worst = max(unsettled, key=lambda each: (each.looks_worse, each.shift.estimate))
        why = _why_unsettled(run, worst)
        count = f"{len(unsettled)} comparison{'s' * (len(unsettled) > 1)}"
        text = f"{why}: a {manifest.threshold * 100:g}% slowdown is not ruled out in {count}."
        yield Reason("inconclusive", f"{text} The nearest to one: {describe(worst)}", True)


def _distrust(run: Run, comparisons: Sequence[Comparison]) -> list[str]:
    """Where the baseline differs from itself, this host cannot tell stacks apart."""
    controls = {entry.name for entry in run.manifest.stacks if entry.control}
    shaky = {each.series.check for each in comparisons if each.stack in controls and each.change in ("worse", "better")}
    for each in comparisons:
        if each.series.check in shaky and each.stack not in controls and each.change in ("worse", "better"):
            each.change, each.open = "inconclusive", True
    return [
        f"The control differs from the baseline in {check}, so no change in its time counts." for check in sorted(shaky)
    ]


def _acquit(run: Run, stacks: Sequence[StackResult]) -> dict[str, str]:
    """What a bad node does is not held against a stack. Returns the bad nodes."""
    everywhere = {name: text for stack in stacks for name, text in nodes.blamed(run, stack.name, nodes.SURVEY).items()}
    bad = dict(everywhere)
    for stack in stacks:
        for reason in (reason for reason in stack.reasons if reason.check and reason.verdict in FINDINGS):
            result = stack.checks[reason.check or ""]
            result.bad_nodes = result.bad_nodes or (everywhere if reason.comparative else {})
            bad |= result.bad_nodes
            # If another stack copes with that node, the two together are at fault, and the finding stands.
            others = [run.of(other.name, result.check) for other in stacks if other is not stack]
            copes = any(trials and all(trial.outcome == "ok" for trial in trials) for trials in others)
            if result.bad_nodes and not (copes and not everywhere):
                reason.verdict, result.acquitted = "inconclusive", True
                reason.text = f"Node {', '.join(result.bad_nodes)} is at fault, and not the stack. {reason.text}"
        if everywhere and not stack.baseline:
            text = f"Node {', '.join(everywhere)} spoils the results across nodes. Run again without it."
            stack.reasons.insert(0, Reason("inconclusive", text))
        stack.reasons.sort(key=lambda reason: VERDICTS.index(reason.verdict))
    return bad


def _explain(run: Run, stacks: Sequence[StackResult]) -> None:
    results = [result for stack in stacks for result in stack.checks.values()]
    slower = [result for result in results if result.slower]
    for result in results:
        result.why = why.of_check(run, result, [other.stack for other in slower if other.check == result.check])
    for stack in stacks:
        if stack.verdict == "broken":
            stack.broken_why = why.of_broken(run, stack.entry, stack.checks.get("init/startup"))


def _accept(run: Run, stacks: Sequence[StackResult], today: date) -> list[str]:
    """Mark the accepted findings. Returns notes on the rules that have expired or that match nothing."""
    rules, used = run.manifest.accepted, []
    for stack in stacks:
        for reason in (reason for reason in stack.reasons if reason.verdict in FINDINGS):
            result = stack.checks.get(reason.check or "")
            found = result.why if result else stack.why
            covering = acceptance.covering(
                rules, stack.entry, reason.check or "", reason.verdict, found.cause.id if found else None
            )
            reason.accepted = next((rule for rule in covering if not acceptance.expired(rule, today)), None)
            used += covering
        for result in stack.checks.values():
            own = [reason.accepted for reason in stack.reasons if reason.check == result.check]
            result.accepted = own[0] if own and all(own) else None
    lapsed = [f"An acceptance expired on {r.expires}: {r.reason}" for r in rules if acceptance.expired(r, today)]
    return lapsed + [f"An acceptance matches no finding of this run: {r.reason}" for r in rules if r not in used]


def judge(run: Run, today: date | None = None) -> Judgement:
    """Acceptances expire by the day of the run, unless `today` is given."""
    comparisons = launches.comparisons(run)
    compared: dict[tuple[str, str], list[Comparison]] = defaultdict(list)
    for each in comparisons:
        compared[each.stack, each.series.check].append(each)
    notes = run.notes + _distrust(run, comparisons)
    # A first start that failed is recorded under init/startup, whether or not that was selected.
    names = list(dict.fromkeys([*run.manifest.checks, *(check for _, check in run.trials)]))
    stacks = []
    for entry in run.manifest.stacks:
        own = [check for check in names if check in run.manifest.checks or run.of(entry.name, check)]
        checks = {check: judge_check(run, entry.name, check, compared[entry.name, check]) for check in own}
        if broken := run.facts[entry.name].broken:
            reasons = [Reason("broken", broken)]
        else:
            reasons = [replace(r, check=check) for check, result in checks.items() for r in _findings(run, result)]
            reasons += [*_gaps(run, entry.name, checks), *_doubts(run, entry.name, checks)]
        reasons.sort(key=lambda reason: VERDICTS.index(reason.verdict))
        stacks.append(StackResult(entry, run.baseline_of(entry.name) == entry.name, checks, reasons))
    bad_nodes = _acquit(run, stacks)
    _explain(run, stacks)
    if run.manifest.accepted:
        notes += _accept(run, stacks, today or date.fromisoformat(run.manifest.started[:10]))
    return Judgement(run, stacks, comparisons, notes, bad_nodes)
