"""`stackproof doctor`."""

import json

import typer

from stackproof.cli.options import AsJson, Stacks
from stackproof.options.commands import DoctorOptions


def doctor(*, stacks: Stacks = None, options: DoctorOptions, as_json: AsJson = False) -> None:
    """Check this host, and these stacks against it. It changes nothing, and exits 1 on a failure."""
    from rich.console import Console

    from stackproof.app import doctor as app
    from stackproof.report.render import terminal

    lines = app.run(stacks or [], options)
    terminal.print_doctor(Console(stderr=as_json, highlight=False), lines)
    if as_json:
        print(json.dumps({"schema": 1, "checks": [line.model_dump(mode="json") for line in lines]}, indent=1))
    raise typer.Exit(1 if any(line.status == "failure" for line in lines) else 0)
