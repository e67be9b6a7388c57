"""stackproof's own targets, measured by `nox -s benchmark`. Each figure is a ratio or a rate from one run."""

from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    measured: str
    target: str
    met: bool | None  # None: it could not be measured here
