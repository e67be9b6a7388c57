"""The Python API, which docs/api.md describes. Each keyword is an option of the command of the same name."""

import os
from collections.abc import Sequence

from stackproof.app import attach as _attach
from stackproof.app import bisect as _bisect
from stackproof.app import build as _build
from stackproof.app import matrix as _matrix
from stackproof.app import watch as _watch
from stackproof.app.bisect import BisectResult
from stackproof.app.build import BuildResult
from stackproof.errors import UsageError
from stackproof.options.commands import AttachOptions, BisectOptions, BuildOptions, MatrixOptions, WatchOptions
from stackproof.report.summary import Summary

__all__ = ["BisectResult", "BuildResult", "Summary", "attach", "bisect", "build", "matrix", "watch"]


def _check_stacks(stacks: Sequence[object]) -> None:
    if not all(isinstance(stack, str) for stack in stacks):
        raise UsageError('Give each stack as a string of its own, as in matrix("image:CURRENT", "ngc:25.06").')


def matrix(*stacks: str, **options: object) -> Summary:
    """Build the stacks, run the checks, judge them and write the report. The first stack is the baseline."""
    _check_stacks(stacks)
    return _matrix.run(stacks, MatrixOptions.from_values(options)).summary


def watch(*stacks: str, command: Sequence[str | os.PathLike[str]], **options: object) -> Summary:
    """Run a command under the watcher, in each stack or else in the current environment."""
    _check_stacks(stacks)
    is_a_list = isinstance(command, list | tuple)
    if not (is_a_list and all(isinstance(word, str | os.PathLike) for word in command)):
        raise UsageError(
            'Give the command as a list of strings, as in command=["python", "train.py", "--epochs", "3"].'
        )
    return _watch.run(stacks, [os.fspath(word) for word in command], WatchOptions.from_values(options)).summary


def attach(pid: int | None = None, **options: object) -> Summary:
    """Report on a job that is already running, which is only read."""
    return _attach.run(pid, AttachOptions.from_values(options)).summary


def bisect(good: str, bad: str, **options: object) -> BisectResult:
    """Find the component, and then the release, that changed a check."""
    _check_stacks([good, bad])
    return _bisect.run(good, bad, BisectOptions.from_values(options))


def build(*stacks: str, **options: object) -> BuildResult:
    """Only build the stacks, and check that each imports torch."""
    _check_stacks(stacks)
    return _build.run(stacks, BuildOptions.from_values(options))
