"""Ctrl-C, and the signals that mean the same."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def treat_termination_as_interrupt() -> None:
    for number in SIGNALS:
        # nohup ignores SIGHUP on purpose.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


@contextmanager
def deferred() -> Iterator[None]:
    """Finish the block before acting on an interrupt, so that nothing is left half made or half removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    active = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    old_handlers = {}
    for number in active:
        old_handlers[number] = signal.signal(number, lambda caught, _: received.append(caught))
    try:
        yield
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
