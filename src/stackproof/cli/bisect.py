"""`stackproof bisect`."""

from pathlib import Path
from typing import Annotated

import typer

from stackproof.cli.options import AsJson, DryRun
from stackproof.options.commands import BisectOptions


def bisect(
    good: Annotated[str, typer.Argument(metavar="GOOD", help="A stack on which the check is fine.")],
    bad: Annotated[
        str,
        typer.Argument(
            metavar="BAD", help="A stack on which the check fails or is slower. It may be the older of the two."
        ),
    ],
    options: BisectOptions,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Find the component, and then the release, that changed a check. Exits 1 when BAD is bad."""
    from rich.console import Console

    from stackproof.app import bisect as app
    from stackproof.cli.dry_run import show
    from stackproof.report.render import terminal
    from stackproof.system.progress import plain

    if dry_run:
        show(app.dry_run(good, bad, options), as_json)
        return
    result = app.run(good, bad, options)
    lines = ["", *(f"  {step.result:<8}{step.stack}" for step in result.steps), "", result.conclusion]
    if result.diagnosis and result.diagnosis.confidence:
        lines += terminal.cause_lines(result.diagnosis)
    lines.append(f"The steps are in {options.results / Path(result.path).name}.")
    Console(stderr=as_json, highlight=False).print(plain("\n".join(lines)), soft_wrap=True)
    if as_json:
        print(result.to_json(), end="")
    raise typer.Exit(1 if result.symptom else 0)
