"""The options that commands share, and the reading of those that are lists."""

import os
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stackproof import paths, units
from stackproof.errors import UsageError, suggest
from stackproof.settings import DTYPES, MODES, ladder
from stackproof.stacks import config as config_file
from stackproof.stacks.spec import check_variable
from stackproof.store import Change

MOST_RANKS_PER_NODE = 256


class RuntimeName(StrEnum):
    auto = "auto"
    docker = "docker"
    venv = "venv"
    slurm = "slurm"


class DeviceName(StrEnum):
    auto = "auto"
    cuda = "cuda"
    cpu = "cpu"


class ProfileName(StrEnum):
    quick = "quick"
    standard = "standard"
    soak = "soak"


Stacks = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[STACK]...",
        help="torch=2.7.1[,cuda=12.6][,nccl=2.27.7], ngc:25.06, image:REF or python:PATH, each with optional "
        ",name=NAME and ,env.VAR=VALUE. The first is the baseline. Default: the config's matrix.",
    ),
]
ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A file like images/matrix.toml.")]
Runtime = Annotated[RuntimeName, typer.Option(help="Where built stacks run.")]
Device = Annotated[DeviceName, typer.Option(help="auto picks CPU only on a host with no NVIDIA GPU.")]
Ranks = Annotated[
    str | None, typer.Option(metavar="N[,N...]", help="Default: one per GPU, or 2. Benchmarks run on each count.")
]
Gpus = Annotated[str | None, typer.Option(metavar="4,5,6,7", help="The GPUs to use. Default: all.")]
AllowBusy = Annotated[bool, typer.Option("--allow-busy", help="Use GPUs that others are using.")]
Profile = Annotated[ProfileName | None, typer.Option(help="Default: standard on GPUs, quick on CPU.")]
Trials = Annotated[int | None, typer.Option(min=1, help="Trials of each check, whatever the budget.")]
Timeout = Annotated[str | None, typer.Option(metavar="SECONDS", help="torch's timeout in init and hazard checks.")]
Sizes = Annotated[str | None, typer.Option(metavar="LIST", help="Message sizes, like 1M,64M, or 8:1G for doublings.")]
BaseImage = Annotated[str | None, typer.Option(metavar="REF", help="The image that stacks are built on.")]
Results = Annotated[Path, typer.Option(metavar="DIR", help="Where runs are stored.")]
Reports = Annotated[Path, typer.Option(metavar="DIR", help="Where reports are written.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and stop.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout, and all else on stderr.")]
Strict = Annotated[bool, typer.Option("--strict", help="Exit 1 for `inconclusive` too.")]
Threshold = Annotated[
    str | None, typer.Option(metavar="PERCENT", help="The smallest slowdown that counts. Default: 5%.")
]


def load_config(path: Path | None, base_image: str | None) -> config_file.Config:
    config = config_file.load(path)
    config.base_image = base_image or config.base_image
    return config


def check_writable(folder: Path, option: str) -> None:
    existing = paths.nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(
            f"{folder} cannot be written: {existing} is not a writable folder. Choose another with {option}."
        )


def repeated(given: Mapping[str, object]) -> list[str]:
    """The options that were given, as a command that repeats a finding needs them."""
    values = {name: value if isinstance(value, list) else [value] for name, value in given.items()}
    return [word for name, own in values.items() for v in own if v not in (None, "auto") for word in (name, str(v))]


def tries(texts: list[str]) -> list[Change]:
    changes = []
    for name, equals, value in (text.partition("=") for text in texts):
        if not equals:
            raise UsageError(f"--try {name} has no value. Write it like --try NCCL_P2P_DISABLE=1.")
        check_variable(name.strip())
        changes.append(Change(env={name.strip(): value}))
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
    found = set()
    for word in _words(text):
        first, _, last = word.partition(":")
        low, high = units.parse_bytes(first), units.parse_bytes(last or first)
        if not 4 <= low <= high:
            raise UsageError(f"--sizes {word!r} must start at 4 bytes or more and go up, like 8:1G or 1M,64M.")
        found.update(ladder(low, high, 2))
    return sorted(found)


def dtypes(text: str | None) -> list[str]:
    names = [DTYPES.get(word, word) for word in _words(text)]
    for name in set(names) - set(DTYPES.values()):
        raise UsageError(f"--dtypes has no {name!r}. {suggest(name, DTYPES)}")
    return list(dict.fromkeys(names))


def modes(text: str | None) -> list[str]:
    for name in set(_words(text)) - set(MODES):
        raise UsageError(f"--modes has no {name!r}. {suggest(name, MODES)}")
    return _words(text)
