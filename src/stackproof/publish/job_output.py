"""A copy of a run without what the user's own job printed. No list of patterns finds all that may be private there."""

from stackproof.diagnose import failure
from stackproof.judge import traits
from stackproof.store import Earlier, Note, Record, Run, Trial
from stackproof_suites.protocol import RankSnapshot

NOTE = "What the job printed is left out here. The stored run has it, and `publish --with-output` shows it."


def _without_quote(message: str | None) -> str | None:
    """Keep only an exception's type, or the watcher's own words. What follows the colon is the job's."""
    return message and message.partition("\n")[0].partition(": ")[0]


def _rank(rank: RankSnapshot) -> RankSnapshot:
    return rank._replace(log="", message=_without_quote(rank.message))


def _trial(trial: Trial) -> Trial:
    evidence = failure.evidence_with_causes(trial)
    evidence = evidence._replace(
        ranks=[_rank(rank) for rank in evidence.ranks],
        processes=[_rank(process) for process in evidence.processes],
        launcher_log="",
        log_causes=[cause._replace(evidence=[]) for cause in evidence.log_causes],
    )
    return trial.model_copy(update={"evidence": evidence, "message": _without_quote(trial.message)})


def _record(run: Run, record: Record) -> Record:
    if isinstance(record, Trial) and traits.of(run.manifest, record.check).own_job:
        return _trial(record)
    if isinstance(record, Earlier) and record.check and traits.of(run.manifest, record.check).own_job:
        return record.model_copy(update={"text": f"{record.check} was found to be `{record.verdict}`."})
    return record


def left_out_of(run: Run) -> Run:
    if not any(declared.own_job for declared in run.manifest.traits.values()):
        return run
    copy = Run(run.folder, run.manifest)
    for record in run.records():
        copy.add(_record(run, record))
    copy.add(Note(text=NOTE))
    return copy
