"""What a [[workload]] of the config means. One that was given with --workload is read in the same way."""

import itertools
import os
import re
import shlex
from collections.abc import Collection
from pathlib import PurePosixPath

from stackproof.config import WorkloadSection
from stackproof.errors import UsageError
from stackproof.planning.workloads import GROUP, Patterns, Workload
from stackproof.system import units

_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]*")
_UNIT_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6}
_SCRIPTS = (".py", ".sh")


class Mistake(UsageError):
    def __init__(self, key: str, text: str) -> None:
        super().__init__(text)
        self.key = key


def _words(command: str) -> list[str]:
    if "\0" in command:
        raise Mistake("command", "the command of a workload holds a NUL character. Remove it.")
    try:
        words = shlex.split(command, comments=True)
    except ValueError as error:
        raise Mistake("command", f"the command of a workload cannot be read: {error}. Check its quotes.") from None
    if not words:
        raise Mistake("command", "the command of a workload is empty. Write it like 'torchrun train.py'.")
    return words


def name_for(command: str, used_names: Collection[str]) -> str:
    """Name a workload after its script, or else its module, or else its program."""
    words = [word for word in _words(command) if "=" not in word]
    scripts = [PurePosixPath(word).stem for word in words if word.endswith(_SCRIPTS)]
    modules = [word for flag, word in itertools.pairwise(words) if flag == "-m"]
    programs = [PurePosixPath(word).name for word in words[:1]]
    candidates = [*scripts, *reversed(modules), *programs]
    best = candidates[0] if candidates else ""
    stem = "-".join(_NAME.findall(best.lower())) or "job"
    name, number = stem, 1
    while name in used_names:
        number += 1
        name = f"{stem}-{number}"
    return name


def _name(text: str) -> str:
    name = text.strip().lower().removeprefix(f"{GROUP}/")
    if not _NAME.fullmatch(name):
        raise Mistake("name", f"{text!r} cannot name a workload. Use letters, digits and hyphens, like pretrain-7b.")
    return f"{GROUP}/{name}"


def _pattern(key: str, text: str | None) -> re.Pattern[str] | None:
    if text is None:
        return None
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise Mistake(key, f"{key} is not a regular expression: {error}.") from None
    if pattern.groups != 1:
        raise Mistake(key, f"{key} needs one pair of brackets, around the number, as in 'loss ([^ ,]+)'.")
    return pattern


def _patterns(section: WorkloadSection) -> Patterns:
    if section.step_time_pattern and section.throughput_pattern:
        raise Mistake("throughput_pattern", "step_time_pattern and throughput_pattern both give the speed. Keep one.")
    return Patterns(
        step_time=_pattern("step_time_pattern", section.step_time_pattern),
        step_time_unit_s=_UNIT_S[section.step_time_unit],
        throughput=_pattern("throughput_pattern", section.throughput_pattern),
        loss=_pattern("loss_pattern", section.loss_pattern),
    )


def _seconds(key: str, text: str) -> float:
    try:
        return units.parse_seconds(text)
    except UsageError as error:
        raise Mistake(key, f"{key}: {error}") from None


def tolerance(key: str, text: str | None) -> float | None:
    if text is None:
        return None
    # A bare number could be a fraction, a percentage or a difference in the loss.
    percent = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*%\s*", text)
    if not percent:
        raise Mistake(key, f'{key} {text!r} is not a percentage. Write it like "2%".')
    return float(percent[1]) / 100


def _output(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise Mistake("outputs", f"the output {text!r} names no file. Write it like out/answers.json.")
    return text.strip()


def _checkpoint(section: WorkloadSection) -> str | None:
    if section.checkpoint is None:
        if section.resume_command:
            raise Mistake("resume_command", "a command that resumes needs a checkpoint. Name where the job saves.")
        return None
    path = os.path.normpath(section.checkpoint.strip())
    if os.path.basename(path) in ("", ".", "..") or "\0" in path:
        raise Mistake("checkpoint", f"the checkpoint {section.checkpoint!r} names no file or folder, as out/last does.")
    if section.resume_command:
        _words(section.resume_command)
    return path


def meaning(section: WorkloadSection) -> Workload:
    """Return the workload that a section describes, or raise Mistake."""
    _words(section.command)
    return Workload(
        name=_name(section.name),
        command=section.command.strip(),
        directory=section.directory or os.getcwd(),
        stall_s=_seconds("stall", section.stall),
        for_s=_seconds("duration", section.duration) if section.duration else None,
        warmup_steps=section.warmup_steps,
        loss_tolerance=tolerance("loss_tolerance", section.loss_tolerance),
        outputs=tuple(_output(text) for text in section.outputs),
        output_tolerance=tolerance("output_tolerance", section.output_tolerance),
        patterns=_patterns(section),
        checkpoint=_checkpoint(section),
        resume_command=(section.resume_command or "").strip() or None,
    )
