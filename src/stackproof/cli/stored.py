"""The commands that run nothing: `report`, `compare` and `import`."""

from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stackproof.cli import options
from stackproof.errors import UsageError, suggest

if TYPE_CHECKING:
    from stackproof.store import Manifest, Record

Accepting = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="Take its accepted findings.")]


def _rejudge(manifest: "Manifest", config_file: Path | None, threshold: str | None, strict: bool) -> None:
    from stackproof.cli import parse

    manifest.strict |= strict
    if threshold:
        manifest.threshold = parse.threshold(threshold)
    if config_file:
        manifest.accepted = parse.load_config(config_file, None).accept


def _store(manifest: "Manifest", records: list["Record"], results: Path, reports: Path, as_json: bool) -> None:
    from stackproof.cli import output, parse
    from stackproof.store.writer import RunWriter
    from stackproof.system.redact import Redactor

    parse.check_writable(results, "--results")
    parse.check_writable(reports, "--reports")
    writer = RunWriter.new(results, manifest, Redactor())
    for record in records:
        writer.add(record)
    output.finish(writer.run, reports, as_json)


def report(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="An id or a folder. Default: the latest.")] = None,
    config_file: Accepting = None,
    threshold: options.Threshold = None,
    strict: options.Strict = False,
    results: options.Results = Path("results"),
    reports: options.Reports = Path("reports"),
    as_json: options.AsJson = False,
) -> None:
    """Judge and render a stored run again."""
    from stackproof import store
    from stackproof.cli import output, parse

    stored = store.load(store.find(results, run))
    _rejudge(stored.manifest, config_file, threshold, strict)
    parse.check_writable(reports, "--reports")
    output.finish(stored, reports, as_json, today=date.today() if config_file else None)


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="Ids or folders. The first is the baseline.")],
    config_file: Accepting = None,
    threshold: options.Threshold = None,
    strict: options.Strict = False,
    results: options.Results = Path("results"),
    reports: options.Reports = Path("reports"),
    as_json: options.AsJson = False,
) -> None:
    """Compare stored runs, such as those before and after a driver upgrade."""
    from stackproof import store
    from stackproof.judge import merge

    manifest, records = merge.merged([store.load(store.find(results, run)) for run in runs])
    _rejudge(manifest, config_file, threshold, strict)
    _store(manifest, records, results, reports, as_json)


def import_logs(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Text or JSON. The first is the baseline.")],
    collective: Annotated[str | None, typer.Option(metavar="NAME", help="For logs that do not show it.")] = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="For logs that do not show it.")] = None,
    threshold: options.Threshold = None,
    strict: options.Strict = False,
    results: options.Results = Path("results"),
    reports: options.Reports = Path("reports"),
    as_json: options.AsJson = False,
) -> None:
    """Store nccl-tests output as a run, with one stack per log."""
    from stackproof import store
    from stackproof.nccl_tests import importer, infer
    from stackproof.nccl_tests.table import collective_of

    name = collective and collective_of(collective.removeprefix("bench/") + "_perf")
    if name and name not in infer.COLLECTIVES:
        raise UsageError(f"--collective {collective!r} is not one of nccl-tests'. {suggest(name, infer.COLLECTIVES)}")
    manifest, records = importer.read(logs, name, ranks)
    _rejudge(manifest, None, threshold, strict)
    _store(manifest, [*records, store.End(seconds=0)], results, reports, as_json)
