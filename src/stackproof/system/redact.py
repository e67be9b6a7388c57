"""Keeps secrets out of everything that is stored or shown."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

MASK = "***"
_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASSW|CREDENTIAL|(?:^|_)(?:API|ACCESS|PRIVATE)?KEY(?:_|$)|(?:^|_)(?:AUTH|PASS|PAT)$"
)
_SECRET_OPTION = re.compile(r"(?i)(?:token|secret|password|passwd|(?:api|access|private)[-_]?key)$")
_URL_LOGIN = re.compile(r"(?<=://)([^/\s@]+)@")
# What well-known services' keys look like, and a value that is printed after a telling name.
_SECRET_VALUE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|(?:github_pat_|glpat-|nvapi-|pypi-|sk-|xox[abprs]-)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)|(?m:^[A-Za-z0-9+/]{64}$)(?<![0-9a-f]{64})"
)
_NAMED_VALUE = re.compile(
    r"(?i)((?:(?:token|secret|passw(?:or)?d|(?:api|access|private|secret)[-_]?key|signature|\bsig)[\"']? ?[=:] ?[\"']?"
    r"|\bBearer |Authorization: (?:Basic|token) ))(?![\d.]+\b)[^\s\"',&*]{6,}"
)
# A shorter value would match ordinary words and numbers all over a log.
_SHORTEST = 6


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.upper()))


def _by_look(text: str) -> str:
    if len(text) < _SHORTEST:
        return text
    return _NAMED_VALUE.sub(rf"\1{MASK}", _SECRET_VALUE.sub(MASK, _URL_LOGIN.sub(MASK + "@", text)))


def masked(env: Mapping[str, str]) -> dict[str, str]:
    return {name: MASK if is_secret(name) else _by_look(value) for name, value in env.items()}


def in_command(words: Sequence[str]) -> dict[str, str]:
    """The values of a command's options and assignments, by name, so that secrets among them are recognised."""
    found: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        pairs = re.findall(r"([\w-]+)=(\S+)", word) + re.findall(r"--([\w-]+) +([^\s-]\S*)", f"{word} {following}")
        # Only a name that ends so: --tokenizer and --max-tokens hold no secret.
        found |= {name.replace("-", "_"): value for name, value in pairs if _SECRET_OPTION.search(name)}
    return found


def masked_command(words: Sequence[str]) -> list[str]:
    values = "|".join(map(re.escape, in_command(words).values()))
    return [re.sub(rf"(?<![^\s=])(?:{values})(?!\S)", MASK, word) if values else word for word in words]


def _hides(key: object, value: object) -> bool:
    """A variable that a stack has set for itself, under a secret's name."""
    return isinstance(value, str) and isinstance(key, str) and key.isupper() and is_secret(key)


class Redactor:
    def __init__(self, envs: Iterable[Mapping[str, str]] = ()) -> None:
        values: set[str] = set()
        for env in (os.environ, *envs):
            for name, value in env.items():
                passwords = [login.rpartition(":")[2] for login in _URL_LOGIN.findall(value)]
                values.update([value] if is_secret(name) else [*passwords, *map(unquote, passwords)])
        self._values = sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True)

    def text(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MASK)
        return _by_look(text)

    def data(self, data: Any) -> Any:
        if isinstance(data, str):
            return self.text(data)
        if isinstance(data, dict):
            return {key: MASK if _hides(key, value) else self.data(value) for key, value in data.items()}
        return [self.data(item) for item in data] if isinstance(data, list) else data
