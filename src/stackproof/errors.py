"""The failures that get a message and no traceback."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad input. The message names the cause and the fix."""


class BadWorkload(UsageError):
    """Bad input that shows only once a run has begun. The run stores `what`, since `fix` may quote the job."""

    def __init__(self, what: str, fix: str) -> None:
        super().__init__(f"{what} {fix}")
        self.what = what


class BrokenStack(Exception):
    """One stack cannot be built, imported or started. The others go on."""


class HarnessFault(Exception):
    """stackproof itself could not finish something, which says nothing about the stack."""


class Halted(Exception):
    """Nothing more can run: a GPU, a node, the engine or the disk has failed. The run can be resumed."""


def suggest(word: str, choices: Iterable[str], otherwise: str | None = None) -> str:
    """The likely intent behind a misspelt word, or else the choices."""
    known = list(choices)
    close = difflib.get_close_matches(word.lower()[:200], known, n=1)
    close = close or [choice for choice in known if word and choice.startswith(word.lower())]
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known)}." if otherwise is None else otherwise
