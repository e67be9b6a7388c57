"""What the host needs in order to talk to one stack's supervisors, of which each node has one."""

from collections.abc import Mapping
from typing import Protocol

from stackproof.store import Json


class Replies(Protocol):
    """The messages that answer one job."""

    def read(self) -> list[Json]:
        """Return the messages that have arrived since the last call."""

    def close(self) -> None:
        """Free what the job held, once the job is over."""


class Transport(Protocol):
    """The way to a stack's supervisors. No method waits for the other side, and nodes are numbered from 0."""

    def greeting(self, node: int) -> Json | None:
        """Return what a node's supervisor says once it is ready, or None until then."""

    def send(self, jobs: Mapping[int, Json]) -> Replies:
        """Give each node its part of one job. The first of them answers."""

    def read_output(self) -> bytes:
        """Return some of what a watched command has printed since the last call."""

    def log(self) -> str:
        """Return the end of what the supervisors have printed. This still works after they are stopped."""

    def trouble(self) -> str | None:
        """Say why no message can pass any more, if that is the host's fault."""
