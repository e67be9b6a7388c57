"""The commands that run part of a run again."""

import shlex
from collections.abc import Sequence
from typing import Any

from stackproof.options.commands import STORED
from stackproof.options.declare import as_words, reproducing
from stackproof.store import Manifest, Run, StackEntry


def flags(manifest: Manifest) -> dict[str, Any]:
    """Return, by flag, the options that a command needs to show one of this run's findings again."""
    values = dict(manifest.options)
    if manifest.source == "matrix":
        values["device"] = manifest.device  # `auto` could choose otherwise on another day
    return reproducing(STORED[manifest.source], values)


def _as_typed(entries: Sequence[StackEntry]) -> list[str]:
    """Spell these stacks with the names that the user gave them, since a rule in [[accept]] may go by a name."""
    specs = []
    used_names = set()
    for entry in entries:
        if entry.chosen_name and entry.chosen_name not in used_names:  # two compared runs may share a name
            used_names.add(entry.chosen_name)
            specs.append(f"{entry.spec},name={entry.chosen_name}")
        elif entry.spec:
            specs.append(entry.spec)
    return specs


def rerun(run: Run, stacks: Sequence[str], checks: Sequence[str], trials: int | None = None) -> str | None:
    """Return the command that runs these checks on these stacks. Imported logs have none."""
    manifest = run.manifest
    if manifest.source == "import":
        return None
    options = as_words(flags(manifest))
    specs = _as_typed([run.entries[name] for name in stacks])
    if manifest.source == "attach":
        return shlex.join(["stackproof", "attach", *manifest.command, *options])
    if manifest.source == "watch":
        return shlex.join(["stackproof", "watch", *specs, *options, "--", *manifest.command])
    selection = as_words({"--only": list(checks)})
    if trials:
        selection += ["--trials", str(trials)]
    return shlex.join(["stackproof", "matrix", *specs, *selection, *options])
