"""Declares an option as a field of a dataclass. The command line, the Python API and stored runs all read that."""

import dataclasses
from collections.abc import Collection
from typing import Any


@dataclasses.dataclass(frozen=True)
class Option:
    help: str
    metavar: str | None = None
    flag: str | None = None  # where it is not the field's name
    choices: Collection[str] = ()
    minimum: int | None = None
    maximum: int | None = None
    reproduces: bool = False  # the command that repeats a finding needs it
    resume_may_change: bool = False
    stored: bool = True  # a run keeps it, for --resume


def option(help: str, default: Any = None, **traits: Any) -> Any:
    """A field that is an option. `traits` are the other fields of Option."""
    return dataclasses.field(default=default, metadata={"option": Option(help, **traits)})


def declared(options: Any) -> dict[str, Option]:
    """The options of a dataclass or of an instance, by field name, each with its flag filled in."""
    found = {}
    for field in dataclasses.fields(options):
        own: Option = field.metadata["option"]
        found[field.name] = dataclasses.replace(own, flag=own.flag or "--" + field.name.replace("_", "-"))
    return found
