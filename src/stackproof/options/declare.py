"""Declares an option as a field of a dataclass.

The field's name is the keyword of the Python API and the key in a stored run, and gives the flag.
"""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from stackproof.errors import UsageError, suggest


@dataclasses.dataclass(frozen=True)
class Option:
    help: str
    group: str  # the heading under which --help lists it
    metavar: str | None = None
    flag: str = ""  # by default the field's name, with hyphens
    choices: Collection[str] = ()
    minimum: int | None = None
    maximum: int | None = None
    stored: bool = True  # a run keeps its value
    reproduces: bool = False  # the command that shows a finding again needs it
    only_for: Literal["benchmarks", "workloads"] | None = (
        None  # a command to settle a doubt about other checks drops it
    )
    resume_may_change: bool = False
    repeat_may_change: bool = True  # False if its value went into the stacks or the workloads that a run stored
    runtimes: Collection[str] = ()  # if it is for these alone, it sets the key of the same name in their config


def option(group: str, help: str, default: Any = None, **traits: Any) -> Any:
    """Make a dataclass field that is an option. `traits` are the other fields of Option."""
    return dataclasses.field(default=default, metadata={"option": Option(help, group, **traits)})


def declared(options: Any) -> dict[str, Option]:
    """Return the options of a dataclass or of an instance by field name, each with its flag filled in."""
    by_name = {}
    for field in dataclasses.fields(options):
        if declaration := field.metadata.get("option"):
            flag = declaration.flag or "--" + field.name.replace("_", "-")
            by_name[field.name] = dataclasses.replace(declaration, flag=flag)
    return by_name


def _check(value: Any, declaration: Option) -> None:
    if value is None:
        return
    flag = declaration.flag
    if declaration.choices and value not in declaration.choices:
        # All choices are listed, since the nearest in spelling may be the opposite, as cpu is to gpu.
        raise UsageError(f"{flag} has no {value!r}. Choose one of {', '.join(declaration.choices)}.")
    if declaration.minimum is not None and value < declaration.minimum:
        raise UsageError(f"{flag} is {value}, and must be at least {declaration.minimum}.")
    if declaration.maximum is not None and value > declaration.maximum:
        raise UsageError(f"{flag} is over the limit of {declaration.maximum:,}. Give a smaller number.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    __pydantic_config__: ClassVar[dict[str, Any]] = {"coerce_numbers_to_str": True}

    # The names of the options that the user gave, even with their default value.
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @classmethod
    def from_values(cls, values: Mapping[str, object]) -> Self:
        """Check values that are given by name. An unknown name is an error, so none is ever dropped."""
        from pydantic import TypeAdapter, ValidationError

        declarations = declared(cls)
        for name in values:
            if name not in declarations:
                raise UsageError(f"There is no option {name!r}. {suggest(name, declarations)}")
        given = {name for name, value in values.items() if value is not None}
        try:
            options = TypeAdapter(cls).validate_python({**values, "given": given})
        except ValidationError as error:
            first = error.errors()[0]
            raise UsageError(f"The option {first['loc'][0]!r} is not valid: {first['msg']}.") from None
        for name, declaration in declarations.items():
            _check(getattr(options, name), declaration)
        return options

    def stored(self) -> dict[str, Any]:
        """Return what a run keeps of these options, as JSON."""
        values = {}
        for name, declaration in declared(self).items():
            value = getattr(self, name)
            if declaration.stored:
                values[name] = str(value) if isinstance(value, Path) else value
        return values


def reproducing(options: type[Options], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return, by flag, those of the stored values that a command needs to show a finding again."""
    by_flag = {}
    for name, declaration in declared(options).items():
        value = values.get(name)
        if declaration.reproduces and value and value != "auto":
            by_flag[declaration.flag] = value
    return by_flag


def as_words(by_flag: Mapping[str, Any]) -> list[str]:
    """Spell options as they would be typed."""
    words = []
    for flag, value in by_flag.items():
        if value is True:
            words.append(flag)
        elif isinstance(value, list):
            for item in value:
                words += [flag, item]
        else:
            words += [flag, str(value)]
    return words
