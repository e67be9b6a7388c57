"""What the rest of stackproof needs from a place to run stacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from stackproof.accelerators.nvidia import Gpu
from stackproof.stacks.spec import Stack
from stackproof.store import Prepared

Log = Callable[[str], None]


@dataclass(frozen=True)
class Need:
    """One thing that must still be built or pulled. Stacks that share it give the same key."""

    key: str
    folder: Path
    disk_bytes: float
    seconds: float


@dataclass
class Started:
    """A running supervisor."""

    alive: Callable[[], bool]
    stop: Callable[[], None]  # returns once nothing of it is left
    network: str
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Node:
    name: str
    address: str
    hostname: str


class Runtime(Protocol):
    name: str
    exchanges: Path | None = None  # where a supervisor can see its exchange folder, if not under TMPDIR

    @property
    def nodes(self) -> Sequence[Node]:
        """Empty where stacks run on this host."""
        return ()

    def trouble(self) -> str | None:
        """Asked when a supervisor is lost: why nothing more can run here, if that is so."""
        return None

    def needs(self, stack: Stack, lock: Prepared | None = None) -> list[Need]:
        """What `prepare` would fetch. Raises UsageError for what is sure to fail."""

    def prepare(self, stack: Stack, log: Log, lock: Prepared | None = None) -> Prepared:
        """Build or pull the stack, with exactly the packages of `lock` if given. Raises BrokenStack."""

    def discard(self) -> None:
        """In a runtime that was made for throwaways, remove what it has built or pulled."""
        return None

    def start(self, stack: Stack, prepared: Prepared, exchange: Path, gpus: Sequence[Gpu], log: Path) -> Started:
        """Start the suites that lie in `exchange`, with their output in `log`."""
