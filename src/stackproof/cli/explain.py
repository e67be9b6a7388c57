"""`stackproof explain`."""

import io
import json
import sys
import zlib
from typing import Annotated, cast

import typer

from stackproof.cli import options
from stackproof.errors import UsageError

NOTHING_FOUND = (
    "No known cause shows in these {lines:,} lines, which does not prove the job healthy: most hangs print nothing. "
    "Run it again with NCCL_DEBUG=INFO, or under `stackproof watch`."
)


def explain(
    logs: Annotated[
        list[str] | None, typer.Argument(metavar="[LOG]...", help="One job's logs. Default: stdin.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Name the cause in the logs of any job. Exits 1 if it finds one."""
    from rich.console import Console

    from stackproof.cli import output
    from stackproof.diagnose.log_text import unzipped
    from stackproof.diagnose.logs import Reader
    from stackproof.system.progress import plain
    from stackproof.system.redact import Redactor

    if not logs and sys.stdin.isatty():
        raise UsageError("There is nothing to read. Name a log file, or pipe a job's output in.")
    reader = Reader()
    for path in logs or ["-"]:
        try:
            if path == "-":
                reader.read(unzipped(cast(io.BufferedReader, sys.stdin.buffer)), "stdin")
            else:
                with open(path, "rb") as stream:
                    reader.read(unzipped(stream), path)
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(
                f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the file."
            ) from None
    redactor = Redactor()
    causes = redactor.data([cause.as_json() for cause in reader.causes()])
    console = Console(stderr=as_json, highlight=False)
    for cause in causes:
        console.print(plain("\n".join(output.cause_lines(cause)) + "\n"), soft_wrap=True)
    if not causes:
        console.print(plain(NOTHING_FOUND.format(lines=reader.lines)), soft_wrap=True)
    if as_json:
        print(json.dumps({"causes": causes}, indent=1))
    raise typer.Exit(int(bool(causes)))
