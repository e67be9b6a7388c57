"""Reads the values of options."""

import os
import tempfile
from pathlib import Path

from stackproof.config import Config
from stackproof.errors import UsageError, suggest
from stackproof.options.commands import FolderOptions
from stackproof.options.runtimes import OWN_FILES
from stackproof.planning.settings import DTYPES, MODES, ladder
from stackproof.stacks import config_file
from stackproof.stacks.spec import check_variable
from stackproof.store import SettingChange
from stackproof.system import own_image, paths, units

MOST_RANKS_PER_NODE = 256


def load_config(path: Path | None, base_image: str | None) -> Config:
    config = config_file.load(path)
    config.base_image = base_image or config.base_image
    return config


def check_writable(folder: Path, option: str) -> None:
    own_image.refuse_unmounted(folder)
    existing = paths.nearest_existing(folder)
    try:
        # Not os.access, which asks for root where a standalone image writes as another user.
        tempfile.TemporaryFile(dir=existing).close()
    except OSError:
        raise UsageError(
            f"{folder} cannot be written: {existing} is not a writable folder. Choose another with {option}."
        ) from None


def check_folders(options: FolderOptions) -> None:
    check_writable(options.results, "--results")
    check_writable(options.reports, "--reports")


def tries(texts: list[str]) -> list[SettingChange]:
    changes = []
    for name, equals, value in (text.partition("=") for text in texts):
        if not equals:
            raise UsageError(f"--try {name} has no value. Write it like --try NCCL_P2P_DISABLE=1.")
        check_variable(name.strip())
        changes.append(SettingChange(env={name.strip(): value}))
    return changes


def _words(text: str | None) -> list[str]:
    return list(dict.fromkeys(word.strip().lower() for word in (text or "").split(",") if word.strip()))


def threshold(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = 0
    if not 0 < percent < 1000:
        raise UsageError(f"--threshold {text!r} is not a percentage. Write it like 5%.")
    if percent < 1 and "%" not in text:
        raise UsageError(
            f"--threshold {text} could be a fraction or a percentage. Write {percent * 100:g}% or {text}%."
        )
    return percent / 100


def rank_counts(text: str | None, gpus: int, nodes: int = 1) -> list[int]:
    words = _words(text) or [str(max((gpus or 2) * nodes, 2))]
    if not all(word.isdecimal() and int(word) >= 2 for word in words):
        raise UsageError(
            f"--ranks {text!r} must be whole numbers from 2 up, like 8 or 2,4,8: one rank tests no communication."
        )
    counts = sorted({int(word) for word in words})
    if gpus and counts[-1] > max(gpus * nodes, 2):
        raise UsageError(
            f"--ranks {counts[-1]} needs a GPU per rank, and there are {gpus * nodes}. Lower it, or use more."
        )
    if counts[-1] > MOST_RANKS_PER_NODE * nodes:
        raise UsageError(f"--ranks {counts[-1]} is over the limit of {MOST_RANKS_PER_NODE} per node. Lower it.")
    if any(count % nodes for count in counts):
        raise UsageError(f"--ranks counts all nodes together, so it must be a multiple of {nodes}, like {2 * nodes}.")
    return counts


def sizes(text: str | None) -> list[int]:
    in_bytes = set()
    for word in _words(text):
        first, _, last = word.partition(":")
        low = units.parse_bytes(first)
        high = units.parse_bytes(last or first)
        if not 4 <= low <= high:
            raise UsageError(f"--sizes {word!r} must start at 4 bytes or more and go up, like 8:1G or 1M,64M.")
        in_bytes.update(ladder(low, high, 2))
    return sorted(in_bytes)


def dtypes(text: str | None) -> list[str]:
    names = [DTYPES.get(word, word) for word in _words(text)]
    for name in names:
        if name not in DTYPES.values():
            raise UsageError(f"--dtypes has no {name!r}. {suggest(name, DTYPES)}")
    return list(dict.fromkeys(names))


def modes(text: str | None) -> list[str]:
    for name in _words(text):
        if name not in MODES:
            raise UsageError(f"--modes has no {name!r}. {suggest(name, MODES)}")
    return _words(text)


def mount(text: str, runtime: str = "") -> str:
    source, *rest = text.split(":")
    source = os.path.abspath(os.path.expanduser(source))
    if rest in ([], ["ro"], ["rw"]):
        rest.insert(0, source)
    if runtime not in OWN_FILES and not os.path.exists(source):
        raise UsageError(f"--mount {text}: there is no {source} on this host.")
    if not rest[0].startswith("/") or rest[1:] not in ([], ["ro"], ["rw"]):
        raise UsageError(f"--mount {text} is not of the form PATH[:/path/in/container][:ro|:rw].")
    return ":".join([source, *rest])
