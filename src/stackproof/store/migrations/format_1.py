"""Takes a run from format 1 to format 2."""

from collections.abc import Iterable

from stackproof.store import masking
from stackproof.store.records import parse_record
from stackproof.system import redact
from stackproof_suites.protocol import START_PHASES, Json

# Format 1 told the cause of a skip only in words.
_SKIP_CAUSES = {
    "not run: it did not fit in the budget": "budget",
    "not run: the stack had already hung": "hung",
    "not run: ": "fault",
}
_BENCHMARK_TIMINGS = {"bench/ddp_step": "whole", "bench/nccl_tests": "reference"}
_GROUPS = {
    "watch": ("Your own job", "job"),
    "bench": ("Benchmarks: must be ok, and as fast as the baseline", "benchmark"),
    "conform": ("Conformance: must give the right answers", "conformance check"),
    "init": ("Start-up and teardown: must be ok", "start-up check"),
    "hazard": (
        "Hazards: mistakes on purpose. A prompt error is good; only a change from the baseline counts",
        "hazard",
    ),
}
_NOT_ON_ALL_RANKS = ("hazard/", "bench/nccl_tests", "init/gpu-subset", "init/two-jobs")
_PROMISED_BY_QUICK = ("conform/", "init/startup", "bench/all_reduce")


def _traits(run: Json, check: str) -> Json:
    """Format 1 knew a check by its name."""
    group = check.partition("/")[0]
    timing = "start" if check in run.get("timed", ()) else "none"
    if group == "bench":
        timing = _BENCHMARK_TIMINGS.get(check, "by size")
    return {
        "must_be_ok": group != "hazard",
        "should_work": check in run.get("should_work", ()),
        "timing": timing,
        "essential": check in ("bench/all_reduce", "init/startup"),
        "plain_start": check == "init/startup",
        "own_job": group == "watch",
    }


def manifest(document: Json) -> Json:
    migrated = {key: value for key, value in document.items() if key not in ("should_work", "timed")}
    migrated["traits"] = {check: _traits(document, check) for check in (*document["checks"], "init/startup")}
    migrated["groups"] = {name: {"title": title, "noun": noun} for name, (title, noun) in _GROUPS.items()}
    # There was one confirmation, with a chance of 0.0015 to itself. The first of several gets half of what they share.
    migrated["confirmation_alpha"] = 0.003
    if document.get("profile") == "quick" and not document.get("unselected"):
        migrated["optional"] = [name for name in document["checks"] if not name.startswith(_PROMISED_BY_QUICK)]
    if document.get("command"):
        migrated["command"] = redact.masked_command(document["command"])
    return migrated


def _skip_cause(skip: Json) -> str:
    for words, cause in _SKIP_CAUSES.items():
        if skip["reason"].startswith(words):
            return cause
    collective = skip["check"].partition("/")[2]
    return "missing" if skip["reason"].startswith(f"no {collective} on ") else "unsupported"


def _log_causes(causes: Iterable[Json]) -> list[Json]:
    """Format 1 stored the catalogue's words with each cause."""
    return [
        {"id": cause["id"], "definite": cause["confidence"] == "definite", "evidence": cause["evidence"]}
        for cause in causes
    ]


def _migrate_evidence(evidence: Json) -> None:
    for rank in evidence.get("ranks", ()):
        exited = (rank.get("message") or "").startswith("exit status")
        rank["died_silently"] = rank["outcome"] == "crash" or exited
    evidence["log_causes"] = _log_causes(evidence.get("log_causes", ()))


class Records:
    """Migrates the records of one run, in their order."""

    def __init__(self, stored_manifest: Json) -> None:
        self._manifest = stored_manifest
        self._counted_launches: set[object] = set()
        self._hosts: dict[str, int] = {}  # by stack
        # Format 1 kept some spellings of a watched job's secrets, which must not reach a report or a site now.
        secrets = redact.in_command(stored_manifest.get("command", ()))
        self._redactor = redact.Redactor(secrets=secrets, own_environment=False)

    def migrate(self, document: Json) -> list[Json]:
        """Return the record in format 2, followed by the record of a start if it is a trial that made one."""
        start = None
        if document["kind"] == "skip":
            document["cause"] = _skip_cause(document)
        elif document["kind"] == "stack":
            self._migrate_stack(document)
        elif document["kind"] == "trial":
            self._migrate_trial(document)
            start = self._start(document)
        if self._manifest.get("command"):
            document = masking.masked(type(parse_record(document)), document, self._redactor)
        return [document, start] if start else [document]

    def _migrate_stack(self, facts: Json) -> None:
        if "hosts" in facts.get("observed", {}):
            self._hosts[facts["stack"]] = facts["observed"]["hosts"]
        choices = facts.pop("nccl_choices", None)
        if choices:
            facts["nccl_choices"] = {**choices, "causes": _log_causes(choices.get("causes", ()))}

    def _migrate_trial(self, trial: Json) -> None:
        if trial.get("evidence"):
            _migrate_evidence(trial["evidence"])
        if trial.get("confirming"):
            trial["look"] = 1  # the number of its confirmation
        if trial.get("rows") and trial.get("nodes", 1) == 1:  # an imported log's nodes were stored only with its stack
            trial["nodes"] = self._hosts.get(trial["stack"], 1)

    def _start(self, trial: Json) -> Json | None:
        """Return the start that this trial made, unless an earlier trial of its launch has been counted."""
        if self._manifest.get("source", "matrix") != "matrix":
            return None
        if trial["ranks"] != self._manifest["ranks"] or trial["check"].startswith(_NOT_ON_ALL_RANKS):
            return None
        # The checks of one launch have the same phase times, to the microsecond.
        launch = (trial["stack"], trial.get("round"), *trial.get("phases_s", {}).values())
        if launch in self._counted_launches:
            return None
        self._counted_launches.add(launch)
        failed = trial["outcome"] != "ok" and trial.get("phase") in START_PHASES
        return {"kind": "start", "stack": trial["stack"], "check": trial["check"], "failed": failed}
