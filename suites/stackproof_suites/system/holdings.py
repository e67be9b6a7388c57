"""What this process holds of the host: memory, descriptors and threads."""

import ctypes
import functools
import os
from typing import Any, Optional

from stackproof_suites.system import procs

_MALLINFO = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


def resident_bytes() -> int:
    """Return the resident memory without the pages of libraries, which ranks share and the kernel may drop."""
    fields = {}
    for line in procs.read(os.getpid(), "status").splitlines():
        name, _, value = line.partition(":")
        fields[name] = value
    names = ("RssAnon", "RssShmem") if "RssAnon" in fields else ("VmRSS",)
    return 1024 * sum(int(fields[name].split()[0]) for name in names)


@functools.lru_cache(maxsize=None)
def _mallinfo() -> Any:
    """Return glibc's mallinfo function, in the form of 2.33 and later if there is that."""
    for name, number in (("mallinfo2", ctypes.c_size_t), ("mallinfo", ctypes.c_uint)):
        function = getattr(ctypes.CDLL(None), name, None)
        if function:
            fields = [(field, number) for field in _MALLINFO]
            function.restype = type(name, (ctypes.Structure,), {"_fields_": fields})
            return function
    return None


def heap_bytes() -> Optional[int]:
    """Return what malloc has given out. This is exact, so it shows a leak long before resident memory does."""
    if not _mallinfo():
        return None
    info = _mallinfo()()
    return int(info.uordblks + info.hblkhd)


def descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def threads() -> int:
    return len(os.listdir("/proc/self/task"))
