"""Stops a run whose workload cannot say anything about the stacks, and tells the user what to change."""

import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from stackproof.errors import BadWorkload
from stackproof.judge import shared
from stackproof.planning.workloads import Workload
from stackproof.store import Run
from stackproof_suites.protocol import Outcome, Refusal

LARGEST_SCRIPT = 1 << 20
MOST_SCRIPTS = 20
_CHOOSES_AN_ENVIRONMENT = re.compile(
    r"\bactivate\b|\b(?:uv|poetry|pipenv|pdm|pixi|conda|mamba|micromamba) run\b|/bin/(?:python|torchrun)|PATH="
)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s;&|()<>'\"=]+", text)


def _lines(workload: Workload) -> Iterator[tuple[str, str]]:
    """Yield the command, and the lines of the scripts that it leads to, each with its place."""
    yield "the command", workload.command
    waiting = _words(workload.command)
    read: set[Path] = set()
    while waiting and len(read) < MOST_SCRIPTS:
        name = waiting.pop(0)
        path = Path(workload.directory, name)
        try:
            is_script = path not in read and path.is_file() and path.stat().st_size < LARGEST_SCRIPT
            lines = path.read_text(encoding="utf-8").splitlines() if is_script else []
        except (OSError, ValueError):  # a program, or a word that is no path
            continue
        if lines:
            read.add(path)
        for number, line in enumerate(lines[:1] if name.endswith(".py") else lines, 1):
            if line.startswith("#!") or not line.lstrip().startswith("#"):
                yield f"{name}:{number}", line.strip()
                waiting += [word for word in _words(line) if word.endswith(".sh")]


def _what_to_change(workload: Workload, environment: str) -> str:
    lines = list(_lines(workload))
    naming = [(place, line) for place, line in lines if environment in line]
    naming += [(place, line) for place, line in lines if _CHOOSES_AN_ENVIRONMENT.search(line)]
    if naming:
        place, line = naming[0]
        return f"Change {place}, `{line[:200]}`: start plain `python` or `torchrun`, and activate no environment."
    for word in _words(workload.command):
        if (program := shutil.which(word)) and not re.fullmatch(r"sh|bash|env|python[\d.]*", word):
            return (
                f"Change the command, `{workload.command[:200]}`: the stack has no {word}, so {program} ran. "
                f"Install it in the stack, as with pip={word}, or start it as `python -m MODULE`."
            )
    return f"Change the command, `{workload.command[:200]}`, so that it starts the `python` that is first on PATH."


def refuse(workload: Workload, stack: str, refusal: Refusal) -> None:
    """Raise BadWorkload, unless the other interpreter only helped a job that needs no torch."""
    if refusal.unprotected:
        raise BadWorkload(
            f"{workload.name} was not started: its files cannot be protected in {stack}, as {refusal.unprotected}.",
            f"Use --runtime docker, or let it write there for real with --mount {shlex.quote(workload.directory)}:rw",
        )
    if refusal.unprotected_checkpoint:
        raise BadWorkload(
            f"{workload.name} was not started: in {stack}, writes to {refusal.unprotected_checkpoint} would be real, "
            "so the baseline's checkpoint could replace one of yours.",
            "Save under the job's folder, or name the checkpoint's folder with --mount. Neither may have :rw",
        )
    if refusal.other_torch:
        environment = re.sub(r"(?:/local)?/lib(?:64)?/python[^/]*/.*", "", refusal.other_torch)
        raise BadWorkload(
            f"{workload.name} loaded the torch in {refusal.other_torch}, and not that of the stack {stack}.",
            _what_to_change(workload, environment),
        )
    python = refusal.other_python or ""
    # A launcher that the stack lacks is taken from further along PATH, which nobody meant.
    if any(word.endswith(".py") for word in _words(workload.command)[1:]) and "python" not in workload.command:
        raise BadWorkload(
            f"{workload.name} ran under {python}, and not under the interpreter of the stack {stack}.",
            _what_to_change(workload, python),
        )


def stop_if_it_never_starts(run: Run, check: str) -> None:
    """Raise BadWorkload if a workload has failed alike on every stack, each time before its first step."""
    by_stack = [run.of(name, check) for name in run.entries if not run.facts[name].broken]
    trials = [trial for of_stack in by_stack for trial in of_stack]
    failed = [trial for trial in trials if trial.outcome in (Outcome.ERROR, Outcome.CRASH)]
    if not trials or not all(by_stack) or len(failed) < len(trials):
        return
    if any(trial.training.steps or trial.training.losses for trial in trials):
        return
    if len({shared.fault(run, trial) for trial in trials}) == 1:
        advice = "Correct the command."
        if run.manifest.workloads[check].resumes:
            advice = "Correct the command, or raise --for if that ended the baseline in the middle of a save."
        raise BadWorkload(
            f"{check} fails alike on every stack before its first step, so the run was stopped.",
            f"In {trials[0].stack}, {(trials[0].message or '').rstrip('.')}. "
            f"{advice} Its output is in {run.folder / 'logs'}",
        )
