"""The options that commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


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
Runtime = Annotated[RuntimeName, typer.Option(case_sensitive=False, help="Where built stacks run.")]
Device = Annotated[
    DeviceName, typer.Option(case_sensitive=False, help="auto picks CPU only on a host with no NVIDIA GPU.")
]
Ranks = Annotated[
    str | None, typer.Option(metavar="N[,N...]", help="Default: one per GPU, or 2. Benchmarks run on each count.")
]
Gpus = Annotated[str | None, typer.Option(metavar="4,5,6,7", help="The GPUs to use. Default: all.")]
AllowBusy = Annotated[bool, typer.Option("--allow-busy", help="Use GPUs that others are using.")]
Profile = Annotated[
    ProfileName | None, typer.Option(case_sensitive=False, help="Default: standard on GPUs, quick on CPU.")
]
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
