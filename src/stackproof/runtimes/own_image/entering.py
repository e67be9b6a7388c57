"""What the engine gave a command of the image before stackproof was added: its user, folder and variables."""

import contextlib
import grp
import os
import pwd
from dataclasses import dataclass

from stackproof.system import own_image

# The launcher keeps LD_PRELOAD under this name, since those libraries were not built for stackproof's C library.
SAVED_PRELOAD = "STACKPROOF_LD_PRELOAD"


@dataclass(frozen=True)
class _Account:
    uid: int
    gid: int
    groups: list[int]
    home: str


def _account(written: str) -> _Account:
    """Read USER[:GROUP] as Docker does. Each is a name or a number, and a number needs no entry in /etc/passwd."""
    user, _, group = written.partition(":")
    try:
        entry = pwd.getpwuid(int(user)) if user.isdigit() else pwd.getpwnam(user)
    except KeyError:
        entry = pwd.struct_passwd((user, "", int(user), 0, "", "/", ""))
    gid = entry.pw_gid
    if group:
        gid = int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    return _Account(entry.pw_uid, gid, os.getgrouplist(entry.pw_name, gid), entry.pw_dir)


def _images_account() -> _Account | None:
    """Return the image's user, or None if the container was started with --user or by Apptainer."""
    return _account(own_image.read().user or "0") if os.getuid() == 0 else None


def environment() -> dict[str, str]:
    env = dict(os.environ)
    if preload := env.pop(SAVED_PRELOAD, ""):
        env["LD_PRELOAD"] = preload
    account = _images_account()
    if account and env.get("HOME") == "/root":
        env["HOME"] = account.home
    return env


def become_the_images_user() -> None:
    """Switch to the image's user, in a process that is about to run a program of the stack."""
    account = _images_account()
    if account:
        with contextlib.suppress(PermissionError):  # a user namespace may forbid it
            os.setgroups([*os.getgroups(), *account.groups] if account.uid == 0 else account.groups)
        with contextlib.suppress(OSError):  # root stays, as under Apptainer's --fakeroot or with --cap-drop ALL
            os.setgid(account.gid)
            os.setuid(account.uid)
