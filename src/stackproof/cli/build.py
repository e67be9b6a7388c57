"""`stackproof build`."""

import typer

from stackproof.cli.options import AsJson, DryRun, Stacks
from stackproof.options.commands import BuildOptions


def build(*, stacks: Stacks = None, options: BuildOptions, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Only build the stacks, and check that each imports torch. It can make images that run by themselves."""
    from stackproof.app import build as app
    from stackproof.cli.dry_run import show

    if dry_run:
        show(app.dry_run(stacks or [], options), as_json)
        return
    result = app.run(stacks or [], options)
    if as_json:
        print(result.to_json(), end="")
    raise typer.Exit(1 if any(stack.broken for stack in result.stacks) else 0)
