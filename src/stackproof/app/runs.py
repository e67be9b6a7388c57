"""`runs`: the stored runs, with their stacks and verdicts. It only reads."""

import contextlib
import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from stackproof import store
from stackproof.errors import UsageError
from stackproof.judge import traits
from stackproof.judge.enums import Verdict
from stackproof.judge.verdicts import judge
from stackproof.options.commands import RunsOptions
from stackproof.report.summarise import summarise
from stackproof.report.summary import Summary
from stackproof.store import Run, migrations
from stackproof.store.run import stored_runs
from stackproof.system import locks

# A run that is `stopped` has neither an end nor a process: it was killed.
State = Literal["running", "ended", "stopped", "damaged"]


class StackVerdict(BaseModel):
    name: str
    verdict: Verdict
    label: str


class Listed(BaseModel):
    """One stored run."""

    run: str
    path: str
    state: State
    kind: traits.Kind | None = None
    gpu_tested: bool = False
    stacks: list[StackVerdict] = []
    problem: str | None = None  # why it cannot be read


def is_running(folder: Path) -> bool:
    return locks.is_held(folder / "run.lock")


def state_of(run: Run) -> State:
    if run.end:
        return "ended"
    return "running" if is_running(run.folder) else "stopped"


def _stored_summary(folder: Path) -> Summary | None:
    """Read the summary that a run ended with, unless it was resumed since. That is far quicker than judging it."""
    path = folder / "summary.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if path.stat().st_mtime >= (folder / "records.jsonl").stat().st_mtime:
            document = json.loads(path.read_bytes())
            return Summary.model_validate(document) if migrations.is_current_summary(document) else None
    return None


def _listed(folder: Path) -> Listed:
    state: State = "ended"
    summary = _stored_summary(folder)
    if not summary:
        try:
            run = store.load(folder)
        except UsageError as error:
            return Listed(run=folder.name, path=str(folder), state="damaged", problem=str(error))
        state = state_of(run)
        summary = summarise(judge(run), Path())
    stacks = [StackVerdict(name=stack.name, verdict=stack.verdict, label=stack.full_label) for stack in summary.stacks]
    return Listed(
        run=folder.name, path=str(folder), state=state, kind=summary.kind, gpu_tested=summary.gpu_tested, stacks=stacks
    )


def latest(options: RunsOptions) -> tuple[list[Listed], int]:
    """Return the latest runs with the newest last, and how many are stored."""
    folders = stored_runs(options.results.absolute())
    return [_listed(folder) for folder in folders[-options.last :]], len(folders)
