"""Every option of the commands, as it was typed, and each declared once. `--help` reads this, so it stays light.

A field's name is the keyword of the Python API and the key in a stored run, and gives the flag.
"""

# ruff: noqa: RUF009  (`option` makes a dataclass field, which ruff cannot see)
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from stackproof.errors import UsageError, suggest
from stackproof.runtimes import table
from stackproof.runtimes.ssh.options import SshOptions
from stackproof.system.option import Option, declared, option

MOST_TRIALS = 100_000


def _check(value: Any, own: Option) -> None:
    if value is None:
        return
    if own.choices and value not in own.choices:
        raise UsageError(f"{own.flag} has no {value!r}. {suggest(value, own.choices)}")
    if own.minimum is not None and value < own.minimum:
        raise UsageError(f"{own.flag} is {value}, and must be at least {own.minimum}.")
    if own.maximum is not None and value > own.maximum:
        raise UsageError(f"{own.flag} is over the limit of {own.maximum:,}. Give a smaller number.")


@dataclass(frozen=True, kw_only=True)
class Options:
    __pydantic_config__: ClassVar[dict[str, Any]] = {"coerce_numbers_to_str": True}

    @classmethod
    def from_values(cls, values: Mapping[str, object]) -> Self:
        """Check values that are given by name. An unknown name is an error, so none is ever dropped."""
        from pydantic import TypeAdapter, ValidationError

        known = declared(cls)
        for name in values:
            if name not in known:
                raise UsageError(f"There is no option {name!r}. {suggest(name, known)}")
        try:
            options = TypeAdapter(cls).validate_python(dict(values))
        except ValidationError as error:
            first = error.errors()[0]
            raise UsageError(f"The option {first['loc'][0]!r} is not valid: {first['msg']}.") from None
        for name, own in known.items():
            _check(getattr(options, name), own)
        return options

    def stored(self) -> dict[str, Any]:
        """What a run keeps of them, as JSON."""
        values = {name: getattr(self, name) for name, own in declared(self).items() if own.stored}
        return {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}

    def to_reproduce(self) -> list[str]:
        """The flags and values that a command needs, beside a stack and a check, to repeat a finding."""
        words = []
        for name, own in declared(self).items():
            value = getattr(self, name)
            if not own.reproduces or value in (None, "auto") or value is False:
                continue
            if value is True:
                words.append(str(own.flag))
                continue
            for each in value if isinstance(value, list) else [value]:
                words += [str(own.flag), str(each)]
        return words


@dataclass(frozen=True, kw_only=True)
class ResultsOptions(Options):
    results: Path = option("Where runs are stored.", Path("results"), metavar="DIR", stored=False)


@dataclass(frozen=True, kw_only=True)
class FolderOptions(ResultsOptions):
    reports: Path = option("Where reports are written.", Path("reports"), metavar="DIR", stored=False)


@dataclass(frozen=True, kw_only=True)
class ConfigOptions(Options):
    config: Path | None = option("A file like images/matrix.toml.", metavar="FILE", reproduces=True)


@dataclass(frozen=True, kw_only=True)
class StackOptions(ConfigOptions):
    """Those of every command that builds stacks."""

    runtime: str = option("Where stacks run.", table.DEFAULT, choices=table.RUNTIMES, reproduces=True)
    base_image: str | None = option("The image that stacks are built on.", metavar="REF", reproduces=True)


@dataclass(frozen=True, kw_only=True)
class GpuOptions(Options):
    device: str = option(
        "auto picks CPU only on a host with no NVIDIA GPU.", "auto", choices=("auto", "cuda", "cpu"), reproduces=True
    )
    gpus: str | None = option("The GPUs to use. Default: all.", metavar="4,5,6,7", reproduces=True)


@dataclass(frozen=True, kw_only=True)
class ThresholdOptions(Options):
    threshold: str | None = option(
        "The smallest slowdown that counts. Default: 5%.", metavar="PERCENT", reproduces=True
    )


@dataclass(frozen=True, kw_only=True)
class JudgeOptions(ThresholdOptions):
    strict: bool = option("Exit 1 for `inconclusive` too.", False)


@dataclass(frozen=True, kw_only=True)
class LossOptions(Options):
    loss_tolerance: str | None = option(
        "The drift past which a workload's loss is wrong. Default: 10%.", metavar="PERCENT", reproduces=True
    )


@dataclass(frozen=True, kw_only=True)
class CheckOptions(LossOptions, ThresholdOptions, GpuOptions, StackOptions):
    """Those of every command that runs checks."""

    ranks: str | None = option(
        "Default: one per GPU, or 2. Benchmarks run on each count.", metavar="N[,N...]", reproduces=True
    )
    allow_busy: bool = option("Use GPUs that others are using.", False, resume_may_change=True)
    profile: str | None = option(
        "Default: standard on GPUs, quick on CPU.", choices=("quick", "standard", "soak"), reproduces=True
    )
    only: list[str] | None = option("Run only these checks. Repeatable.", metavar="GLOB")
    trials: int | None = option("Trials of each check, whatever the budget.", minimum=1, maximum=MOST_TRIALS)
    timeout: str | None = option("torch's timeout in init and hazard checks.", metavar="SECONDS", reproduces=True)
    sizes: str | None = option("Message sizes, like 1M,64M, or 8:1G for doublings.", metavar="LIST", reproduces=True)
    workload: list[str] | None = option("Also compare your own job. Repeatable.", metavar="COMMAND", reproduces=True)
    duration: str | None = option(
        "End each launch of a workload. Default: 5m.", metavar="TIME", flag="--for", reproduces=True
    )
    output: list[str] | None = option("Compare this file of a workload's. Repeatable.", metavar="FILE", reproduces=True)
    stall: str | None = option("A workload that is still for this long hangs.", metavar="TIME", reproduces=True)
    mount: list[str] | None = option(
        "Give containers a path. Only :rw lets a workload change it. Repeatable.",
        metavar="PATH[:TARGET][:ro|:rw]",
        reproduces=True,
    )


