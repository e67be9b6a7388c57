"""`stackproof status`."""

import json
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from stackproof.cli.options import AsJson
from stackproof.options.commands import ResultsOptions
from stackproof.system import units

if TYPE_CHECKING:
    from stackproof.app.status import StackStatus, Status

REASONS_SHOWN = 4
_WHICH = typer.Argument(metavar="[RUN]", help="An id or a folder. Default: the one that is going, or the latest.")


def _how_far(found: "Status") -> Iterator[str]:
    run = f"Run {found.run} ({found.kind})"
    took = units.show_seconds(found.elapsed_s)
    if found.state == "ended":
        yield f"{run} ended after {took}." if found.elapsed_s else f"{run} has ended."
        return
    if found.state == "running":
        yield f"{run} began {took} ago, and last wrote {units.show_seconds(found.quiet_s or 0)} ago."
    else:
        yield f"{run} was stopped after {took}, and did not end."
    if found.trials_foreseen:
        line = f"{found.trials_done} of the {found.trials_foreseen} trials that it planned are done."
        yield f"{line} It expected about {units.show_seconds(found.expected_s)} for all." if found.expected_s else line
    elif found.kind == "matrix" and found.state == "running":
        yield "It is still building and starting the stacks."


def _of_stack(stack: "StackStatus", found: "Status") -> Iterator[str]:
    from stackproof.report.phrases import counted

    if stack.stage == "started":
        done = f"{counted(stack.trials, 'trial')} in {stack.checks_begun} of {counted(stack.checks, 'check')}."
        if found.kind in ("watch", "attach"):
            done = "the job is being watched." if found.state == "running" and not stack.trials else "the job was seen."
        so_far = "" if found.state == "ended" else " so far"
        nothing = "" if stack.findings or stack.doubts else f" No finding{so_far}."
        yield f"{stack.name}: {done}{nothing}"
    else:
        yield f"{stack.name}: {stack.stage}."
    reasons = [*stack.findings, *stack.doubts]
    yield from (f"  {text}" for text in reasons[:REASONS_SHOWN])
    if len(reasons) > REASONS_SHOWN:
        yield f"  And {len(reasons) - REASONS_SHOWN} more."


def status(*, run: Annotated[str | None, _WHICH] = None, options: ResultsOptions, as_json: AsJson = False) -> None:
    """Show how far a run is and what it has found. It only reads."""
    from rich.console import Console

    from stackproof.app import status as app
    from stackproof.system.progress import plain

    found = app.status(run, options)
    if as_json:
        print(json.dumps({"schema": 1, **found.model_dump(mode="json")}, indent=1))
        return
    lines = [*_how_far(found), ""]
    for stack in found.stacks:
        lines += _of_stack(stack, found)
    if found.state == "stopped" and found.kind == "matrix":
        lines += ["", f"To finish it: stackproof matrix --resume {shlex.quote(found.path)}"]
    else:
        lines += ["", f"For its report: stackproof report {shlex.quote(found.path)}"]
    Console(highlight=False, soft_wrap=True).print(plain("\n".join(lines)))
