"""The commands that run nothing: `report` and `import`."""

from pathlib import Path
from typing import Annotated

import typer

from stackproof import store
from stackproof.cli import options, output
from stackproof.errors import UsageError, suggest
from stackproof.nccl_tests import importer, infer
from stackproof.nccl_tests.table import collective_of
from stackproof.redact import Redactor


def report(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="An id or a folder. Default: the latest.")] = None,
    threshold: options.Threshold = None,
    strict: options.Strict = False,
    results: options.Results = Path("results"),
    reports: options.Reports = Path("reports"),
    as_json: options.AsJson = False,
) -> None:
    """Judge and render a stored run again."""
    stored = store.load(store.find(results, run))
    stored.manifest.strict |= strict
    if threshold:
        stored.manifest.threshold = options.threshold(threshold)
    options.check_writable(reports, "--reports")
    output.finish(stored, reports, as_json)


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
    name = collective and collective_of(collective.removeprefix("bench/") + "_perf")
    if name and name not in infer.COLLECTIVES:
        raise UsageError(f"--collective {collective!r} is not one of nccl-tests'. {suggest(name, infer.COLLECTIVES)}")
    manifest, records = importer.read(logs, name, ranks)
    manifest.strict, manifest.threshold = strict, options.threshold(threshold or "5%")
    options.check_writable(results, "--results")
    options.check_writable(reports, "--reports")
    recorder = store.Recorder(results, manifest, Redactor())
    for record in (*records, store.End(seconds=0)):
        recorder.add(record)
    output.finish(recorder.run, reports, as_json)