@dataclass(frozen=True, kw_only=True)
class MatrixOptions(FolderOptions, table.RuntimeOptions, JudgeOptions, CheckOptions):
    budget: str | None = option("A limit per stack, like 20m.", metavar="TIME", resume_may_change=True)
    rounds: int | None = option("Launches of the benchmarks, in place of --trials.", minimum=1, maximum=MOST_TRIALS)
    tries: list[str] | None = option("Try this first on a finding. Repeatable.", metavar="VAR=VALUE", flag="--try")
    experiment_budget: str | None = option("Per stack, or 0 for none. Default: half of --budget.", metavar="TIME")
    dtypes: str | None = option("Of fp32, fp16 and bf16.", metavar="LIST", reproduces=True)
    modes: str | None = option("Of pipelined, blocking and graph.", metavar="LIST", reproduces=True)
    control: bool = option("Also run the baseline against itself.", False)
    network: str | None = option(
        "The containers' network; none is loopback only.", choices=("auto", "none", "host"), reproduces=True
    )
    resume: str | None = option("Finish an incomplete run.", metavar="RUN", stored=False)
    repeat: str | None = option("Run the same stacks, options and config afresh.", metavar="RUN", stored=False)


@dataclass(frozen=True, kw_only=True)
class BisectOptions(FolderOptions, table.ClusterOptions, CheckOptions):
    only: list[str] | None = option("Needed unless BAD is broken.", metavar="CHECK")


@dataclass(frozen=True, kw_only=True)
class WatchOptions(FolderOptions, table.ClusterOptions, GpuOptions, StackOptions):
    stall: str = option("This long without progress is a hang.", "600", metavar="SECONDS", reproduces=True)
    duration: str | None = option("End a healthy job as ok.", metavar="SECONDS", flag="--for", reproduces=True)
    no_kill: bool = option("Report a stall, and leave the job running.", False, reproduces=True)
    mount: list[str] | None = option(
        "Give containers a path. Repeatable.", metavar="PATH[:TARGET][:ro]", reproduces=True
    )


@dataclass(frozen=True, kw_only=True)
class AttachOptions(FolderOptions, table.PlaceOptions, ConfigOptions):
    container: str | None = option("The container that the job runs in.", metavar="NAME", reproduces=True)
    slurm_job: str | None = option("A job of Slurm's, on all its nodes.", metavar="ID", reproduces=True)
    pods: str | None = option("The labels of a job's pods.", metavar="SELECTOR", reproduces=True)
    sudo: bool = option("ssh: read the hosts as root.", False, reproduces=True)
    duration: str = option("How long to look for progress.", "10", metavar="SECONDS", flag="--for", reproduces=True)


@dataclass(frozen=True, kw_only=True)
class BuildOptions(ResultsOptions, StackOptions):
    locked: str | None = option("Rebuild exactly the packages of this run.", metavar="RUN")
    standalone: bool = option("Add stackproof to each image, so that it runs by itself.", False)
    tag: str | None = option("Name the image. {name} in it stands for the stack's name.", metavar="TAG")
    push: bool = option("Push it to the registry of its --tag.", False)
    save: Path | None = option("Write the images to one file, for `docker load`.", metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(SshOptions, GpuOptions, ConfigOptions):
    runtime: str = option("With ssh, check the hosts in place of this one.", "auto", choices=("auto", "ssh"))


@dataclass(frozen=True, kw_only=True)
class SelftestOptions(ResultsOptions, StackOptions):
    runtime: str = option("Where the stack runs.", "auto", choices=("auto", "docker", "venv"), reproduces=True)
    gpus: str | None = option("The GPUs to use. Default: all.", metavar="4,5,6,7")
    allow_busy: bool = option("Use GPUs that others are using.", False)
    only: list[str] | None = option("Run only these steps. Repeatable.", metavar="STEP")


@dataclass(frozen=True, kw_only=True)
class CleanOptions(table.PlaceOptions, ConfigOptions):
    runtime: str = option("Clean there, in place of this host.", "auto", choices=("auto", *table.OWN_FILES))


@dataclass(frozen=True, kw_only=True)
class ReportOptions(FolderOptions, LossOptions, JudgeOptions):
    """Those of `report` and `compare`."""

    config: Path | None = option("Take its accepted findings and its tolerances.", metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class RunsOptions(ResultsOptions):
    last: int = option("How many of the latest runs to list.", 20, metavar="N", minimum=1)


@dataclass(frozen=True, kw_only=True)
class ImportOptions(FolderOptions, JudgeOptions):
    collective: str | None = option("For logs that do not show it.", metavar="NAME")
    ranks: int | None = option("For logs that do not show it.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class PublishOptions(ResultsOptions):
    branch: str | None = option("Of the remote. Default: gh-pages.", metavar="NAME")
    folder: Path = option("Put the site in this folder of DEST.", Path(), metavar="NAME")
    redact: bool = option("Remove host names, users, addresses and paths.", False)
    with_output: bool = option("Also publish what your own job printed.", False)
