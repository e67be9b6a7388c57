"""How every run ends, whatever stopped it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from stackproof.errors import Halted
from stackproof.store import End, Fault
from stackproof.store.writer import RunWriter


@contextmanager
def recording_the_end(writer: RunWriter) -> Iterator[None]:
    """Record an interrupt or a failure of the host as a fault, so that the run still gets its end and its report."""
    began = time.monotonic()
    try:
        yield
    except KeyboardInterrupt:
        writer.add(Fault(reason="the run was interrupted"))
    except (Halted, OSError) as error:
        writer.add(Fault(reason=str(error)))
    writer.add(End(seconds=round(time.monotonic() - began, 1)))
