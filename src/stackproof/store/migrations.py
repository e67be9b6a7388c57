"""Brings the documents of a run in an earlier format up to the present one, as they are read."""

from collections.abc import Iterable, Iterator

from stackproof.store import masking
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
_VITAL = ("init/startup", "bench/all_reduce", "conform/all_reduce")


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


def _manifest_from_format_1(document: Json) -> Json:
    migrated = {key: value for key, value in document.items() if key not in ("should_work", "timed")}
    migrated["traits"] = {check: _traits(document, check) for check in (*document["checks"], "init/startup")}
    migrated["groups"] = {name: {"title": title, "noun": noun} for name, (title, noun) in _GROUPS.items()}
    if document.get("profile") == "quick" and not document.get("unselected"):
        migrated["optional"] = [name for name in document["checks"] if not name.startswith(_PROMISED_BY_QUICK)]
    if document.get("command"):
        migrated["command"] = redact.masked_command(document["command"])
    return migrated


def _manifest_from_format_2(document: Json) -> Json:
    traits = {
        check: {**declared, "vital": check in _VITAL, "undefined": check == "hazard/size-mismatch"}
        for check, declared in document.get("traits", {}).items()
    }
    return {**document, "traits": traits}


def manifest(document: Json) -> Json:
    if document["format"] <= 1:
        document = _manifest_from_format_1(document)
    if document["format"] <= 2:
        document = _manifest_from_format_2(document)
    return document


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


def _evidence(evidence: Json) -> None:
    for rank in evidence.get("ranks", ()):
        exited = (rank.get("message") or "").startswith("exit status")
        rank["died_silently"] = rank["outcome"] == "crash" or exited
    evidence["log_causes"] = _log_causes(evidence.get("log_causes", ()))


def _start(run: Json, trial: Json, launches: set[object]) -> Json | None:
    """The start that this trial made, unless an earlier trial of its launch has been counted."""
    on_all_ranks = trial["ranks"] == run["ranks"] and not trial["check"].startswith(_NOT_ON_ALL_RANKS)
    # The checks of one launch have the same phase times, to the microsecond.
    launch = (trial["stack"], trial.get("round"), *trial.get("phases_s", {}).values())
    if run.get("source", "matrix") != "matrix" or not on_all_ranks or launch in launches:
        return None
    launches.add(launch)
    failed = trial["outcome"] != "ok" and trial.get("phase") in START_PHASES
    return {"kind": "start", "stack": trial["stack"], "check": trial["check"], "failed": failed}


def _from_format_1(run: Json, document: Json, launches: set[object]) -> Iterator[Json]:
    if document["kind"] == "skip":
        document["cause"] = _skip_cause(document)
    if document["kind"] == "stack" and document.get("nccl_choices") == {}:
        del document["nccl_choices"]
    if choices := document.get("nccl_choices"):
        choices["causes"] = _log_causes(choices.get("causes", ()))
    if document.get("evidence"):
        _evidence(document["evidence"])
    yield document
    if document["kind"] == "trial" and (start := _start(run, document, launches)):
        yield start


def _workload_from_format_2(document: Json) -> Json:
    training = document.get("training")
    if document["kind"] != "trial" or not training:
        return document
    steps, losses = training.get("steps") or {}, training.get("losses") or {}
    training["cut"] = any(note.startswith("ended by --for") for note in document.get("notes", ()))
    # It kept the loss of each backward pass. With no accumulation, that is the loss of each step.
    if (steps.get("source"), losses.get("source")) == ("optimizer", "backward") and losses["seen"] - steps["seen"] in (
        0,
        1,
    ):
        losses["source"] = "optimizer"
    return document


def records(run: Json, documents: Iterable[Json]) -> Iterator[Json]:
    """`run` is the manifest. A run that a later release resumed goes on in that release's format."""
    stored_format = run["format"]
    launches: set[object] = set()
    # Format 1 kept some spellings of a watched job's secrets, which must not reach a report or a site now.
    redactor = redact.Redactor(secrets=redact.in_command(run.get("command", ())), own_environment=False)
    for document in documents:
        if document["kind"] == "resume":
            stored_format = document.get("format", stored_format)
        if stored_format == 1:
            document = masking.masked(document, redactor) if run.get("command") else document
            yield from _from_format_1(run, document, launches)
        else:
            yield _workload_from_format_2(document) if stored_format == 2 else document
