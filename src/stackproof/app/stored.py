"""The work of the commands that start no stack: `report`, `compare` and `import`."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

from stackproof import store
from stackproof.app import parse
from stackproof.app.options import FolderOptions, ImportOptions, JudgeOptions, ReportOptions
from stackproof.app.reporting import Reported, judge_and_report
from stackproof.errors import UsageError, suggest
from stackproof.nccl_tests import importer, infer
from stackproof.nccl_tests.table import collective_of
from stackproof.report import merge
from stackproof.store import Manifest, Record
from stackproof.store.writer import RunWriter
from stackproof.system import version
from stackproof.system.redact import Redactor


def _set_rules(manifest: Manifest, options: JudgeOptions, config: Path | None) -> None:
    """Lay the options over the rules that a run is judged by."""
    manifest.strict |= options.strict
    if options.threshold:
        manifest.threshold = parse.threshold(options.threshold)
    if config:
        manifest.accepted = parse.load_config(config, None).accept


def _store_and_report(manifest: Manifest, records: Sequence[Record], options: FolderOptions) -> Reported:
    parse.check_folders(options)
    manifest.stackproof_version = version.installed()
    writer = RunWriter.new(options.results, manifest, Redactor())
    for record in records:
        writer.add(record)
    return judge_and_report(writer.run, options.reports)


def report(run: str | None, options: ReportOptions) -> Reported:
    stored = store.load(store.find(options.results, run))
    _set_rules(stored.manifest, options, options.config)
    parse.check_writable(options.reports, "--reports")
    return judge_and_report(stored, options.reports, date.today() if options.config else None)


def compare(runs: Sequence[str], options: ReportOptions) -> Reported:
    manifest, records = merge.merged([store.load(store.find(options.results, run)) for run in runs])
    _set_rules(manifest, options, options.config)
    return _store_and_report(manifest, records, options)


def import_logs(logs: list[Path], options: ImportOptions) -> Reported:
    typed = options.collective
    name = typed and collective_of(typed.removeprefix("bench/") + "_perf")
    if name and name not in infer.COLLECTIVES:
        raise UsageError(f"--collective {typed!r} is not one of nccl-tests'. {suggest(name, infer.COLLECTIVES)}")
    manifest, records = importer.read(logs, name, options.ranks)
    _set_rules(manifest, options, None)
    return _store_and_report(manifest, [*records, store.End(seconds=0)], options)
