"""The work of the commands that start no stack: `report`, `compare` and `import`."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

from stackproof import store
from stackproof.app import parse
from stackproof.app.compare import merged
from stackproof.app.reporting import Reported, judge_and_report
from stackproof.errors import UsageError, suggest
from stackproof.nccl_tests import importer, infer
from stackproof.nccl_tests.table import collective_of
from stackproof.options.commands import FolderOptions, ImportOptions, JudgeOptions, ReportOptions
from stackproof.stacks import config_file, workload_config
from stackproof.store import Manifest, Record
from stackproof.store.writer import RunWriter
from stackproof.system import version
from stackproof.system.redact import Redactor


def _set_rules(manifest: Manifest, options: JudgeOptions) -> None:
    """Lay the options over the rules that a run is judged by."""
    if options.strict is not None:
        manifest.strict = options.strict
    if options.threshold:
        manifest.threshold = parse.threshold(options.threshold)


def _judge_anew(manifest: Manifest, options: ReportOptions) -> None:
    """Lay the options over the rules, and also what a config says of accepted findings and of tolerances."""
    _set_rules(manifest, options)
    if options.config:
        config = config_file.load(options.config, manifest.checks)
        manifest.accepted = config.accept
        for workload in map(workload_config.meaning, config.workload):
            if entry := manifest.workloads.get(workload.name):
                entry.loss_tolerance = workload.loss_tolerance
                entry.output_tolerance = workload.output_tolerance
    if options.loss_tolerance:
        for entry in manifest.workloads.values():
            entry.loss_tolerance = workload_config.tolerance("--loss-tolerance", options.loss_tolerance)


def _store_and_report(manifest: Manifest, records: Sequence[Record], options: FolderOptions) -> Reported:
    parse.check_folders(options)
    manifest.stackproof_version = version.installed()
    writer = RunWriter.new(options.results, manifest, Redactor())
    for record in records:
        writer.add(record)
    return judge_and_report(writer.run, options.reports)


def report(run: str | None, options: ReportOptions) -> Reported:
    stored = store.load(store.find(options.results, run))
    _judge_anew(stored.manifest, options)
    parse.check_writable(options.reports, "--reports")
    return judge_and_report(stored, options.reports, date.today() if options.config else None)


def compare(runs: Sequence[str], options: ReportOptions) -> Reported:
    manifest, records = merged([store.load(store.find(options.results, run)) for run in runs])
    _judge_anew(manifest, options)
    return _store_and_report(manifest, records, options)


def import_logs(logs: list[Path], options: ImportOptions) -> Reported:
    typed = options.collective
    name = typed and collective_of(typed.removeprefix("bench/") + "_perf")
    if name and name not in infer.COLLECTIVES:
        raise UsageError(f"--collective {typed!r} is not one of nccl-tests'. {suggest(name, infer.COLLECTIVES)}")
    manifest, records = importer.read(logs, name, options.ranks)
    _set_rules(manifest, options)
    return _store_and_report(manifest, [*records, store.End(seconds=0)], options)
