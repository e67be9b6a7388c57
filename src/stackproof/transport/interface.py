"""What the host needs in order to talk to one stack's supervisors, of which each node has one."""

from collections.abc import Mapping
from typing import Protocol

from stackproof.store import Json


class Replies(Protocol):
    """The messages that answer one job."""

    def read(self) -> list[Json]:
        """The messages that have arrived since the last call."""

    def close(self) -> None:
        """Free what the job held. Called once it is over."""


class Transport(Protocol):
    """No method waits for the other side. Nodes are numbered from 0."""

    def greeting(self, node: int) -> Json | None:
        """What a node's supervisor says once it is ready, or None until then."""

    def send(self, jobs: Mapping[int, Json]) -> Replies:
        """Give each node its part of one job. The first of them answers."""

    def read_output(self) -> bytes:
        """Some of what a watched command has printed since the last call."""

    def log(self) -> str:
        """The end of what the supervisors have printed. It can still be read after they are stopped."""

    def trouble(self) -> str | None:
        """Why no message can pass any more, if that is the host's fault."""
