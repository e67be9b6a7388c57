"""The commands that run part of a run again."""

from collections.abc import Sequence
from typing import Any

from stackproof.judge import traits
from stackproof.options.commands import STORED
from stackproof.options.declare import as_words, declared, reproducing
from stackproof.stacks import workload_config
from stackproof.store import Manifest, Run, StackEntry
from stackproof.system import invocation


def flags(manifest: Manifest) -> dict[str, Any]:
    """Return, by flag, the options that a command needs to show one of this run's findings again."""
    values = dict(manifest.options)
    if manifest.source == "matrix":
        values["device"] = manifest.device  # `auto` could choose otherwise on another day
    return reproducing(STORED[manifest.source], values)


def _flags_for(manifest: Manifest, checks: Sequence[str]) -> dict[str, Any]:
    """Return the flags without those that are only for other checks, and without the other workloads."""
    workloads = [traits.short_name(check) for check in checks if check in manifest.workloads]
    has = {
        "workloads": bool(workloads),
        "benchmarks": any(traits.is_benchmark(traits.of(manifest, check)) for check in checks),
    }
    by_flag = flags(manifest)
    for declaration in declared(STORED[manifest.source]).values():
        if declaration.only_for and not has[declaration.only_for]:
            by_flag.pop(declaration.flag, None)
    # A workload's name is that of its script, with a number if an earlier workload has that name too.
    by_flag["--workload"] = [
        command
        for command in by_flag.get("--workload", [])
        if any(name.startswith(workload_config.name_for(command, [])) for name in workloads)
    ]
    return by_flag


def _name_to_keep(entry: StackEntry, earlier: Sequence[StackEntry]) -> str | None:
    """Return a stack's name, unless the command would give it that name anyway."""
    if entry.chosen_name:
        is_taken = any(other.chosen_name == entry.chosen_name for other in earlier)  # by a stack of another run
        return None if is_taken else entry.chosen_name
    twins = sum(other.name.startswith(entry.spec) and other.spec == entry.spec for other in earlier)
    number = entry.name.removeprefix(f"{entry.spec} #")
    is_renumbered = number.isdigit() and int(number) != twins + 1
    return entry.name if is_renumbered and "," not in entry.name else None


def _as_typed(entries: Sequence[StackEntry]) -> list[str]:
    """Spell these stacks with the names that they had, since a rule in [[accept]] may go by a name."""
    specs = []
    for place, entry in enumerate(entries):
        if name := _name_to_keep(entry, entries[:place]):
            specs.append(f"{entry.spec},name={name}")
        elif entry.spec:
            specs.append(entry.spec)
    return specs


def _matrix(run: Run, stacks: Sequence[str], checks: Sequence[str], by_flag: dict[str, Any]) -> str:
    specs = _as_typed([run.entries[name] for name in stacks])
    arguments = [*specs, *as_words({"--only": list(checks)} | by_flag)]
    return invocation.spelt("matrix", arguments, run.manifest.through_nox)


def rerun(run: Run, stacks: Sequence[str], checks: Sequence[str], trials: int | None = None) -> str | None:
    """Return the command that runs these checks on these stacks as this run did. Imported logs have none."""
    manifest = run.manifest
    if manifest.source == "import":
        return None
    if manifest.source == "matrix":
        return _matrix(run, stacks, checks, ({"--trials": trials} if trials else {}) | flags(manifest))
    options = as_words(flags(manifest))
    if manifest.source == "attach":
        return invocation.spelt("attach", [*manifest.command, *options], manifest.through_nox)
    specs = _as_typed([run.entries[name] for name in stacks])
    return invocation.spelt("watch", [*specs, *options, "--", *manifest.command], manifest.through_nox)


def settling(run: Run, stacks: Sequence[str], checks: Sequence[str], flag: str, count: int) -> str | None:
    """Return the command that settles a doubt with this count of --trials or --rounds, and carries nothing else."""
    if run.manifest.source != "matrix":
        return None
    return _matrix(run, stacks, checks, {flag: count} | _flags_for(run.manifest, checks))
