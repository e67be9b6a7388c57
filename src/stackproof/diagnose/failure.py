"""The cause of one failed trial, from its logs, its events and its stacks."""

from collections.abc import Sequence

from stackproof.diagnose.blame import Blame
from stackproof.diagnose.catalogue import Diagnosis, catalogue
from stackproof.diagnose.logs import causes_in
from stackproof.store import Json, Trial
from stackproof_suites.evidence import failure_order

MOST_LOGS = 32


def logs_of(trial: Trial) -> list[str]:
    """The rank that failed first comes first, since the others' errors may only follow from its own."""
    ranks = failure_order.in_order(trial.evidence.get("ranks", []))
    own = ["\n".join(rank.get(key) or "" for key in ("nccl_log", "log", "message")) for rank in ranks]
    own = list(dict.fromkeys(text for text in own if text.strip()))[:MOST_LOGS]
    return [*own, trial.evidence.get("launcher_log") or "", trial.message or ""]


def _unfinished(ranks: Sequence[Json]) -> list[Json]:
    return [counts for rank in ranks for counts in rank["groups"].values() if counts["done"] < counts["entered"]]


def _of_absence(trial: Trial, told: Blame) -> Diagnosis:
    """A rank has not entered the others' collective: either it never will, or it is late."""
    ranks = trial.evidence["ranks"]
    suspects = set(told.ranks)
    absent = [rank for rank in ranks if rank["rank"] in suspects]
    waiting = [rank for rank in ranks if rank["rank"] not in suspects and _unfinished([rank])]
    if any(rank["failed_t"] for rank in absent):
        return Diagnosis()
    if not trial.check.startswith("watch/"):  # our own checks make the same calls on every rank
        return Diagnosis("straggler-timeout", False, (told.text,))
    site = next((counts["site"] for counts in _unfinished(waiting) if counts.get("site")), None)
    evidence = (told.text, *([f"The call is at {site}."] if site else []))
    if any(counts["op"] == "new_group" for counts in _unfinished(waiting)):
        return Diagnosis("new-group-mismatch", False, evidence)
    if all(rank["finished"] or rank["phase"] == "teardown" for rank in absent):
        return Diagnosis("collective-mismatch", True, (*evidence, "The absent ranks reached their end without it."))
    if all(site in rank.get("sites", ()) for rank in absent):
        return Diagnosis("straggler-timeout", False, (*evidence, "The absent ranks have made that call before."))
    if [rank["rank"] for rank in waiting] == [0]:
        return Diagnosis("collective-mismatch", False, (*evidence, "No other rank has ever made that call."))
    return Diagnosis("straggler-timeout", False, evidence)


def _of_events(trial: Trial, told: Blame) -> Diagnosis:
    ranks = trial.evidence.get("ranks", [])
    if told.kind == "absent":
        return _of_absence(trial, told)
    if told.kind == "missing" and not any(rank["phase"] != "rendezvous" for rank in ranks):
        return Diagnosis("rank-missing", True, (told.text,))
    if told.kind in ("different calls", "different places"):
        return Diagnosis("collective-mismatch", told.kind == "different calls", (told.text,))
    if told.kind == "deadlock":
        making = any(counts["op"] == "new_group" for counts in _unfinished(ranks))
        return Diagnosis("new-group-mismatch" if making else "collective-mismatch", False, (told.text,))
    if trial.outcome == "hang" and trial.phase == "teardown":
        return Diagnosis("teardown-hang", True, (told.text or "every rank had finished its work",))
    if told.kind in ("stopped", "outside") or (told.kind == "behind" and trial.phase == "import"):
        return Diagnosis("straggler-timeout", False, (told.text,))
    return Diagnosis()


def candidates(trial: Trial, told: Blame) -> list[Diagnosis]:
    """Every cause that the evidence supports, the best first."""
    for name, cause in catalogue().causes.items():
        if trial.check in cause.checks:
            return [Diagnosis(name, True, tuple(filter(None, (f"{trial.check} provokes it.", told.text))))]
    if told.kind == "numbering":  # every log of such a job complains of missing ranks
        return [Diagnosis("rank-config-invalid", True, (told.text,))]
    logged = [Diagnosis.from_json(each) for each in trial.evidence.get("log_causes", [])] + causes_in(logs_of(trial))
    found = [*(each for each in logged if each.definite), _of_events(trial, told), *logged]
    best: dict[str, Diagnosis] = {}
    for each in found:
        if each.known:
            best.setdefault(each.id, each)
    return list(best.values())
