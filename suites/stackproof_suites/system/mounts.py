"""The calls of Linux that make mounts for one process and its children."""

import ctypes
import os
import re
from typing import Dict, List, Tuple

_NEW_MOUNTS = 0x00020000
_NEW_USERS = 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 1 << 5, 1 << 12, 1 << 14, 1 << 19
_O_PATH = 0o10000000  # old builds of Python lack its name
_LIBC = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    _check(
        _LIBC.mount(os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode())
    )


def is_within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def _unescaped(point: bytes) -> str:
    """Undo the octal escapes with which the kernel writes spaces and the like."""
    return os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code.group(1), 8)]), point))


def _kinds() -> Dict[str, str]:
    """Return the kind of file system that is on top at each mount point."""
    with open("/proc/self/mountinfo", "rb") as stream:
        return {_unescaped(line.split()[4]): line.partition(b" - ")[2].split()[0].decode() for line in stream}


def holding(path: str) -> Tuple[str, str]:
    """Return the mount point under which a path lies, and the kind of its file system."""
    kinds = _kinds()
    point = max((point for point in kinds if is_within(path, point)), key=len, default="/")
    return point, kinds.get(point, "")


def below(folder: str) -> List[str]:
    """Return the mount points inside a folder, the outer ones first."""
    return sorted(point for point in _kinds() if point != folder and is_within(point, folder) and os.path.exists(point))


def separate_as_root() -> None:
    """Give this process mounts of its own. It still sees what an automounter adds."""
    _check(_LIBC.unshare(_NEW_MOUNTS))
    _mount("none", "/", "", _RECURSIVE | _SLAVE)


def separate_as_user() -> None:
    """Give this process mounts of its own, in a user namespace that knows only the user's own ids."""
    user, group = os.geteuid(), os.getegid()
    _check(_LIBC.unshare(_NEW_USERS | _NEW_MOUNTS))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open("/proc/self/" + name, "w", encoding="ascii") as stream:
            stream.write(text)


def hold(path: str) -> str:
    """Return another path to the same place, which needs no escaping and survives a mount over `path`."""
    return f"/proc/self/fd/{os.open(path, _O_PATH)}"


def overlay(target: str, options: str) -> None:
    _mount("overlay", target, "overlay", 0, options)


def bind(source: str, target: str, read_only: bool = False) -> None:
    _mount(source, target, "", _BIND | _RECURSIVE)
    if read_only:
        _mount("none", target, "", _BIND | _REMOUNT | _READ_ONLY)
