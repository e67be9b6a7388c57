"""The site's files. Each run has a folder of its own, and the index is made from all that are there."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stackproof import report
from stackproof.errors import UsageError
from stackproof.judge.verdicts import judge
from stackproof.publish import anonymous, index
from stackproof.report import words
from stackproof.report.summarise import summarise
from stackproof.store import Json, Run

MARK = '<meta name="generator" content="stackproof">'
ENTRY = "entry.json"


@dataclass(frozen=True)
class Page:
    id: str
    files: dict[str, str]
    redacted: bool


def _figures(summary: Json, stack: str) -> Json:
    rows = [
        m for m in summary["measurements"] if (m["stack"], m["check"]) == (stack, "bench/all_reduce") and m["bytes"]
    ]
    rows = [m for m in rows if m["dtype"] == rows[0]["dtype"] and m["mode"] == rows[0]["mode"]]
    rows = [m for m in rows if (m["nodes"], m["ranks"]) == max((m["nodes"], m["ranks"]) for m in rows)]
    start = next((c for c in summary["checks"] if (c["stack"], c["check"]) == (stack, "init/startup")), None)
    phases = start["phases_s"] if start else {}
    return {
        "all_reduce": {m["bytes"]: [m["time_us"], m["busbw_gb_s"]] for m in rows},
        "setting": rows and f"{rows[0]['ranks']} ranks, {rows[0]['dtype']}, {rows[0]['mode']}",
        "startup_s": sum(seconds for phase, seconds in phases.items() if phase != "import") or None,
    }


def _entry(run: Run, summary: Json, redacted: bool) -> Json:
    manifest, gpus = run.manifest, run.manifest.host.get("gpus")
    nodes = f"{len(summary['nodes'])} nodes of " * bool(summary["nodes"])
    hardware = f"{len(gpus)} x {gpus[0]['name']}" if gpus else "CPU with Gloo" if manifest.device == "cpu" else "GPUs"
    return {
        "id": manifest.id,
        "started": manifest.started,
        "kind": "compare" if manifest.compared else manifest.source,
        "host": manifest.host.get("name"),
        "hardware": nodes + hardware + ", shared" * manifest.shared_gpu,
        "gpu_tested": summary["gpu_tested"],
        "redacted": redacted,
        "stacks": [
            {key: stack[key] for key in ("name", "verdict", "baseline", "accepted")}
            | {"label": words.verdict_label(summary, stack["verdict"]), **_figures(summary, stack["name"])}
            for stack in summary["stacks"]
        ],
    }


def page(run: Run, redact: bool) -> Page:
    if not re.fullmatch(r"\w[\w.-]*", run.manifest.id):
        raise UsageError(
            f"{run.folder} has the id {run.manifest.id!r}, which cannot name a folder. Restore its run.json."
        )
    run = anonymous.copy_of(run) if redact else run
    judgement = judge(run)
    # The publisher's own folders mean nothing to a reader, and would make each publisher's copy differ.
    summary = summarise(judgement, Path("index.html")).model_copy(update={"path": f"results/{run.manifest.id}"})
    entry = json.dumps(_entry(run, summary.model_dump(mode="json"), redact), indent=1) + "\n"
    return Page(run.manifest.id, report.files(judgement, summary) | {ENTRY: entry}, redact)


def _put(path: Path, text: str) -> bool:
    """A reader never sees half a file. True if it changed."""
    data = text.encode(errors="replace")
    if path.is_file() and path.read_bytes() == data:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.part")
    part.unlink(missing_ok=True)
    part.write_bytes(data)
    os.replace(part, path)
    return True


def _read_entry(path: Path) -> Json:
    try:
        entry: Json = json.loads(path.read_text(encoding="utf-8"))
        return entry | {"started": entry["started"], "id": path.parent.name}
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is damaged. Remove that file, and publish its run again.") from None


def add(root: Path, pages: Sequence[Page]) -> bool:
    """True if anything changed. Nothing is ever removed."""
    front = root / "index.html"
    if front.exists() and MARK not in front.read_text(encoding="utf-8", errors="replace"):
        raise UsageError(
            "The destination has an index.html that is not stackproof's. Publish below it, with --folder NAME."
        )
    changed = False
    for each in pages:
        folder = root / "runs" / each.id
        if any(place.is_symlink() for place in (folder, folder.parent)):
            raise UsageError(f"runs/{each.id} is a link in the destination. Remove it.")
        if not each.redacted and (folder / ENTRY).exists() and _read_entry(folder / ENTRY)["redacted"]:
            raise UsageError(f"Run {each.id} was published with --redact. Pass that again, or it would be exposed.")
        for name, text in each.files.items():
            changed |= _put(folder / name, text)
    entries = sorted(map(_read_entry, root.glob(f"runs/*/{ENTRY}")), key=lambda entry: (entry["started"], entry["id"]))
    return _put(front, index.render(entries)) | changed
