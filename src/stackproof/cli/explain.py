"""`stackproof explain`."""

import json
import sys
from typing import Annotated

import typer

from stackproof.cli.options import AsJson
from stackproof.errors import UsageError

NOTHING_FOUND = (
    "No known cause shows in these {read}, which does not prove the job healthy: most hangs print nothing. "
    "Run it again with NCCL_DEBUG=INFO, or under `stackproof watch`."
)


def explain(
    logs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[LOG]...", help="One job's logs, dumps, folders or archives. Default: stdin."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Name the cause in the logs of any job. Exits 1 if it finds one."""
    from rich.console import Console

    from stackproof.app.explain import read_logs
    from stackproof.diagnose import written
    from stackproof.report.render import terminal
    from stackproof.report.summary import Cause
    from stackproof.store import masking
    from stackproof.system.progress import Progress, plain
    from stackproof.system.redact import Redactor

    if not logs and sys.stdin.isatty():
        raise UsageError("There is nothing to read. Name a log file, or pipe a job's output in.")
    intake = read_logs(logs or ["-"], Progress().say)
    blame, diagnoses = written.explain(intake.reader, intake.dumps)
    redactor = Redactor()
    causes = [masking.masked_model(Cause.of(diagnosis), redactor) for diagnosis in diagnoses]
    who_waits = redactor.text(blame.text)
    console = Console(stderr=as_json, highlight=False)
    if who_waits:
        console.print(plain(f"{who_waits[0].upper()}{who_waits[1:]}.\n"), soft_wrap=True)
    for cause in causes:
        console.print(plain("\n".join(terminal.cause_lines(cause)) + "\n"), soft_wrap=True)
    if not causes:
        read = f"{intake.reader.lines:,} lines" + (f" and {len(intake.dumps):,} dumps" if intake.dumps else "")
        console.print(plain(NOTHING_FOUND.format(read=read)), soft_wrap=True)
    if as_json:
        documents = [cause.model_dump() for cause in causes]
        print(json.dumps({"causes": documents, "blame": who_waits or None, "suspect_ranks": blame.ranks}, indent=1))
    raise typer.Exit(1 if causes else 0)
