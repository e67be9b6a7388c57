"""Slurm's options of `matrix`. Each wins over the key of the same name under [slurm] in the config."""

# ruff: noqa: RUF009  (`option` makes a dataclass field, which ruff cannot see)
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stackproof.errors import UsageError
from stackproof.system.option import declared, option

if TYPE_CHECKING:
    from stackproof.stacks.config import Config


@dataclass(frozen=True, kw_only=True)
class SlurmOptions:
    nodes: int | None = option("Slurm: default 2, or all of the allocation.", minimum=1, reproduces=True)
    partition: str | None = option(
        "Slurm: for a new allocation.", metavar="NAME", reproduces=True, resume_may_change=True
    )
    account: str | None = option(
        "Slurm: for a new allocation.", metavar="NAME", reproduces=True, resume_may_change=True
    )
    time: str | None = option("Slurm: default from the budgets.", metavar="LIMIT", resume_may_change=True)
    gpus_per_node: str | None = option("Slurm: GPUs to ask for.", metavar="[TYPE:]N", reproduces=True)
    container: str | None = option(
        "Slurm: how stacks run on the nodes.", choices=("auto", "pyxis", "apptainer", "venv"), reproduces=True
    )
    slurm_option: list[str] | None = option(
        "Slurm: one more for salloc. Repeatable.", metavar="OPTION", reproduces=True, resume_may_change=True
    )

    def apply_slurm_options(self, runtime: str, config: "Config") -> None:
        options = declared(SlurmOptions)
        given = {name: getattr(self, name) for name in options if getattr(self, name)}
        if given and runtime != "slurm":
            raise UsageError(f"{options[next(iter(given))].flag} is for Slurm. Add --runtime slurm.")
        for_salloc = [*config.slurm.options, *given.pop("slurm_option", [])]
        given["options"] = list(dict.fromkeys(for_salloc))
        config.slurm = type(config.slurm).model_validate(config.slurm.model_dump() | given)
