"""The verdict on each stack, and the exit code of the run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from stackproof.diagnose import nodes
from stackproof.judge import acceptance, explanation, launches, rates, reasons
from stackproof.judge.checks import CheckResult, judge_check
from stackproof.judge.compare import Comparison
from stackproof.judge.explanation import Explanation
from stackproof.judge.reasons import Reason
from stackproof.store import Run, StackEntry

VERDICTS = ("broken", "wrong", "hangs", "regresses", "incomplete", "inconclusive", "pass")
FINDINGS = VERDICTS[:4]


@dataclass(eq=False)
class StackResult:
    entry: StackEntry
    baseline: bool
    checks: dict[str, CheckResult]
    reasons: list[Reason]
    broken_why: Explanation | None = None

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
            found,
            key=lambda c: (c.acquitted, bool(c.accepted), -rates.SEVERITY.get(c.worst, 0), c.check != "init/startup"),
        )

    @property
    def why(self) -> Explanation | None:
        return self.broken_why or next((check.why for check in self.findings), None)

    @property
    def rejected(self) -> bool:
        return self.verdict in FINDINGS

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
        if stack.entry.control:
            return False
        if reason.verdict == "incomplete":
            # A stack that stopped for its own hangs has its verdict, unless those were accepted.
            return not (reason.after_hang and stack.verdict in FINDINGS and not stack.accepted)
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


def _distrust(run: Run, comparisons: Sequence[Comparison]) -> list[str]:
    """Where the baseline differs from itself, this host cannot tell stacks apart."""
    controls = {entry.name for entry in run.manifest.stacks if entry.control}
    shaky = {each.series.check for each in comparisons if each.stack in controls and each.change in ("worse", "better")}
    for each in comparisons:
        if each.series.check in shaky and each.stack not in controls and each.change in ("worse", "better"):
            each.looks_worse = each.change == "worse"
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
    return bad


def _explain(run: Run, stacks: Sequence[StackResult]) -> None:
    results = [result for stack in stacks for result in stack.checks.values()]
    slower = [result for result in results if result.slower]
    for result in results:
        result.why = explanation.of_check(run, result, [other.stack for other in slower if other.check == result.check])
    for stack in stacks:
        if stack.verdict == "broken":
            stack.broken_why = explanation.of_broken(run, stack.entry, stack.checks.get("init/startup"))


def _accept(run: Run, stacks: Sequence[StackResult], today: date) -> list[str]:
    """Mark the accepted findings. Returns notes on the rules that have expired or that match nothing."""
    rules, used = run.manifest.accepted, []
    for stack in stacks:
        for reason in (reason for reason in stack.reasons if reason.verdict in FINDINGS):
            result = stack.checks.get(reason.check or "")
            found = result.why if result else stack.why
            cause = found.cause.id if found else None
            if reason.earlier:
                cause = reason.earlier.cause
            covering = acceptance.covering(rules, stack.entry, reason.check or "", reason.verdict, cause)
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
            against = [Reason("broken", broken)]
        else:
            against = [reason for result in checks.values() for reason in reasons.findings(run, result)]
            against += [*reasons.gaps(run, entry.name, checks), *reasons.doubts(run, entry.name, checks)]
        stacks.append(StackResult(entry, run.baseline_of(entry.name) == entry.name, checks, against))
    bad_nodes = _acquit(run, stacks)
    for stack in stacks:
        stack.reasons += list(reasons.from_own_run(run, stack.name, stack.reasons))
        stack.reasons.sort(key=lambda reason: VERDICTS.index(reason.verdict))
    _explain(run, stacks)
    if run.manifest.accepted:
        notes += _accept(run, stacks, today or date.fromisoformat(run.manifest.started[:10]))
    return Judgement(run, stacks, comparisons, notes, bad_nodes)
