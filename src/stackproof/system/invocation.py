"""How the user calls stackproof, so that a command which is offered to them works as it is printed."""

import os
import shlex
import sys
from collections.abc import Sequence


def through_nox() -> bool:
    """Tell whether this command was started by the nox session of its name. Its user may have no `stackproof`."""
    return sys.argv[1:2] == [os.environ.get("NOX_CURRENT_SESSION")]


def spelt(command: str, arguments: Sequence[str], nox: bool) -> str:
    return shlex.join(["nox", "-s", command, "--", *arguments] if nox else ["stackproof", command, *arguments])


def as_called(command: str, *arguments: str) -> str:
    """Spell a command in the way in which this one was started."""
    return spelt(command, arguments, through_nox())
