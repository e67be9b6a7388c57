"""A stack's pip= and requirements=, as files that install anywhere and hold no credential."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from stackproof.errors import UsageError
from stackproof.stacks.spec import Stack
from stackproof.system.redact import Redactor, masked_name
from stackproof.system.text import read_text

WANTED = "requirements.txt"
CONSTRAINTS = "constraints.txt"
ARCHIVES = "archives"  # the folder of the local wheels, beside the two lists
LARGEST_BYTES = 4 << 20
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NAME = re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*)\s*(?P<extras>\[[^\]]*\])?\s*(?:[=<>~!(@;]|--|$)")
_WHEEL_ADDRESS = re.compile(r"https?://\S*/(?P<name>\w+)-[^/\s]*\.whl(?P<extras>\[[^\]]*\])?\S*")
# Each release of torch brings its own releases of these, so a file's lines for them are left out.
_COMES_WITH_TORCH = re.compile(
    r"torch|(?:pytorch-)?triton|cuda-(?:bindings|toolkit)"
    r"|nvidia-(?:cublas|cuda-(?:cupti|nvrtc|runtime)|cudnn|cufft|cufile|curand|cusolver|cusparse|cusparselt|nccl"
    r"|nvjitlink|nvshmem|nvtx)(?:-cu\d+)?"
)
# Each release of these fits only some releases of torch, so the installer chooses the release.
_FOLLOWS_TORCH = re.compile(r"torch(?:vision|audio|text)|xformers|sympy")
_LOCAL = re.compile(
    r"(?:[\w.-]+(?:\[.*\])?\s*@\s*)?(?:file:(?://)?)?(?P<path>[./~][^;\[]*|[^:;\[]+\.(?:whl|zip|tar\.gz)(?![\w.-]))(.*)"
)


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass
class Requirements:
    """A stack's added packages. `public` and `private` hold lines by the name of their file."""

    public: dict[str, list[str]] = field(default_factory=lambda: {WANTED: [], CONSTRAINTS: []})
    private: dict[str, list[str]] = field(default_factory=lambda: {WANTED: [], CONSTRAINTS: []})  # never in a layer
    archives: dict[str, Path] = field(default_factory=dict)  # by their names
    options: dict[str, list[str]] = field(default_factory=dict)  # pip's option -> its values in the files
    set_aside: list[str] = field(default_factory=list)  # the packages whose pins in the files do not count
    newest: list[str] = field(default_factory=list)  # today's releases of the packages that are not pinned

    def identity(self) -> list[object]:
        """Return all that decides the result of the install. A new password does not change it."""
        private = [Redactor().text(line) for lines in self.private.values() for line in lines]
        archives = [(name, _digest(path)) for name, path in self.archives.items()]
        return [self.public, private, archives, self.options.get("--trusted-host"), *self.newest]


def _expanded(line: str, where: str) -> str:
    for name in _VARIABLE.findall(line):
        if name not in os.environ:
            raise UsageError(f"{where} uses the variable {name}, which is not set. Export it.")
    return _VARIABLE.sub(lambda match: os.environ[match[1]], line)


def _may_hold_a_login(line: str) -> bool:
    has_url_with_query = bool(re.search(r"://\S+\?", line))
    return has_url_with_query or masked_name(line) != line


