"""Findings that the team knows of and has accepted. They stay visible, and stop failing the gate."""

from collections.abc import Sequence
from datetime import date
from fnmatch import fnmatchcase

from stackproof.store import Acceptance, StackEntry


def _matches(pattern: str | None, *texts: str) -> bool:
    return pattern is None or any(text == pattern or fnmatchcase(text, pattern) for text in texts)


def covering(
    rules: Sequence[Acceptance], entry: StackEntry, check: str, verdict: str, cause: str | None
) -> list[Acceptance]:
    def fits(rule: Acceptance) -> bool:
        # Whoever accepted a hang has not accepted wrong data, or a stack that does not start.
        kind = rule.verdict == verdict if rule.verdict else verdict in ("hangs", "regresses")
        return kind and rule.cause in (None, cause) and _matches(rule.check, check)

    return [rule for rule in rules if fits(rule) and _matches(rule.stack, entry.name, entry.spec)]


def expired(rule: Acceptance, today: date) -> bool:
    return bool(rule.expires and rule.expires < today)


def describe(rule: Acceptance) -> str:
    return f"Accepted{f' until {rule.expires}' if rule.expires else ''}: {rule.reason}"
