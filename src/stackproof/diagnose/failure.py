"""The cause of one failed trial, from its logs, its events and its stacks."""

from dataclasses import replace

from stackproof.diagnose.catalogue import Diagnosis, catalogue
from stackproof.diagnose.logs import causes_in
from stackproof.diagnose.suspects import Blame, BlameKind, Case
from stackproof.store import Trial
from stackproof_suites.evidence import failure_order
from stackproof_suites.protocol import Evidence, Outcome, Phase

MOST_LOGS = 32
_MISMATCHES = (BlameKind.DIFFERENT_CALLS, BlameKind.DIFFERENT_PLACES, BlameKind.LEFT, BlameKind.DEADLOCK)
_STRAGGLERS = (BlameKind.ABSENT, BlameKind.STOPPED, BlameKind.OUTSIDE)


def logs_of(trial: Trial) -> list[str]:
    """The trial's logs. Those of the rank that failed first lead, since the others' errors may only follow from it."""
    ranks = failure_order.in_order(trial.evidence.ranks)
    texts = ["\n".join((rank.nccl_log, rank.log, rank.message or "")) for rank in ranks]
    distinct = list(dict.fromkeys(text for text in texts if text.strip()))
    return [*distinct[:MOST_LOGS], trial.evidence.launcher_log, trial.message or ""]


def of_blame(told: Blame) -> Diagnosis:
    """The cause that the ranks' calls show."""
    evidence = (told.text,)
    if told.case is Case.NEW_GROUP:
        return Diagnosis("new-group-mismatch", False, evidence)
    if told.kind in _MISMATCHES:
        proven = told.kind in (BlameKind.DIFFERENT_CALLS, BlameKind.LEFT)
        return Diagnosis("collective-mismatch", proven, evidence, told.case)
    if told.kind in _STRAGGLERS or told.case is Case.LOADER or (told.kind is BlameKind.UNSEEN and told.ranks):
        return Diagnosis("straggler-timeout", False, evidence, told.case)
    return Diagnosis()


def _of_events(trial: Trial, told: Blame) -> Diagnosis:
    ranks = trial.evidence.ranks
    evidence = (told.text,)
    if told.kind is BlameKind.ABSENT and any(rank.failed_t for rank in ranks if rank.rank in told.ranks):
        return Diagnosis()
    if told.kind is BlameKind.MISSING and all(rank.phase is Phase.RENDEZVOUS for rank in ranks):
        return Diagnosis("rank-missing", True, evidence)
    found = of_blame(told)
    in_teardown = trial.outcome is Outcome.HANG and trial.phase is Phase.TEARDOWN
    if in_teardown and (not found.known or told.kind in (BlameKind.STOPPED, BlameKind.OUTSIDE)):
        return Diagnosis("teardown-hang", True, (told.text or "every rank had finished its work",))
    if told.kind is BlameKind.BEHIND and trial.phase is Phase.IMPORT:
        return Diagnosis("straggler-timeout", False, evidence)
    return found


def candidates(trial: Trial, told: Blame) -> list[Diagnosis]:
    """Every cause that the evidence supports, the best first."""
    for name, cause in catalogue().causes.items():
        if trial.check in cause.checks:
            evidence = (f"{trial.check} provokes it.", told.text)
            return [Diagnosis(name, True, tuple(line for line in evidence if line))]
    if told.kind is BlameKind.NUMBERING:  # every log of such a job complains of missing ranks
        return [Diagnosis("rank-config-invalid", True, (told.text,))]
    logged = [Diagnosis.from_log_cause(each) for each in trial.evidence.log_causes]
    logged += causes_in(logs_of(trial))
    definite = [each for each in logged if each.definite]
    shown = _of_events(trial, told)
    # Where a log proves the same cause, the ranks' calls still say more about it.
    definite = [replace(shown, definite=True) if each.id == shown.id else each for each in definite]
    best: dict[str, Diagnosis] = {}
    for each in (*definite, shown, *logged):
        if each.known:
            best.setdefault(each.id, each)
    return list(best.values())


def evidence_with_causes(trial: Trial) -> Evidence:
    """Return a trial's evidence with the causes that its logs show, for a copy that will lack parts of those logs."""
    if trial.outcome is Outcome.OK:
        return trial.evidence
    causes = [cause.as_log_cause() for cause in causes_in(logs_of(trial))]
    return trial.evidence._replace(log_causes=[*trial.evidence.log_causes, *causes])
