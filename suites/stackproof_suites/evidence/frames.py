"""Tells the user's own frames in a Python stack from those of installed packages."""

import functools
import re
from typing import Iterable, List, NamedTuple, Optional

_TEXT = re.compile(r"(.*?) \((.*):(\d+)\)")
# Never the place of a job's mistake: torch, even as a source checkout, Python's library, generated code and commands.
_MACHINERY = re.compile(
    r"/(?:torch|horovod|stackproof_suites|torchinductor_[^/]*)/|/lib(?:64)?/python\d[\d.]*t?/(?!(?:site|dist)-packages/)"
    r"|^<|/bin/[^/.]+$"
)
_INSTALLED = re.compile(r"/(?:site|dist)-packages/|\.egg/")


class Frame(NamedTuple):
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        """Return the frame as a snapshot stores it."""
        return f"{self.function} ({self.site})"

    @property
    def site(self) -> str:
        return f"{self.file}:{self.line}"


def parse(stack: Iterable[str]) -> List[Frame]:
    matches = (_TEXT.fullmatch(text) for text in stack)
    return [Frame(match.group(1), match.group(2), int(match.group(3))) for match in matches if match]


@functools.lru_cache(maxsize=None)
def is_machinery(file: str) -> bool:
    return bool(_MACHINERY.search(file))


@functools.lru_cache(maxsize=None)
def is_own(file: str) -> bool:
    return not is_machinery(file) and not _INSTALLED.search(file)


def own(frames: List[Frame]) -> List[Frame]:
    """Return the user's frames. Those of a job that is itself installed are all that are outside torch and Python."""
    not_installed = [frame for frame in frames if is_own(frame.file)]
    return not_installed or [frame for frame in frames if not is_machinery(frame.file)]


def own_site(frames: List[Frame]) -> Optional[str]:
    """Return the innermost line of the user's code."""
    users_frames = own(frames)
    return users_frames[0].site if users_frames else None
