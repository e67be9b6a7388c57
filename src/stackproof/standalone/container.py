"""Makes a standalone image's container fit for a run, before the command begins."""

import contextlib
import ctypes
import os
import platform
import tempfile
from pathlib import Path

from stackproof.errors import UsageError
from stackproof.system import own_image

HOSTS = Path("/etc/hosts")
_CAPABILITIES_VERSION = 0x20080522


def _write_as_the_owner_of(folder: Path) -> None:
    """Make new files belong to the folder's owner from the start.

    They are then right after a kill too, and where NFS refuses root.
    """
    owner = folder.stat()
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0)
    capabilities = (ctypes.c_uint32 * 6)()
    libc.capget(header, capabilities)
    libc.setfsgid(owner.st_gid)
    libc.setfsuid(owner.st_uid)
    # That dropped root's rights over files, which are needed to read the image and to tidy up after its stack.
    libc.capset(header, capabilities)


def _names_in_hosts_file() -> set[str]:
    names: set[str] = set()
    for line in HOSTS.read_text().splitlines():
        words = line.partition("#")[0].split()
        names.update(words[1:])  # the first word is the address
    return names


def make_the_name_resolve() -> None:
    """Add the container's name to /etc/hosts.

    Under --network none the engine leaves the name out, and torchrun would look it up for ever.
    """
    with contextlib.suppress(OSError):  # the doctor then warns that the name does not resolve
        if own_image.has_a_made_up_name() and platform.node() not in _names_in_hosts_file():
            with HOSTS.open("a") as hosts:
                hosts.write(f"\n127.0.0.1\t{platform.node()}\n")


def prepare() -> None:
    make_the_name_resolve()
    folder = own_image.OUT if own_image.is_mounted(own_image.OUT) else Path.cwd()
    if os.getuid() == 0:
        _write_as_the_owner_of(folder)
    try:
        os.chdir(folder)
    except OSError as error:
        raise UsageError(f"{folder} cannot be entered: {error.strerror}. Mount another, or leave out --user.") from None
    if not os.access(os.path.expanduser("~"), os.W_OK):  # as with --user, or --read-only
        os.environ["HOME"] = tempfile.mkdtemp(prefix="stackproof-home-")
