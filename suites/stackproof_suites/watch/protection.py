"""Lays an overlay over a workload's folders: it reads the user's files, and its writes land in the scratch folder."""

import collections
import contextlib
import itertools
import os
import shutil
import stat
from typing import Iterable, Iterator, List, NamedTuple, Sequence, Tuple

from stackproof_suites.system import mounts

# Bounds on looking through a folder, so that a dataset costs no time and is never copied.
MOST_ENTRIES = 20_000
LARGEST_FOLDER = 500
MOST_COPIED_BYTES = 64 << 20
LINK_DEPTH = 3
MOST_LINKS = 50
_NOT_FILES = ("/dev", "/proc", "/sys", "/run")
_FILES_ALL_THE_SAME = ("/dev/shm", "/run/media")
# With the first of each pair, a folder can be renamed, a chmod copies no data, and the end waits for no disk.
_ROOTS_OPTIONS = (",redirect_dir=on,metacopy=on,volatile", "")
_USERS_OPTIONS = (",userxattr,volatile", ",userxattr")


class Unprotected(Exception):
    """The message says which folder, and why."""


class _Layer(NamedTuple):
    folder: str
    upper: str
    work: str


def _entries(folder: str) -> Iterator[Tuple[int, "os.DirEntry[str]"]]:
    """With their depths, the shallowest first. A large folder is taken for a dataset, and is not looked into."""
    waiting = collections.deque([(1, folder)])
    left = MOST_ENTRIES
    while waiting and left > 0:
        depth, path = waiting.popleft()
        with contextlib.suppress(OSError), os.scandir(path) as listing:
            entries = list(itertools.islice(listing, MOST_ENTRIES if depth == 1 else LARGEST_FOLDER + 1))
            left -= len(entries)
            for entry in entries if depth == 1 or len(entries) <= LARGEST_FOLDER else ():
                yield depth, entry
                if entry.is_dir(follow_symlinks=False):
                    waiting.append((depth + 1, entry.path))


def _is_in_any(path: str, folders: Iterable[str]) -> bool:
    return any(mounts.is_within(path, folder) for folder in folders)


def _link_targets(folder: str) -> Iterator[str]:
    """Where its links lead, as `checkpoints` often leads to another disk. The target need not exist yet."""
    for depth, entry in _entries(folder):
        if depth > LINK_DEPTH:
            return
        if entry.is_symlink():
            target = os.path.realpath(entry.path)
            place = target if os.path.exists(target) else os.path.dirname(target)
            is_program = os.path.basename(os.path.dirname(target)) == "bin"  # as in every virtual environment
            is_special = _is_in_any(target, _NOT_FILES) and not _is_in_any(target, _FILES_ALL_THE_SAME)
            if os.access(place, os.W_OK) and not (is_program or is_special):
                yield place


def _with_linked(paths: Sequence[str]) -> List[str]:
    found = list(paths)
    for path in found:  # it grows, so that links in a linked folder are followed too
        for target in _link_targets(path) if os.path.isdir(path) and len(found) < MOST_LINKS else ():
            # A link to a folder above would bring in all that lies beside the job.
            if not _is_in_any(target, found) and not any(mounts.is_within(each, target) for each in paths):
                found.append(target)
    return found


def _to_cover(paths: Sequence[str], writable: Sequence[str]) -> List[str]:
    """A file is protected by covering its folder. One that lies in another needs no cover, unless :rw lies between."""
    folders = {path if os.path.isdir(path) else os.path.dirname(path) for path in paths}

    def is_covered(folder: str) -> bool:
        around = [other for other in (*folders, *writable) if other != folder and mounts.is_within(folder, other)]
        return max(around, key=len, default="") in folders

    return sorted(folder for folder in folders if not is_covered(folder) and not _is_read_only(folder))


def _new_layer(folder: str, place: str) -> _Layer:
    layer = _Layer(folder, os.path.join(place, "upper"), os.path.join(place, "work"))
    os.makedirs(layer.upper)
    os.mkdir(layer.work)
    about = os.stat(folder)
    os.chmod(layer.upper, stat.S_IMODE(about.st_mode) | stat.S_IRWXU)  # the overlay's root is the upper folder's
    with contextlib.suppress(OSError):
        os.chown(layer.upper, about.st_uid, about.st_gid)
    return layer


