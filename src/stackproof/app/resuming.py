"""The options of a resumed or repeated `matrix`: those that the run stored, with those that may change."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stackproof.app.options import MatrixOptions
from stackproof.errors import UsageError
from stackproof.run.resume import unmasked
from stackproof.stacks import config_file, spec
from stackproof.stacks.config import Config
from stackproof.store import Manifest, masking
from stackproof.system import redact
from stackproof.system.option import Option, declared

# These went into the stacks and the workloads that the run stored.
_KEPT_IN_A_REPEAT = ("base_image", "control", "workload", "duration", "stall", "mount", "output", "loss_tolerance")


def _refusal(typed: MatrixOptions, what: str) -> UsageError:
    if typed.repeat:
        return UsageError(
            f"A repeated run keeps its stacks and its workloads. Leave out {what}, or leave out --repeat."
        )
    return UsageError(f"A resumed run keeps its own stacks and options. Leave out {what}, or start a new run.")


def _may_change(typed: MatrixOptions, name: str, option: Option) -> bool:
    return name not in _KEPT_IN_A_REPEAT if typed.repeat else option.resume_may_change or not option.stored


def _with_their_secrets(stored: list[str] | None, typed: list[str] | None) -> bool:
    """Whether the commands that were typed are the stored ones, before those were masked."""
    return bool(stored and typed and len(stored) == len(typed) and all(map(redact.could_be, stored, typed)))


def resumed_options(manifest: Manifest, named: Sequence[str], typed: MatrixOptions) -> MatrixOptions:
    """The stored options, with what was typed laid over them. The original command may be typed again in full."""
    verb = "repeat" if typed.repeat else "resume"
    if not manifest.order or manifest.compared:
        raise UsageError(f"Run {manifest.id} is no matrix, so there is nothing to {verb}. Run its own command again.")
    try:
        stored = MatrixOptions.from_values(manifest.order)
    except UsageError as error:
        raise UsageError(f"This version of stackproof cannot {verb} run {manifest.id}. {error}") from None
    if _with_their_secrets(stored.workload, typed.workload):
        stored = replace(stored, workload=typed.workload)
    defaults = MatrixOptions()
    changes = {}
    for name, option in declared(typed).items():
        value = getattr(typed, name)
        if value in (getattr(defaults, name), getattr(stored, name)):
            continue
        if not _may_change(typed, name, option):
            raise _refusal(typed, str(option.flag))
        changes[name] = value
    specs = [entry.spec for entry in manifest.stacks if not entry.control]
    if named and [spec.parse(text).spec for text in named] != specs:
        raise _refusal(typed, "the stacks")
    return replace(stored, **changes)


def with_secrets(options: MatrixOptions) -> MatrixOptions:
    """The options with each masked value of --try taken from the environment."""
    tries = []
    for text in options.tries or []:
        name, _, value = text.partition("=")
        tries.append(f"{name}={unmasked({name: value})[name]}")
    return replace(options, tries=tries)


def config_for_a_repeat(stored: Config, path: Path) -> Config:
    """The stored config with the file's accepted findings. Any other edit is refused, and so never ignored."""
    edited = config_file.load(path)
    as_stored = masking.masked({"config": edited.model_dump(mode="json", exclude_unset=True)}, redact.Redactor())[
        "config"
    ]
    changed = [key for key, value in as_stored.items() if not _holds(stored.model_dump(mode="json")[key], value)]
    if other := [key for key in changed if key != "accept"]:
        raise UsageError(
            f"A repeated run takes only [[accept]] from --config, and {path} also changes {other[0]}. "
            "Leave out --repeat to run with the whole file."
        )
    return stored.model_copy(update={"accept": edited.accept})


def _holds(stored: object, written: object) -> bool:
    """Whether a stored setting has all that the file says. Options and defaults may have added to it."""
    if isinstance(stored, dict) and isinstance(written, dict):
        return all(key in stored and _holds(stored[key], value) for key, value in written.items())
    if isinstance(stored, list) and isinstance(written, list):
        return all(any(_holds(each, item) for each in stored) for item in written)
    return stored == written
