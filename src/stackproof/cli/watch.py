"""`stackproof watch`."""

import sys
from typing import Annotated

import typer

from stackproof.cli.options import AsJson
from stackproof.errors import UsageError
from stackproof.options.commands import WatchOptions


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Split the words into stacks and command. click drops the `--` between them, so it is looked up again."""
    count = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    if not count:
        raise UsageError(
            "There is no command. Put it after --, as in `stackproof watch ngc:25.06 -- python train.py`. "
            "nox takes the first -- for itself, so there write `nox -s watch -- -- python train.py`."
        )
    return words[:-count], words[-count:]


def watch(
    *,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[STACK]... -- COMMAND",
            help="The command runs once in each stack, or with no stack in the current environment.",
        ),
    ] = None,
    options: WatchOptions,
    as_json: AsJson = False,
) -> None:
    """Run your own job, unedited, under the watcher."""
    from stackproof.app import watch as app
    from stackproof.cli.ending import finish

    stacks, command = _split(words or [])
    finish(app.run(stacks, command, options), as_json)