def _take_over_unmapped(layer: _Layer) -> None:
    """An overlay cannot write to what has an owner or a group that the namespace lacks. So those get a stand-in."""
    room = MOST_COPIED_BYTES
    for _, entry in _entries(layer.folder):
        with contextlib.suppress(OSError):
            about = entry.stat(follow_symlinks=False)
            if (about.st_uid, about.st_gid) == (os.geteuid(), os.getegid()):
                continue
            copy = os.path.join(layer.upper, os.path.relpath(entry.path, layer.folder))
            may_change = os.access(entry.path, os.W_OK) or entry.is_symlink()
            if stat.S_ISDIR(about.st_mode):
                os.makedirs(copy, exist_ok=True)
            elif may_change and about.st_size <= room and (entry.is_symlink() or entry.is_file()):
                room -= about.st_size
                os.makedirs(os.path.dirname(copy), exist_ok=True)
                shutil.copy2(entry.path, copy, follow_symlinks=False)
                if not entry.is_symlink():
                    os.chmod(copy, stat.S_IMODE(about.st_mode) | stat.S_IRUSR | stat.S_IWUSR)


def _separate(layers: Sequence[_Layer]) -> Sequence[str]:
    """Give this process its own mounts. Returns the options to try for an overlay."""
    try:
        mounts.separate_as_root()
        return _ROOTS_OPTIONS
    except OSError:
        pass
    for layer in layers:
        _take_over_unmapped(layer)
    try:
        mounts.separate_as_user()
    except OSError as error:
        raise Unprotected(f"this user may make no mount or user namespace here ({error.strerror})") from None
    return _USERS_OPTIONS


def _cover(folder: str, layers: str, options: Sequence[str]) -> None:
    for extra in options:
        try:
            mounts.overlay(folder, layers + extra)
            return
        except OSError as error:
            reason = error.strerror
    inside = mounts.below(folder)
    if inside:
        raise Unprotected(f"{folder} has {inside[0]} mounted in it, so only root can lay an overlay over it")
    raise Unprotected(f"no overlay can be laid over {folder} ({reason}), for which TMPDIR must be on a local disk")


def _is_read_only(folder: str) -> bool:
    return all(os.statvfs(path).f_flag & os.ST_RDONLY for path in (folder, *mounts.below(folder)))


def protect(cwd: str, given: Sequence[str], writable: Sequence[str], own: Sequence[str], scratch: str) -> None:
    """Protect `cwd` and the `given` paths from this process and its children. It may write to `writable` and `own`."""
    writable = [os.path.realpath(path) for path in writable]
    named = [os.path.realpath(path) for path in given if os.path.exists(path)]
    named = [path for path in named if path not in writable and (os.path.isdir(path) or os.path.isfile(path))]
    found = _with_linked([os.path.realpath(cwd), *named])
    folders = _to_cover([path for path in found if path in named or not _is_in_any(path, writable)], writable)
    if "/" in folders:
        raise Unprotected("no overlay can be laid over /, so give the job a folder of its own")
    if not folders:
        return
    real = [path for path in (*writable, *map(os.path.realpath, own)) if os.path.exists(path)]
    real = [path for path in real if _is_in_any(path, folders)]
    # An overlay hides what is mounted in its folder, so each of those is put back.
    inner = [path for folder in folders for path in mounts.below(folder) if not _is_in_any(path, real)]
    covered = {*folders, *filter(os.path.isdir, inner)}
    layers = [_new_layer(folder, os.path.join(scratch, "writes", str(n))) for n, folder in enumerate(covered)]
    options = _separate(layers)
    held = {layer.folder: "lowerdir={},upperdir={},workdir={}".format(*map(mounts.hold, layer)) for layer in layers}
    bound = {path: mounts.hold(path) for path in (*inner, *real) if path not in held}
    for path in sorted({*held, *bound}):  # the outer ones first
        if path in held:
            _cover(path, held[path], options)
        else:
            mounts.bind(bound[path], path, read_only=path not in real)
