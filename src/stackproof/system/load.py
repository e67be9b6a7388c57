"""How busy this host is."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Load:
    """The load average over the last minute. It counts the whole host, whichever cores this process may use."""

    average: float
    cores: int

    def __str__(self) -> str:
        return f"{self.average:.3g} on {self.cores} {'core' if self.cores == 1 else 'cores'}"

    def is_crowded(self, own: int = 0) -> bool:
        """Tell whether more processes wanted to run than there are cores, even without `own` of ours."""
        return self.average - own > self.cores


def now() -> Load:
    return Load(round(os.getloadavg()[0], 1), os.cpu_count() or 1)
