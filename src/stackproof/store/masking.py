"""Masks the secrets in a document before it is stored. What each field declares decides how it is masked."""

import functools
import re
from typing import TypeVar

from pydantic import BaseModel

from stackproof.store import fields
from stackproof.system.redact import MASK, Redactor, is_secret, masked_line, masked_name
from stackproof_suites.holds import Holds
from stackproof_suites.protocol import Json

_Model = TypeVar("_Model", bound=BaseModel)
_SETTINGS = r"(?:env|arg|secret)\.\w+|name|torch|cuda|nccl|python|pip|requirements|context|target"
_BEFORE_SETTING = re.compile(rf"(?=,\s*(?:{_SETTINGS})\s*=)", re.IGNORECASE)
_VARIABLE = re.compile(r"(,\s*env\.(\w+)\s*=)(.*)", re.IGNORECASE | re.DOTALL)


def masked_spec(spec: str, redactor: Redactor) -> str:
    """Return a stack as it was typed, with the values of its variables masked and its names kept."""
    text = ""
    for part in _BEFORE_SETTING.split(spec):
        variable = _VARIABLE.fullmatch(part)
        if variable:
            assignment, name, value = variable.groups()
            text += assignment + (MASK if is_secret(name, value) else redactor.text(value))
        else:
            text += masked_name(part)
    return text


def _masked_text(redactor: Redactor, text: str, holds: Holds, variable: str | None) -> str:
    if variable and is_secret(variable, text):
        return MASK
    if holds is Holds.FREE_TEXT:
        return redactor.text(text)
    if holds is Holds.COMMAND:
        return redactor.text(masked_line(text))
    if holds is Holds.STACK:
        return masked_spec(text, redactor)
    return masked_name(text)


def masked(model: type, document: Json, redactor: Redactor) -> Json:
    """Return the JSON document of a model as it may be stored."""
    stored: Json = fields.changed(model, document, functools.partial(_masked_text, redactor))
    return stored


def masked_model(result: _Model, redactor: Redactor) -> _Model:
    """Return a copy of a command's result as it may be shown or stored."""
    return result.model_validate(masked(type(result), result.model_dump(mode="json"), redactor))
