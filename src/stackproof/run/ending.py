"""How every run ends, whatever stopped it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from stackproof.errors import BadWorkload, Halted, UsageError
from stackproof.store import End, Fault
from stackproof.store.writer import RunWriter
from stackproof.system import interrupts


@contextmanager
def recording_the_end(writer: RunWriter) -> Iterator[None]:
    """Record an interrupt or a failure of the host as a fault, so that the run still gets its end and its report."""
    began = time.monotonic()
    reason = None
    refused = None
    try:
        yield
    except KeyboardInterrupt:
        reason = "the run was interrupted"
    except (Halted, OSError) as error:
        reason = str(error)
    except BadWorkload as error:
        reason = error.what
        refused = writer.masked(str(error))
    writer.outlast_the_disk()
    with interrupts.deferred():
        if reason:
            writer.add(Fault(reason=reason))
        writer.add(End(seconds=round(time.monotonic() - began, 1)))
        if writer.lost and writer.lost != reason:
            writer.add(Fault(reason=writer.lost))
    if refused:
        raise UsageError(refused)
