"""Walks a stored document along its model, and hands each text to a function with what its field declares.

Masking and publishing both use this walk, so a new field needs no entry anywhere but its own type.
"""

import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, NotRequired, Union

from pydantic import BaseModel

from stackproof.options.declare import Options
from stackproof_suites.holds import Holds

# It is given a text, what the text holds, and the name of the variable if the text is the value of one.
Change = Callable[[str, Holds, str | None], str]


class DeclaredBy:
    """Marks a field of plain JSON whose keys are the fields of these classes."""

    def __init__(self, *classes: type) -> None:
        self.classes = classes


@dataclasses.dataclass(frozen=True)
class Text:
    """A text, or JSON of any shape in which every text holds the same."""

    holds: Holds | None  # None if its field declares nothing


@dataclasses.dataclass(frozen=True)
class Items:
    item: "Shape"


@dataclasses.dataclass(frozen=True)
class Keyed:
    """A dict whose keys are data, such as variables by name."""

    key: "Shape"
    value: "Shape"


@dataclasses.dataclass(frozen=True)
class Fields:
    by_name: dict[str, "Shape"]


Shape = Text | Items | Keyed | Fields | None  # None for what has no text, such as numbers and enums
_UNDECLARED = Text(None)


def _field_types(model: type) -> dict[str, Any]:
    """Return the types of the stored fields of a pydantic model, a dataclass, a NamedTuple or a TypedDict."""
    hints = typing.get_type_hints(model, include_extras=True)
    if issubclass(model, BaseModel):
        return {name: hints[name] for name in model.model_fields}
    if issubclass(model, Options):  # a run keeps only some of them
        return {name: hints[name] for name in model().stored()}
    return hints


def _shape_of_fields(*models: type) -> Shape:
    by_name: dict[str, Shape] = {}
    for model in models:
        by_name |= {name: shape_of(annotation) for name, annotation in _field_types(model).items()}
    return Fields(by_name) if any(by_name.values()) else None


def _shape_of_annotated(inner: Any, *marks: object) -> Shape:
    for mark in marks:
        if isinstance(mark, Holds):
            return Text(mark)
        if isinstance(mark, DeclaredBy):
            return _shape_of_fields(*mark.classes)
    return shape_of(inner)


def _first_shape(annotations: tuple[Any, ...]) -> Shape:
    """No stored union or tuple has more than one kind of text among its members."""
    return next(filter(None, map(shape_of, annotations)), None)


@functools.cache
def shape_of(annotation: Any) -> Shape:
    """Return where a value of this type has text, and what that text holds."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return _shape_of_annotated(*arguments)
    if origin in (Union, types.UnionType, NotRequired):
        return _first_shape(arguments)
    if origin in (list, tuple):
        item = _first_shape(arguments)
        return Items(item) if item else None
    if origin is dict:
        key, value = map(shape_of, arguments)
        return Keyed(key, value) if key or value else None
    if annotation in (str, Any):
        return _UNDECLARED
    is_model = isinstance(annotation, type) and not issubclass(annotation, enum.Enum)
    return _shape_of_fields(annotation) if is_model else None


def _changed_json(value: Any, holds: Holds, change: Change, variable: str | None) -> Any:
    if isinstance(value, str):
        return change(value, holds, variable)
    if isinstance(value, list | tuple):
        return [_changed_json(item, holds, change, None) for item in value]
    if isinstance(value, dict):
        # JSON of no fixed shape may have variables anywhere, and only their capitals tell them apart.
        return {key: _changed_json(item, holds, change, key if key.isupper() else None) for key, item in value.items()}
    return value


def _changed_dict(shape: Keyed, document: dict[Any, Any], change: Change) -> dict[Any, Any]:
    are_variables = shape.key == Text(Holds.VARIABLE)
    copy = {}
    for key, value in document.items():
        copy[_changed(shape.key, key, change)] = _changed(shape.value, value, change, key if are_variables else None)
    return copy


def _changed(shape: Shape, value: Any, change: Change, variable: str | None = None) -> Any:
    if shape is None or value is None:
        return value
    if isinstance(shape, Text):
        return _changed_json(value, shape.holds or Holds.FREE_TEXT, change, variable)
    if isinstance(shape, Items):
        return [_changed(shape.item, item, change) for item in value]
    if isinstance(shape, Keyed):
        return _changed_dict(shape, value, change)
    # A field that this release does not know counts as free text.
    return {name: _changed(shape.by_name.get(name, _UNDECLARED), item, change) for name, item in value.items()}


def changed(model: type, document: Any, change: Change) -> Any:
    """Return a copy of a model's JSON document in which `change` has replaced each text."""
    return _changed(shape_of(model), document, change)


def texts(model: type, document: Any) -> list[tuple[str, Holds]]:
    """Return each text of a model's JSON document, with what it holds."""
    seen = []

    def collect(text: str, holds: Holds, _variable: str | None) -> str:
        seen.append((text, holds))
        return text

    changed(model, document, collect)
    return seen
