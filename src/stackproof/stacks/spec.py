"""A stack as the user writes it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from packaging.version import InvalidVersion, Version

from stackproof.errors import UsageError, suggest
from stackproof.system.redact import masked

FORMS = "Write torch=2.7.1[,cuda=12.6][,nccl=2.27.7], ngc:25.06, image:REF or python:PATH."
VERSION_KEYS = ("torch", "cuda", "nccl", "python")
UNSET = ("default", "bundled")
IMAGE_FILES = (".sif", ".sqsh")
_BUILD = re.compile(r"\+(cu\d+|cpu)$", re.IGNORECASE)
LONGEST_STACK = 10_000
_IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@-]*")


@dataclass(frozen=True)
class Stack:
    kind: Literal["built", "image", "python"]
    spec: str  # as written, without its name and with secrets masked
    label: str | None = None
    ref: str = ""  # an image or an interpreter
    torch: str = ""
    cuda: str | None = None
    nccl: str | None = None
    python: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    control: bool = False
    shm_size: str | None = None  # in place of the config's, for an experiment

    @property
    def is_file(self) -> bool:
        return self.kind == "image" and self.ref.endswith(IMAGE_FILES)

    @property
    def name(self) -> str:
        return self.label or self.spec


def check_variable(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise UsageError(f"{name!r} is not the name of an environment variable. Use letters, digits and _.")


def version(key: str, text: str) -> str | None:
    """A version in its normal form, or None for the default."""
    text = text.strip().strip("=\"'").lower()
    if text in UNSET and key != "torch":
        return None
    if key == "cuda" and text == "cpu":
        return text
    short = re.fullmatch(r"(?:cu(?:da)?[ -]?)?(\d\d?)\.?(\d)", text)  # such as cu126
    if key == "cuda" and len(text) > 2 and short:
        text = f"{short[1]}.{short[2]}"
    try:
        parsed = Version(text)
    except InvalidVersion:
        example = {"torch": "2.7.1", "cuda": "12.6", "nccl": "2.27.7", "python": "3.11"}[key]
        raise UsageError(f"{text!r} is not a {key} version. Write it like {key}={example}.") from None
    if parsed.local and not (key == "torch" and _BUILD.search(text)):
        raise UsageError(f"{key}={text} names a build that cannot be installed. Write {key}={parsed.base_version}.")
    if key == "nccl" and parsed.post is not None and "post" not in text:  # 2.27.7-1, as NVIDIA's packages have it
        return parsed.base_version
    return f"{parsed.major}.{parsed.minor}" if key == "cuda" else parsed.public


def _fields(text: str) -> list[str]:
    """Split at commas, except those inside a value, as in env.NCCL_IB_HCA=mlx5_0,mlx5_1."""
    parts: list[str] = []
    for piece in text.split(","):
        inside = parts and parts[-1].lower().startswith(("env.", "python:")) and not re.match(r"\s*[\w.-]+\s*=", piece)
        if inside:
            parts[-1] += "," + piece
        elif piece.strip():
            parts.append(piece.strip())
    return parts


def _form(head: str) -> Stack:
    form, _, ref = head.partition(":")
    form = form.strip().lower()
    ref = ref.strip()
    if form == "ngc":
        ref = ref.lower().removeprefix("pytorch:").removeprefix("v")
        if not re.fullmatch(r"\d\d\.\d\d(-py3[\w.-]*)?", ref):
            raise UsageError(f"{head!r} is not an NGC release. Write it like ngc:25.06.")
        return Stack("image", "", ref=f"nvcr.io/nvidia/pytorch:{ref}{'' if '-' in ref else '-py3'}")
    if head.endswith(IMAGE_FILES):
        return Stack("image", "", ref=ref if form == "image" else head)
    if form == "image" and _IMAGE.fullmatch(ref):
        return Stack("image", "", ref=ref)
    if form == "python" and ref:
        return Stack("python", "", ref=ref)
    hint = suggest(form, ["ngc", "image", "python", "torch"], "") if ref else ""
    hint = f"If it is an image, write image:{head}." if "/" in form and _IMAGE.fullmatch(head) else hint
    raise UsageError(" ".join(filter(None, (f"{head!r} is not a stack.", hint, FORMS))))


class _Settings(NamedTuple):
    values: dict[str, str]
    env: dict[str, str]
    shown: list[str]  # as they go into the stack's spec: without its name, and with secrets masked


def _settings(parts: Sequence[str], keys: Sequence[str]) -> _Settings:
    """Read KEY=VALUE parts, each of which is a variable or has one of these keys."""
    found = _Settings({}, {}, [])
    for part in parts:
        written, equals, value = part.partition("=")
        written = written.strip()
        key = written.lower()
        if key.startswith("env.") and equals:
            name = written[len("env.") :]
            check_variable(name)
            found.env[name] = value.strip()
            found.shown.append(f"env.{name}={masked(found.env)[name]}")
        elif key not in keys:
            raise UsageError(f"A stack of this form has no setting {key!r}. {suggest(key, [*keys, 'env.VAR'])}")
        elif key in found.values or not value.strip("= "):
            raise UsageError(f"Give {key} one value in a stack, as in {key}=VALUE.")
        elif key == "name":
            found.values[key] = value.strip()
        else:
            found.values[key] = value.strip("= ")
            found.shown.append(f"{key}={found.values[key]}")
    return found


def _built(settings: _Settings) -> Stack:
    values = settings.values
    if "torch" not in values:
        raise UsageError(f"{','.join(settings.shown)!r} names no torch release. {FORMS}")
    versions = {key: version(key, values[key]) for key in VERSION_KEYS if key in values}
    cuda = versions.get("cuda")
    if build := _BUILD.search(values["torch"]):  # as in 2.7.1+cu126
        built_for = version("cuda", build[1])
        if cuda not in (None, built_for):
            raise UsageError(f"torch={values['torch']} and cuda={values['cuda']} disagree. Leave out one of them.")
        cuda = built_for
    torch = versions["torch"] or ""
    return Stack("built", "", torch=torch, cuda=cuda, nccl=versions.get("nccl"), python=versions.get("python"))


def parse(text: str) -> Stack:
    if len(text) > LONGEST_STACK or "\0" in text:
        raise UsageError(
            f"A stack is at most {LONGEST_STACK:,} characters, without NUL. Put its variables under [env]."
        )
    head, *rest = _fields(text) or [""]
    if re.match(r"[\w.]+\s*=", head):
        settings = _settings([head, *rest], ("name", *VERSION_KEYS))
        stack = _built(settings)
        shown = settings.shown
    else:
        stack = _form(head)
        settings = _settings(rest, ("name",))
        shown = [head, *settings.shown]
    return replace(stack, spec=",".join(shown), label=masked(settings.values).get("name"), env=settings.env)


def with_unique_names(stacks: Sequence[Stack]) -> list[Stack]:
    """A stack may be listed twice, to compare it with itself, but a chosen name must be unique."""
    named: list[Stack] = []
    for stack in stacks:
        taken = {other.name for other in named}
        if stack.name in taken:
            if stack.label:
                raise UsageError(f"Two stacks are named {stack.name!r}. Give each its own name=.")
            free = (f"{stack.name} #{n}" for n in range(2, len(stacks) + 2))
            stack = replace(stack, label=next(name for name in free if name not in taken))
        named.append(stack)
    return named
