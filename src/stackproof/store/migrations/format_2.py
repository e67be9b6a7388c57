"""Takes a run from format 2 to format 3."""

from stackproof_suites.protocol import Json

_VITAL = ("init/startup", "bench/all_reduce", "conform/all_reduce")
_NAMES_OF_FLAGS = {"--for": "duration", "--try": "tries"}
_WITHOUT_A_VALUE = ("--no-kill", "--sudo")
_REPEATABLE = ("--mount", "--workload", "--slurm-option")


def _options_by_name(words: list[str]) -> Json:
    options: Json = {}
    remaining = list(words)
    while remaining:
        flag = remaining.pop(0)
        name = _NAMES_OF_FLAGS.get(flag) or flag.removeprefix("--").replace("-", "_")
        if flag in _WITHOUT_A_VALUE:
            options[name] = True
        elif flag in _REPEATABLE:
            options.setdefault(name, []).append(remaining.pop(0))
        else:
            options[name] = remaining.pop(0)
    return options


def manifest(document: Json) -> Json:
    migrated = dict(document)
    # Every run kept some options as the words of a command line. A matrix also kept all of them by name, as `order`.
    by_name = migrated.pop("order", None)
    migrated["options"] = by_name or _options_by_name(document.get("options", []))
    migrated["resumable"] = bool(by_name) and not document.get("compared")
    migrated["traits"] = {
        check: {**traits, "vital": check in _VITAL, "undefined": check == "hazard/size-mismatch"}
        for check, traits in document.get("traits", {}).items()
    }
    return migrated


def _migrate_training(training: Json, notes: list[str]) -> None:
    training["cut"] = any(note.startswith("ended by --for") for note in notes)
    steps = training.get("steps")
    losses = training.get("losses")
    # Format 2 kept the loss of each backward pass. With no accumulation, that is the loss of each optimizer step.
    if steps and losses and (steps["source"], losses["source"]) == ("optimizer", "backward"):
        extra_passes = losses["seen"] - steps["seen"]
        if extra_passes in (0, 1):
            losses["source"] = "optimizer"


def _group_kind(title: str) -> str:
    """Return the kind of a process group, which formats 1 and 2 told only in its title."""
    if title == "world" or title.endswith("default group"):
        return "default"
    if title.startswith("world "):
        return "restarted"
    if title.startswith("the messages from"):
        return "channel"
    return "other"


def _migrate_process(process: Json) -> None:
    # Only the processes of the user's own job had a pid, which was -1 for a process that had gone.
    process["in_user_job"] = bool(process.get("pid"))
    if process.get("pid") == -1:
        process["pid"] = None
    for field in ("groups", "recorded"):
        for title, group in (process.get(field) or {}).items():
            group["kind"] = _group_kind(title)
            group["on_nccl"] = title.startswith("NCCL")


def record(document: Json) -> Json:
    evidence = document.get("evidence") or {}
    for process in (*evidence.get("ranks", ()), *evidence.get("processes", ())):
        _migrate_process(process)
    if document["kind"] == "trial" and document.get("training"):
        _migrate_training(document["training"], document.get("notes", []))
    return document
