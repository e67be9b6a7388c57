"""The options of `matrix` as they were typed. A run stores them, so that it can be resumed."""

from collections.abc import Sequence

from pydantic import BaseModel

from stackproof.accelerators.nvidia import Gpu
from stackproof.cli import parse
from stackproof.planning.settings import Settings, select_checks
from stackproof.system import units

# Those that a command needs, beside a stack and a check, to repeat a finding.
_REPEATED = (
    "config runtime base_image network device gpus ranks profile timeout sizes dtypes modes threshold "
    "nodes partition account gpus_per_node container slurm_option"
)


class Order(BaseModel):
    config: str | None = None
    runtime: str = "auto"
    base_image: str | None = None
    network: str | None = None
    device: str = "auto"
    gpus: str | None = None
    ranks: str | None = None
    allow_busy: bool = False
    profile: str | None = None
    budget: str | None = None
    only: list[str] | None = None
    trials: int | None = None
    rounds: int | None = None
    timeout: str | None = None
    tries: list[str] | None = None
    experiment_budget: str | None = None
    sizes: str | None = None
    dtypes: str | None = None
    modes: str | None = None
    threshold: str | None = None
    control: bool = False
    strict: bool = False
    nodes: int | None = None
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    gpus_per_node: str | None = None
    container: str | None = None
    slurm_option: list[str] | None = None

    def repeated(self, device: str) -> list[str]:
        given = self.model_dump() | {"device": device}
        return parse.repeated({"--" + name.replace("_", "-"): given[name] for name in _REPEATED.split()})

    def settings(self, gpus: Sequence[Gpu], nodes: int = 1) -> Settings:
        """`gpus` are those of one node."""
        counts = parse.rank_counts(self.ranks, len(gpus), nodes)
        return Settings(
            checks=select_checks(self.only or []),
            chosen=bool(self.only),
            gpus=list(gpus if self.runtime == "slurm" else gpus[: counts[-1]]),
            rank_counts=counts,
            nodes=nodes,
            profile_name=self.profile or ("standard" if gpus else "quick"),
            rehearsal=self.device == "auto" and not gpus,
            budget=units.parse_seconds(self.budget) if self.budget else None,
            trials=self.trials,
            rounds=self.rounds,
            timeout_s=units.parse_seconds(self.timeout) if self.timeout else None,
            threshold=parse.threshold(self.threshold or "5%"),
            sizes=parse.sizes(self.sizes),
            dtypes=parse.dtypes(self.dtypes),
            modes=parse.modes(self.modes),
            tries=parse.tries(self.tries or []),
            experiment_budget=units.parse_seconds(self.experiment_budget, or_zero=True)
            if self.experiment_budget
            else None,
        )
