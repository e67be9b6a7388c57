"""Findings that the team knows of and has accepted. They stay visible, and stop failing the gate."""

from collections.abc import Sequence
from datetime import date
from fnmatch import fnmatchcase

from stackproof.judge.enums import Verdict
from stackproof.store import Acceptance, StackEntry

# Whoever accepted a hang has not accepted wrong data, or a stack that does not start.
DEFAULT_VERDICTS = (Verdict.HANGS, Verdict.REGRESSES)


def _matches(pattern: str | None, *texts: str) -> bool:
    return pattern is None or any(text == pattern or fnmatchcase(text, pattern) for text in texts)


def covering(
    rules: Sequence[Acceptance], entry: StackEntry, check: str, verdict: str, cause: str | None
) -> list[Acceptance]:
    """The rules that match a finding, whether or not they have expired."""

    def fits(rule: Acceptance) -> bool:
        verdicts = (rule.verdict,) if rule.verdict else DEFAULT_VERDICTS
        return (
            verdict in verdicts
            and rule.cause in (None, cause)
            and _matches(rule.check, check)
            and _matches(rule.stack, entry.name, entry.spec)
        )

    return [rule for rule in rules if fits(rule)]


def expired(rule: Acceptance, today: date) -> bool:
    return bool(rule.expires and rule.expires < today)
