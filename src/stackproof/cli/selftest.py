"""`stackproof selftest`."""

from typing import Annotated

import typer

from stackproof.options.commands import SelftestOptions

_STACK = "As for `matrix`. Default: a python3 on PATH that has torch, or else the default matrix's last stack."


def selftest(
    *, stack: Annotated[str | None, typer.Argument(metavar="[STACK]", help=_STACK)] = None, options: SelftestOptions
) -> None:
    """Test stackproof itself on this host's GPUs, and keep the output in one redacted archive."""
    from stackproof.app import selftest as app

    raise typer.Exit(0 if app.run(stack, options) else 1)
