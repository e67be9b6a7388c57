"""The commands that run part of a run again."""

import shlex
from collections.abc import Sequence
from typing import Any

from stackproof.options.commands import STORED
from stackproof.options.declare import as_words, reproducing
from stackproof.store import Manifest, Run


def flags(manifest: Manifest) -> dict[str, Any]:
    """Return, by flag, the options that a command needs to show one of this run's findings again."""
    values = dict(manifest.options)
    if manifest.source == "matrix":
        values["device"] = manifest.device  # `auto` could choose otherwise on another day
    return reproducing(STORED[manifest.source], values)


def rerun(run: Run, stacks: Sequence[str], checks: Sequence[str], trials: int | None = None) -> str | None:
    """Return the command that runs these checks on these stacks. Imported logs have none."""
    manifest = run.manifest
    if manifest.source == "import":
        return None
    options = as_words(flags(manifest))
    specs = [run.entries[name].spec for name in stacks if run.entries[name].spec]
    if manifest.source == "attach":
        return shlex.join(["stackproof", "attach", *manifest.command, *options])
    if manifest.source == "watch":
        return shlex.join(["stackproof", "watch", *specs, *options, "--", *manifest.command])
    selection = as_words({"--only": list(checks)})
    if trials:
        selection += ["--trials", str(trials)]
    return shlex.join(["stackproof", "matrix", *specs, *selection, *options])
