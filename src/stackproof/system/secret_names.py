"""Tells by its name whether a variable, an option or a printed setting holds a secret."""

import enum
import functools
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These mean a secret wherever they stand in a name, also run together with another word, as in PGPASSWORD.
_PASSWORD = re.compile(r"passw(?:or)?ds?$|passphrase$|^sshpass$")
_PLAINLY_SECRET = re.compile(r"secrets?$|credentials?$|(?:api|access|private|secret|account)_?(?:key|token)s?$")
_TOKEN = re.compile(r"token$|^key$|^webhook$")
# These count only as the last word. PWD alone is the shell's folder.
_LAST_PASSWORD = ("pass", "pwd", "pw")
_LAST_TOKEN = ("auth", "pat", "cookie", "signature", "sig", "sas")
_SEVERAL_TOKENS = re.compile(r"(?:auth|bearer|github|hf)_?tokens$")
# The word before a token, a key or a pass that makes it a language model's, a table's or an algorithm's.
_ORDINARY_KIND = re.compile(
    r"eos|bos|eod|pad|unk|sep|cls|mask|stop|start|end|special|image|next|first|last|per|max|min|num|moe"
    r"|sort|json|jsonl|text|label|metric|input|output|prompt|column|partition|cache|public|missing|unexpected|barrier"
    r"|forward|backward|single|two|multi"
)
# The word before a key that makes it likely to be the key of a dictionary, or the seed of a random generator.
_KEY_OF_DATA = re.compile(
    r"(?:data|dataset|split|subset|sample|batch|shard|row|record|item|field|feature|target|source|class|group|index"
    r"|id|name|title|content|context|question|answer|response|completion|message|chat|caption|chosen|rejected"
    r"|audio|video|obs|observation|action|reward|train|val|valid|validation|eval|test|loss|score|monitor"
    r"|model|state|dict|param|weight|layer|optimizer|checkpoint|ckpt|config|task|join|merge|lookup|filter|primary"
    r"|rng|prng|random|seed|shuffle|dropout)s?"
)
# A few short words, or a seed. A key that a service has issued looks like neither.
_FIELD_OR_SEED = re.compile(r"[A-Za-z][a-z]{0,14}(?:[_./-][a-z]{1,15}){0,3}(?:_?\d{1,2})?|\d{1,10}")
# The last word of a name that says something about a secret, and does not hold it.
_ABOUT = re.compile(r"file|path|dir|sock|stdin|limit|length|len|count|size|budget|type|ttl|timeout|error")


class Kind(enum.Enum):
    TOKEN = enum.auto()
    PASSWORD = enum.auto()  # which a person chose, so it may be a number or have spaces
    DATA_KEY = enum.auto()  # a secret only if its value is neither a field's name nor a seed


def _kind_by_word(words: list[str], place: int, is_variable: bool) -> Kind | None:
    """Return the kind of secret that one word of a name stands for, if any."""
    word = words[place]
    before = words[place - 1] if place else ""
    pair = f"{before}_{word}"
    is_last = place == len(words) - 1
    if _PASSWORD.search(word):
        return Kind.PASSWORD
    if _PLAINLY_SECRET.search(pair) or _SEVERAL_TOKENS.search(pair):
        return Kind.TOKEN
    if _ORDINARY_KIND.fullmatch(before):
        return None
    is_shell_folder = word == "pwd" and not before
    if is_last and word in _LAST_PASSWORD and not is_shell_folder:
        return Kind.PASSWORD
    if is_last and word in _LAST_TOKEN:
        return Kind.TOKEN
    # HF_TOKEN_WRITE is a token, but --token-dropout is none.
    if _TOKEN.search(word) and (is_last or is_variable):
        return Kind.DATA_KEY if word == "key" and _KEY_OF_DATA.fullmatch(before) else Kind.TOKEN
    return None


@functools.lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind | None:
    """Return what a name such as DB_PASS, wandb-key or apiKey holds, or None if that is no secret."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or _ABOUT.fullmatch(words[-1]):
        return None
    kinds = [_kind_by_word(words, place, name.isupper()) for place in range(len(words))]
    for kind in reversed(kinds):
        if kind in (Kind.TOKEN, Kind.PASSWORD):
            return kind
    return Kind.DATA_KEY if Kind.DATA_KEY in kinds else None


def is_harmless(kind: Kind, value: str) -> bool:
    """Tell whether a value shows that its name holds no secret after all, as in --dataset-key train."""
    return kind is Kind.DATA_KEY and bool(_FIELD_OR_SEED.fullmatch(value))


def is_secret(variable: str, value: str = "") -> bool:
    """Tell whether an environment variable holds a secret. Without its value, tell whether it may."""
    kind = kind_of(variable.upper())
    return kind is not None and not is_harmless(kind, value)