class _Reader:
    def __init__(self) -> None:
        self.requirements = Requirements()
        self._read: set[tuple[Path, str]] = set()

    def file(self, path: Path, into: str) -> None:
        path = Path(os.path.expanduser(path))
        if (path.resolve(), into) in self._read:
            return
        self._read.add((path.resolve(), into))
        text = read_text(path, LARGEST_BYTES, "Is it a requirements file?")
        for line in re.sub(r"\\[ \t]*\n", " ", text).splitlines():
            line = re.sub(r"(?:^|\s)#.*", "", line).strip()
            line = self._without_torchs_pins(line, into)
            if line:
                self.line(line, path.parent, str(path), into)

    def _without_torchs_pins(self, line: str, into: str) -> str:
        """Set aside a pin of torch or of a companion, so that one file serves stacks with different releases."""
        if line == "--require-hashes":  # a line without its pin has no hash. The other lines' hashes still count
            return ""
        named = _NAME.match(line) or _WHEEL_ADDRESS.fullmatch(line)
        name = canonicalize_name(named["name"]) if named else ""
        if _COMES_WITH_TORCH.fullmatch(name):
            if line != "torch":
                self.requirements.set_aside.append(name)
            return ""
        is_built_from_source = "git+" in line
        if not named or not _FOLLOWS_TORCH.fullmatch(name) or is_built_from_source:
            return line
        pin, semicolon, marker = line.partition(" --")[0].partition(";")
        if re.search(r"[=<>@/]", pin):
            self.requirements.set_aside.append(name)
        return f"{name}{named['extras'] or ''}{semicolon}{marker}".strip() if into == WANTED else ""

    def _archive(self, name: str, folder: Path, where: str) -> str:
        """Take a local file along, and give the path that it will have."""
        given = Path(os.path.expanduser(name.strip()))
        path = next((place for place in (folder / given, given) if place.exists()), None)
        if not path:
            raise UsageError(f"{where} names {name}, and there is no such file. Check the path.")
        if not path.is_file():
            raise UsageError(
                f"{where} names the folder {name}, and only wheels and archives are copied into a stack. "
                "Make one with `pip wheel --no-deps`, or use dockerfile:PATH."
            )
        self.requirements.archives[path.name] = path
        return f"./{ARCHIVES}/{path.name}"

    def _package(self, line: str, folder: Path, where: str) -> str:
        local = _LOCAL.fullmatch(line)
        if local:
            return self._archive(local["path"], folder, where) + local[2].replace(";", " ;")
        try:
            if "://" not in line:
                Requirement(line.partition(" --")[0].strip())  # hashes may follow the requirement
        except InvalidRequirement:
            raise UsageError(
                f"{where} has {masked_name(line)[:100]!r}, which is not a requirement. "
                "Write one package at a time, like humanize or humanize==4.9.0."
            ) from None
        return line

    def line(self, written: str, folder: Path, where: str, into: str) -> None:
        line = _expanded(written, where)
        option = _OPTION.fullmatch(line)
        name, value = option.groups() if option else ("", line)
        if name in ("-r", "--requirement", "-c", "--constraint") and "://" not in value:
            self.file(folder / value.strip("\"'"), CONSTRAINTS if name in ("-c", "--constraint") else into)
            return
        if name in ("-f", "--find-links") and "://" not in value:
            raise UsageError(f"{where} looks for packages in the folder {value}. Name each wheel's file instead.")
        if name in ("", "-e", "--editable"):
            line = self._package(value, folder, where)
        else:
            self.requirements.options.setdefault(name, []).append(value)
        if _VARIABLE.search(written) or _may_hold_a_login(line):
            self.requirements.private[into].append(line)
        else:
            self.requirements.public[into].append(line)


def read(stack: Stack) -> Requirements:
    """Read a stack's added packages. Raise UsageError for what cannot be read or is no requirement."""
    reader = _Reader()
    for path in stack.requirements:
        reader.file(Path(path), WANTED)
    for package in stack.pip:
        reader.line(package, Path(), "pip=", WANTED)
    return reader.requirements


def notes_on_pins(stacks: Sequence[Stack]) -> list[str]:
    """Say which pins of the stacks' files are set aside."""
    notes = []
    for stack in stacks:
        names = sorted(set(read(stack).set_aside), key=lambda name: (not name.startswith("torch"), name))
        if names:
            notes.append(
                f"These pins of {' and '.join(stack.requirements)} are set aside, so that each stack keeps its own "
                f"torch and gets the releases that go with it: {', '.join(names)}."
            )
    return list(dict.fromkeys(notes))
