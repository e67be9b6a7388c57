"""The order in which the page gives its stacks and its findings, and which of them it gives in full."""

from collections.abc import Sequence
from typing import NamedTuple

from stackproof.judge.checks import CheckResult
from stackproof.judge.enums import VERDICTS, Verdict
from stackproof.judge.reasons import Reason
from stackproof.judge.verdicts import StackResult

FEW_STACKS = 5  # beyond these, the grid has signs for words, and the table and the findings fold what is alike
FULL_PER_STACK = 3
OPEN_FINDINGS = 4


class Finding(NamedTuple):
    stack: StackResult
    verdict: Verdict
    result: CheckResult | None  # None for a stack that broke before any check
    open: bool = False


def _of_stack(stack: StackResult) -> list[Finding]:
    if not stack.failing_checks:
        return [Finding(stack, stack.verdict, None)] if stack.explanation else []
    verdicts = {reason.check: reason.verdict for reason in reversed(stack.reasons)}
    return [Finding(stack, verdicts.get(result.check, stack.verdict), result) for result in stack.failing_checks]


def worst_first(stacks: Sequence[StackResult]) -> list[Finding]:
    """Of all stacks. The first few are open, but not one that is like an earlier one."""

    def weight(finding: Finding) -> tuple[bool, int]:
        return bool(finding.result and finding.result.accepted), VERDICTS.index(finding.verdict)

    found = []
    opened: set[object] = set()
    for finding in sorted((each for stack in stacks for each in _of_stack(stack)), key=weight):
        explanation = finding.result.explanation if finding.result else finding.stack.explanation
        kind = (finding.verdict, explanation.cause.id if explanation else None, finding.result and finding.result.phase)
        is_open = kind not in opened and len(opened) < OPEN_FINDINGS
        if is_open:
            opened.add(kind)
        found.append(finding._replace(open=is_open))
    return found


def doubts(stack: StackResult) -> list[Reason]:
    """What is unfinished or in doubt about a stack."""
    explained = {result.check for result in stack.failing_checks}
    return [each for each in stack.reasons if not (each.is_finding or each.check in explained)]


def in_full(stacks: Sequence[StackResult]) -> set[tuple[str, str]]:
    """The checks whose stacks and logs are on the page, which must stay small enough to mail."""
    chosen = []
    for place, stack in enumerate(stacks):
        first_of_kind: dict[object, CheckResult] = {}
        for result in stack.failing_checks:
            first_of_kind.setdefault((result.worst, result.phase, result.blame.kind), result)
        chosen += list(first_of_kind.values())[:FULL_PER_STACK]
        if len(stacks) <= FEW_STACKS or place == 0:
            chosen += [*stack.shared_faults[:FULL_PER_STACK], *stack.known_hazards]
    return {(result.stack, result.check) for result in chosen}


def leading(stacks: Sequence[StackResult], chosen: str | None) -> list[StackResult]:
    """The rows of the table that are never folded. Of many stacks, the first with each verdict stands for the rest."""
    if len(stacks) <= 2 * FEW_STACKS:
        return list(stacks)
    first_with = {stack.verdict: stack for stack in reversed(stacks[1:]) if stack.reasons}
    worst = [first_with[verdict] for verdict in VERDICTS if verdict in first_with]
    return list(dict.fromkeys([stacks[0], *(stack for stack in stacks if stack.name == chosen), *worst]))
