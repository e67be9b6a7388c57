"""Something that stackproof has made and can make again, which `clean` may remove."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Leftover:
    kind: str
    name: str
    size: int
    _remove: Callable[[], object]  # raises OSError

    def remove(self) -> str | None:
        """Remove the leftover, or say why it stays."""
        try:
            self._remove()
        except OSError as error:
            return f"kept ({error})"
        return None
