"""Brings the documents of a run in an earlier format up to the present one, as they are read."""

from collections.abc import Iterable, Iterator
from typing import Any

from stackproof_suites.protocol import START_PHASES

Json = dict[str, Any]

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
    if document["format"] > 1:
        return document
    migrated = {key: value for key, value in document.items() if key not in ("should_work", "timed")}
    migrated["traits"] = {check: _traits(document, check) for check in (*document["checks"], "init/startup")}
    migrated["groups"] = {name: {"title": title, "noun": noun} for name, (title, noun) in _GROUPS.items()}
    if document.get("profile") == "quick" and not document.get("unselected"):
        migrated["optional"] = [name for name in document["checks"] if not name.startswith(_PROMISED_BY_QUICK)]
    return migrated


def _skip_cause(skip: Json) -> str:
    for words, cause in _SKIP_CAUSES.items():
        if skip["reason"].startswith(words):
            return cause
    collective = skip["check"].partition("/")[2]
    return "missing" if skip["reason"].startswith(f"no {collective} on ") else "unsupported"


def records(run: Json, documents: Iterable[Json]) -> Iterator[Json]:
    """`run` is the manifest. A run that a later release resumed goes on in that release's format."""
    stored_format = run["format"]
    launches = set()
    for document in documents:
        if document["kind"] == "resume":
            stored_format = document.get("format", stored_format)
        if stored_format > 1:
            yield document
            continue
        if document["kind"] == "skip":
            document["cause"] = _skip_cause(document)
        yield document
        if document["kind"] != "trial" or run.get("source", "matrix") != "matrix":
            continue
        # The checks of one launch have the same phase times, to the microsecond.
        launch = (document["stack"], document.get("round"), *document.get("phases_s", {}).values())
        on_all_ranks = document["ranks"] == run["ranks"] and not document["check"].startswith(_NOT_ON_ALL_RANKS)
        if on_all_ranks and launch not in launches:
            launches.add(launch)
            failed = document["outcome"] != "ok" and document.get("phase") in START_PHASES
            yield {"kind": "start", "stack": document["stack"], "check": document["check"], "failed": failed}
