"""Live progress on stderr, which leaves stdout to results."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.status import Status
from rich.text import Text

from stackproof.system.redact import Redactor
from stackproof.system.text import strip_ansi

QUIET_S = 10.0
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _printable(text: str) -> str:
    return _CONTROL.sub("", strip_ansi(text))


def plain(text: str, style: str = "") -> Text:
    """Return text from users and stacks with no markup and no terminal codes."""
    return Text(_printable(text), style=style)


class Progress:
    def __init__(self, redactor: Redactor | None = None) -> None:
        self.console = Console(stderr=True, highlight=False)
        self.redactor = redactor or Redactor()
        self._status: Status | None = None
        self._said_at = time.monotonic()

    def say(self, text: str, style: str = "") -> None:
        self._said_at = time.monotonic()
        self.console.print(plain(self.redactor.text(text), style), soft_wrap=True)

    def relay(self, text: str) -> None:
        """Print a watched job's own output as it is, since it may be too much for rich to lay out."""
        print(_printable(self.redactor.text(text)), file=self.console.file, flush=True)

    def doing(self, text: str) -> None:
        """Show what is happening now. A log file gets a line of it now and then."""
        if self._status:
            self._status.update(plain(self.redactor.text(text))[: self.console.width - 3])
        elif time.monotonic() - self._said_at > QUIET_S:
            self.say("  ... " + text)

    @contextmanager
    def live(self) -> Iterator[None]:
        if not self.console.is_terminal:
            yield
            return
        with self.console.status("") as self._status:
            try:
                yield
            finally:
                self._status = None
