"""Reads torch's flight recorder from inside a rank, on request, while its main thread is stuck."""

import contextlib
import io
import os
import pickle
import signal
import sys
import threading
from typing import Any, Dict, List

from stackproof_suites.system import events

KEPT_ENTRIES = 8
KEPT_FIELDS = ("profiling_name", "collective_seq_id", "seq_id", "process_group", "input_sizes", "input_dtypes", "state")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def parse(dump: bytes) -> List[Dict[str, str]]:
    entries = _PlainUnpickler(io.BytesIO(dump)).load().get("entries", [])
    return [{key: str(entry[key]) for key in KEPT_FIELDS if key in entry} for entry in entries[-KEPT_ENTRIES:]]


def entries(backend: str) -> List[Dict[str, str]]:
    c10d = getattr(sys.modules.get("torch._C"), "_distributed_c10d", None)
    brief = {"includeStackTraces": False}  # they take seconds to resolve
    own = "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace"
    attempts: List[Any] = [("_dump_fr_trace", dict(brief, backend=backend)), (own, brief), (own, {})]
    for name, options in attempts:
        # These are private, and their names and arguments vary by release.
        with contextlib.suppress(Exception):
            found = parse(getattr(c10d, name)(**options))
            if found:
                return found
    return []


def answer_on(number: int, backend: str, path: str) -> None:
    """Write the newest entries to `path` when the signal arrives, whichever thread receives it."""
    wake, ring = os.pipe()
    os.set_blocking(ring, False)
    signal.signal(number, lambda *_: None)
    signal.siginterrupt(number, False)
    # A Python handler would wait for the stuck main thread; the wake-up descriptor is written at once.
    signal.set_wakeup_fd(ring)

    def serve() -> None:
        while os.read(wake, 1)[0] != number:
            pass
        events.publish(path, {"entries": entries(backend)})

    threading.Thread(target=serve, daemon=True).start()
