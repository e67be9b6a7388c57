"""The lines that `--verbose` shows. They go to the logger "stackproof", with secrets masked."""

import logging
import shlex
from collections.abc import Sequence

from stackproof.system.redact import Redactor


class _Mask(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self.redactor: Redactor | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        redactor = self.redactor or Redactor()
        record.msg = redactor.text(record.getMessage())
        record.args = ()
        return True


log = logging.getLogger("stackproof")
_mask = _Mask()
log.addFilter(_mask)


def mask_with(redactor: Redactor) -> None:
    """Also mask the secrets of a run's own stacks and options from now on."""
    _mask.redactor = redactor


def command(words: Sequence[str]) -> None:
    log.debug("running %s", shlex.join(words))


def show_on_stderr() -> None:
    if log.handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d debug: %(message)s", "%H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
