"""The site's files. Each run has a folder of its own, and the index is made from all that are there."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stackproof import report
from stackproof.errors import Halted, UsageError
from stackproof.judge.verdicts import judge
from stackproof.publish import anonymous, index, job_output
from stackproof.publish.entry import Entry, entry_of
from stackproof.report.summarise import summarise
from stackproof.store import Run, migrations
from stackproof.system.files import write_text

MARK = '<meta name="generator" content="stackproof">'
ENTRY = "entry.json"
_OF_ANOTHER_SITE = re.compile(r"index\.\w+|_config\.yml", re.IGNORECASE)  # a front page, or Jekyll's settings


@dataclass(frozen=True)
class Page:
    """The files of one run, by name."""

    id: str
    files: dict[str, str]
    redacted: bool


def page(run: Run, redact: bool, with_output: bool = False) -> Page:
    """Judge and render a run for the site."""
    if not re.fullmatch(r"\w[\w.-]*", run.manifest.id):
        raise UsageError(
            f"{run.folder} has the id {run.manifest.id!r}, which cannot name a folder. Restore its run.json."
        )
    run = run if with_output else job_output.left_out_of(run)
    run = anonymous.copy_of(run) if redact else run
    judgement = judge(run)
    # The publisher's own folders mean nothing to a reader, and would make each publisher's copy differ.
    summary = summarise(judgement, Path("index.html")).model_copy(update={"path": f"results/{run.manifest.id}"})
    entry = json.dumps(entry_of(run.manifest, summary, redact).model_dump(mode="json"), indent=1) + "\n"
    return Page(run.manifest.id, report.files(judgement, summary) | {ENTRY: entry}, redact)


def _put(path: Path, text: str) -> bool:
    """Write a file unless it has this text already, and return whether it changed."""
    if path.is_file() and path.read_bytes() == text.encode(errors="replace"):
        return False
    try:
        write_text(path, text)
    except Halted as error:
        raise Halted(f"{error}. Mend that, and publish again.") from None
    return True


def _read_entry(path: Path) -> Entry:
    try:
        entry = Entry.model_validate(migrations.site_entry(json.loads(path.read_text(encoding="utf-8"))))
        return entry.model_copy(update={"id": path.parent.name})
    except (ValueError, LookupError, TypeError):
        raise UsageError(f"{path} is damaged. Remove that file, and publish its run again.") from None


def is_at(root: Path) -> bool:
    """Tell whether the front page of this folder is stackproof's."""
    front = root / "index.html"
    return front.is_file() and MARK in front.read_text(encoding="utf-8", errors="replace")


def add(root: Path, pages: Sequence[Page]) -> bool:
    """Add these runs to the site in `root`, remove nothing, and return whether anything changed."""
    others = sorted(path.name for path in root.glob("*") if _OF_ANOTHER_SITE.fullmatch(path.name))
    if others and not is_at(root):
        raise UsageError(f"The destination's {others[0]} is not stackproof's. Publish below it, with --folder NAME.")
    changed = False
    for run_page in pages:
        folder = root / "runs" / run_page.id
        if any(place.is_symlink() for place in (folder, folder.parent)):
            raise UsageError(f"runs/{run_page.id} is a link in the destination. Remove it.")
        if not run_page.redacted and (folder / ENTRY).exists() and _read_entry(folder / ENTRY).redacted:
            raise UsageError(f"Run {run_page.id} was published with --redact. Pass that again, or it would be exposed.")
        for name, text in run_page.files.items():
            changed |= _put(folder / name, text)
    entries = sorted(map(_read_entry, root.glob(f"runs/*/{ENTRY}")), key=lambda entry: (entry.started, entry.id))
    return _put(root / "index.html", index.render(entries)) | changed
