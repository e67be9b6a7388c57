"""The command line. Exit codes: 0 nothing worse, 1 a finding, 2 bad usage or input, 3 could not finish."""

import sys
import traceback

import typer

from stackproof import interrupts
from stackproof.cli import bisect, build, doctor, explain, matrix, publish, stored, watch
from stackproof.errors import Halted, HarnessFault, UsageError
from stackproof.progress import Progress

app = typer.Typer(
    help="Is this torch, CUDA and NCCL stack safe to move to on this hardware, and if not, why?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(matrix.matrix)
app.command()(build.build)
app.command()(stored.report)
app.command()(stored.compare)
app.command()(publish.publish)
app.command("import")(stored.import_logs)
app.command()(doctor.doctor)
app.command()(explain.explain)
app.command()(watch.watch)
app.command()(bisect.bisect)

_INTERRUPTED = 130  # what typer makes of Ctrl-C


def main() -> None:
    interrupts.treat_termination_as_interrupt()
    try:
        app(prog_name="stackproof")
    except SystemExit as stop:
        sys.exit(3 if stop.code == _INTERRUPTED else stop.code)
    except UsageError as error:
        Progress().say(f"Error: {error}", "red")
        sys.exit(2)
    except (Halted, HarnessFault, OSError) as error:
        Progress().say(f"Could not finish: {error}", "red")
        sys.exit(3)
    except Exception:
        # A bug keeps its traceback, but must not exit 1, which would read as a finding.
        traceback.print_exc()
        sys.exit(3)
