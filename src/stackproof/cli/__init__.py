"""The command line. Exit codes: 0 nothing worse, 1 a finding, 2 bad usage or input, 3 could not finish.

Commands import what does the work only when they run, so that --help answers at once.
"""

import contextlib
import gc
import itertools
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

import typer

from stackproof.cli import (
    attach,
    base,
    bisect,
    build,
    clean,
    compare,
    doctor,
    explain,
    import_,
    init,
    matrix,
    options,
    publish,
    report,
    runs,
    selftest,
    status,
    watch,
)
from stackproof.cli.help import GroupedHelp
from stackproof.errors import Halted, HarnessFault, UsageError
from stackproof.system import interrupts, streams

# Each command, with the arguments of its examples.
COMMANDS: dict[str, tuple[Any, ...]] = {
    "matrix": (matrix.matrix, "image:CURRENT ngc:25.06", "torch=2.7.1 torch=2.7.1,nccl=2.27.7 --only 'init/*'"),
    "doctor": (doctor.doctor, "ngc:25.06", "--hosts gpu1,gpu2"),
    "selftest": (selftest.selftest, "ngc:25.06", "python:/opt/conda/bin/python --only training"),
    "watch": (watch.watch, "ngc:25.06 --mount . -- torchrun --nproc_per_node=8 train.py"),
    "attach": (attach.attach, "31337", "--container trainer", "--slurm-job 4242", "--pods job-name=train"),
    "explain": (explain.explain, "job.log"),
    "bisect": (bisect.bisect, "ngc:24.10 ngc:25.06 --only init/startup"),
    "build": (build.build, "torch=2.7.1,cuda=12.6", "ngc:25.06 --standalone --tag proof:25.06"),
    "runs": (runs.runs, "--last 5"),
    "status": (status.status, "--json"),
    "report": (report.report, "--threshold 10%"),
    "compare": (compare.compare, "results/BEFORE results/AFTER"),
    "import": (import_.import_logs, "before.log after.log"),
    "publish": (publish.publish, "origin --redact"),
    "init": (init.init, "stackproof.toml"),
    "clean": (clean.clean, "--dry-run", "--runtime kubernetes"),
    "base": (base.base, "-- /etc/apt/sources.list"),
}
_INTERRUPTED = 130  # what typer makes of Ctrl-C


class _Command(GroupedHelp):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a second config, which would silently take the place of the first."""
        own_words = itertools.takewhile(lambda word: word != "--", args)
        if sum(word.partition("=")[0] == "--config" for word in own_words) > 1:
            raise UsageError("--config is given twice, and a command reads one config. Put all settings in one file.")
        return super().parse_args(ctx, args)


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  stackproof {line}" for line in lines)


app = typer.Typer(
    help="Is this torch, CUDA and NCCL stack safe to move to on this hardware, and if not, why?",
    epilog=_examples("matrix", *(f"{name} {COMMANDS[name][1]}" for name in ("matrix", "watch", "explain"))),
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _name, (_command, *_arguments) in COMMANDS.items():
    _epilog = _examples(*(f"{_name} {words}" for words in _arguments))
    app.command(_name, cls=_Command, epilog=_epilog)(options.expanded(_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        from stackproof.system import version

        print(f"stackproof {version.installed()}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version, and stop.", callback=_print_version, is_eager=True)
    ] = False,
    verbose: options.Verbose = False,
) -> None:
    if verbose:
        options.show_debug_lines()


def _fail(text: str, code: int) -> None:
    # It is ending anyway, and should say why.
    with contextlib.suppress(KeyboardInterrupt), interrupts.deferred():
        from stackproof.system.progress import Progress

        Progress().say(text, "red")
    sys.exit(code)


def main(before_parsing: Callable[[], None] = lambda: None) -> None:
    streams.take_over()
    interrupts.treat_termination_as_interrupt()
    # A run is millions of small objects that all stay. At the default of 700, reading one is mostly collecting.
    gc.set_threshold(100_000)
    try:
        before_parsing()
        app(prog_name="stackproof")
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            _fail("Could not finish: it was interrupted.", 3)
        raise
    except KeyboardInterrupt:
        _fail("Could not finish: it was interrupted.", 3)
    except UsageError as error:
        _fail(f"Error: {error}", 2)
    except (Halted, HarnessFault, OSError) as error:
        _fail(f"Could not finish: {error}", 3)
    except Exception:
        # A bug keeps its traceback, but must not exit 1, which would read as a finding.
        traceback.print_exc()
        sys.exit(3)
