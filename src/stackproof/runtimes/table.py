"""Every runtime, by the name that `--runtime` takes. `--help` reads this, so it imports no runtime."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stackproof.runtimes.slurm.options import SlurmOptions

if TYPE_CHECKING:
    from stackproof.stacks.config import Config

DEFAULT = "auto"
# Each factory is called with the config and `throwaway`, and gives a Runtime.
RUNTIMES = {
    "auto": "stackproof.runtimes.this_host.runtime:ThisHost",
    "docker": "stackproof.runtimes.this_host.runtime:OnlyDocker",
    "venv": "stackproof.runtimes.this_host.runtime:OnlyVenv",
    "slurm": "stackproof.runtimes.slurm.runtime:SlurmRuntime",
}


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(SlurmOptions):
    """The options of `matrix` that belong to one runtime. A runtime that has some is a base of this class."""

    def apply_runtime_options(self, runtime: str, config: "Config") -> None:
        self.apply_slurm_options(runtime, config)
