"""Keeps secrets out of everything that is stored or shown."""

import contextlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import quote, unquote

from stackproof.system import secret_forms
from stackproof.system.secret_forms import MASK as MASK
from stackproof.system.secret_names import is_secret as is_secret
from stackproof.system.text import strip_ansi

_URL = re.compile(r"://\S+")
_SCRIPT_FLAG = re.compile(r"-[a-z]{0,3}c|--wrap|--command")
_QUOTING = re.compile(r"""["'\\]""")
_SHELLS_QUOTE = "'\"'\"'"
# A shorter value would match ordinary words and numbers all over a log.
_SHORTEST = 6
_SHORTEST_LINE = 16  # of a value that has several
_SHORTEST_CUT = 200  # no message or log is cut shorter than this


def masked_name(name: str) -> str:
    """Mask the credentials of any URL in a name, such as an image's or a package's."""
    return _URL.sub(lambda url: secret_forms.masked(url[0]), name) if "://" in name else name


def masked(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with their secrets masked."""
    return {name: MASK if is_secret(name, value) else secret_forms.masked(value) for name, value in env.items()}


def _written_in(command: str) -> list[str]:
    """Return the secrets of a shell command, as they are spelt there. A reference to a variable is no secret."""
    named = [command[begin:end] for begin, end in secret_forms.named_values(command, in_output=False)]
    return named + _url_passwords(command)


def _url_passwords(text: str) -> list[str]:
    """Return the passwords in a text's URLs, or the whole login where that is a token."""
    logins = (text[begin:end] for begin, end in secret_forms.url_logins(text))
    passwords = [login.split(":", 1)[-1] for login in logins]
    return list(filter(secret_forms.is_value, {*passwords, *map(unquote, passwords)}))


def in_line(command: str) -> list[str]:
    """Return the secrets of a shell command, both as they are spelt and as its program gets them."""
    written = _written_in(command)
    unquoted: list[str] = []
    for secret in filter(_QUOTING.search, written):
        for quote_mark in ("", "'", '"'):  # any of which may have stood around the secret
            with contextlib.suppress(ValueError):
                unquoted += shlex.split(quote_mark + secret + quote_mark)[:1]
    return written + unquoted


def _without(secrets: Iterable[str], command: str) -> str:
    """Mask each secret that stands in the command as a word of its own."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            command = re.sub(rf"""(?<![^\s='"]){re.escape(secret)}(?![^\s;&|'"])""", MASK, command)
    return command


def masked_line(command: str) -> str:
    """Mask the secrets in a shell command."""
    return _without(_written_in(command), secret_forms.masked(command, in_output=False))


def _spans_by_word(words: Sequence[str]) -> Iterator[list[secret_forms.Span]]:
    """Yield where each word of a command has a secret, by its own form or by the words before it."""
    # Each word is joined as one piece, so that a value with spaces or quotes is taken whole.
    line = " ".join(re.sub(r"""[\s"'\\,;&|)\]}]""", "_", word) for word in words)
    by_context = list(secret_forms.named_values(line, in_output=False))
    start = 0
    for before, word in itertools.pairwise(["", *words]):
        spans = secret_forms.spans_in(word, in_output=False)
        # A script or a document has its own spaces and commas, and so has been read rightly as it stands.
        if not (_SCRIPT_FLAG.fullmatch(before) or word.startswith(("{", "--wrap="))):
            spans += [(begin - start, end - start) for begin, end in by_context if 0 <= begin - start < len(word)]
        yield spans
        start += len(word) + 1


def in_command(words: Sequence[str]) -> list[str]:
    """Return the secrets among the words of a command."""
    secrets = []
    for word, spans in zip(words, _spans_by_word(words), strict=True):
        secrets += [word[begin:end] for begin, end in spans]
    for word in words:
        secrets += in_line(word)
    return list(dict.fromkeys(secrets))


def masked_command(words: Sequence[str]) -> list[str]:
    """Mask the secrets among the words of a command."""
    secrets = in_command(words)
    by_word = zip(words, _spans_by_word(words), strict=True)
    return [_without(secrets, secret_forms.masked_spans(word, spans)) for word, spans in by_word]


def could_be(masked_text: str, text: str) -> bool:
    """Tell whether masking something in `text` could have given `masked_text`."""
    return bool(re.fullmatch(".+".join(map(re.escape, masked_text.split(MASK))), text, re.DOTALL))


def _secrets_in(name: str, value: str) -> list[str]:
    """Return the whole value of a secret variable, or the secrets in another one's URLs and options."""
    return [value] if is_secret(name, value) else _written_in(value)


def _spellings(secret: str) -> Iterator[str]:
    """Yield a secret as it is, as Python, JSON, a URL and a shell's trace write it, and line by line."""
    yield secret
    yield repr(secret)[1:-1]
    yield json.dumps(secret)[1:-1]
    yield quote(secret, safe="", errors="replace")
    yield secret.replace("'", _SHELLS_QUOTE)
    yield secret.replace("'", "'\\''")
    for line in map(str.strip, secret.splitlines()):
        if len(line) >= _SHORTEST_LINE:
            yield line


class Redactor:
    """Masks `secrets`, those of this process's environment and of `envs`, and whatever has the form of one."""

    def __init__(
        self, envs: Iterable[Mapping[str, str]] = (), secrets: Iterable[str] = (), own_environment: bool = True
    ) -> None:
        known = set(secrets)
        if own_environment:
            envs = [os.environ, *envs]
        for env in envs:
            for name, value in env.items():
                known.update(_secrets_in(name, value))
        spellings: set[str] = set()
        for secret in known:
            if len(secret) >= _SHORTEST:
                spellings.update(_spellings(secret))
        self._values = sorted(spellings, key=len, reverse=True)

    def _without_halves(self, text: str) -> str:
        """Mask the part of a secret that is left where a long message or the tail of a log was cut."""
        for value in self._values:
            begin = text.find(value[:_SHORTEST], max(len(text) - len(value), 0))
            if begin >= 0 and value.startswith(text[begin:]):
                text = text[:begin] + MASK
            begin = value.find(text[:_SHORTEST])
            if begin >= 0 and text.startswith(value[begin:]):
                text = MASK + text[len(value) - begin :]
        return text

    def text(self, text: str) -> str:
        if len(text) < _SHORTEST:
            return text
        if "\x1b" in text:  # a colour may stand between a name and its value
            text = strip_ansi(text)
        may_be_cut = len(text) >= _SHORTEST_CUT
        for value in self._values:
            text = text.replace(value, MASK)
        return secret_forms.masked(self._without_halves(text) if may_be_cut else text)
