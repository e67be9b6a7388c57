"""The first process of a stack. It outlives the supervisor only to end whatever is left."""

import fcntl
import os
import select
import shutil
import signal
import tempfile
from typing import Callable, Optional

from stackproof_suites.protocol import Setup, from_json
from stackproof_suites.system import events, files, procs

WAKE = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def _host_is_gone(lifeline: int, by_input: bool) -> bool:
    """Tell whether the host has gone, even by SIGKILL. While it lives, it holds a lock or keeps our input open."""
    if by_input:
        return bool(select.select([lifeline], [], [], 0)[0]) and not os.read(lifeline, 4096)
    try:
        fcntl.flock(lifeline, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def main(serve: Callable[[str, Setup], int], exchange: str, scratch_parent: Optional[str] = None) -> int:
    """Run `serve` in a child, with a scratch folder and the host's setup, and then end whatever is left."""
    setup = from_json(Setup, events.load(os.path.join(exchange, "settings.json")))
    by_input = setup.lifeline == "input"
    lifeline = os.dup(0) if by_input else os.open(os.path.join(exchange, "lifeline"), os.O_RDONLY)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    scratch = tempfile.mkdtemp(prefix="stackproof-", dir=scratch_parent)
    procs.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, WAKE)
    child = procs.fork(lambda: serve(scratch, setup))
    code = None
    while code is None and not _host_is_gone(lifeline, by_input):
        received = signal.sigtimedwait(WAKE, 0.5)
        if received and received.si_signo != signal.SIGCHLD:
            break
        code = procs.reap().get(child)
    if code:
        print(f"the supervisor ended with {'signal' if code < 0 else 'status'} {abs(code)}", flush=True)
    procs.kill_descendants()
    files.remove_tree(scratch)
    if not by_input and _host_is_gone(lifeline, False):  # the host was killed, and cannot tidy up itself
        shutil.rmtree(setup.private if scratch_parent == exchange else exchange, ignore_errors=True)
    return 1 if code else 0
