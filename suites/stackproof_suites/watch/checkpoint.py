"""A workload's checkpoint: sees whether the job saves it, packs it for the host, and unpacks the baseline's."""

import contextlib
import ctypes
import glob
import os
import shutil
import tarfile
from typing import IO, Any, Callable, Iterator, List, Optional

from stackproof_suites.protocol import CHECKPOINT_ARCHIVE, WorkloadRules
from stackproof_suites.system import mounts
from stackproof_suites.watch import output_files

# A file of less than this share of the largest holds settings or a log, and a job that reads it has not yet resumed.
LEAST_SHARE = 0.1
_READ = 0x11  # inotify's IN_ACCESS, and its IN_CLOSE_NOWRITE for a file that is only mapped
_LIBC = ctypes.CDLL(None)
Beat = Callable[[], None]  # tells the host that the watcher is alive


class _Beating:
    """A file to read from, which beats at each read. A checkpoint can take minutes to copy."""

    def __init__(self, stream: IO[bytes], beat: Beat) -> None:
        self._stream = stream
        self._beat = beat

    def read(self, size: int = -1) -> bytes:
        self._beat()
        return self._stream.read(size)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


class Checkpoint:
    """The file or folder to which the job saves, as the job sees it."""

    def __init__(self, rules: WorkloadRules, cwd: str, exchange: str, beat: Beat) -> None:
        self.path = os.path.normpath(os.path.join(cwd, rules.checkpoint or ""))
        self._parent = os.path.dirname(self.path)
        self._rules = rules
        self._archive = os.path.join(exchange, CHECKPOINT_ARCHIVE)
        self._beat = beat
        self._before: output_files.Stamps = {}
        self._reads: Optional[int] = None  # inotify's descriptor
        self._was_read = False

    def _is_thrown_away(self, path: str) -> bool:
        """Tell whether a write to this real path ends with the launch."""
        in_container = not self._rules.protect
        writable = [] if in_container else map(os.path.realpath, self._rules.writable)
        if any(mounts.is_within(path, folder) for folder in writable):
            return False
        point, kind = mounts.holding(path)
        return in_container if point == "/" else "overlay" in kind

    def is_protected(self) -> bool:
        """Tell whether the baseline's files can be put in place without replacing any of the user's."""
        real = os.path.realpath(self.path)
        linked = map(os.path.realpath, self._links_to_folders())
        places = (os.path.realpath(self._parent), real, *mounts.below(real), *linked)
        return all(map(self._is_thrown_away, places))

    def _stamps(self) -> output_files.Stamps:
        return output_files.stamps("/", [glob.escape(self.path)])

    def prepare(self) -> None:
        """Put the baseline's files in place if the job is to resume. Call this before the job starts."""
        if self._rules.resumes:
            self._reads = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            with tarfile.open(self._archive) as archive:
                largest = max(member.size for member in archive.getmembers())
                for member in archive.getmembers():
                    target = self._unpack(archive, member)
                    if member.isfile() and member.size >= LEAST_SHARE * largest:
                        _LIBC.inotify_add_watch(self._reads, os.fsencode(target), _READ)
        self._before = self._stamps()

    def _unpack(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> str:
        target = os.path.join(self._parent, member.name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        _remove(target)  # it may be a link to a file that is not protected
        if member.issym():
            os.symlink(member.linkname, target)
            return target
        content: Any = archive.extractfile(member)
        with open(target, "wb") as stream:
            shutil.copyfileobj(_Beating(content, self._beat), stream)
        return target

    def was_read(self) -> bool:
        """Tell whether the job has read one of the larger files of the baseline's."""
        if self._reads is not None and not self._was_read:
            with contextlib.suppress(BlockingIOError):
                self._was_read = bool(os.read(self._reads, 4096))
        return self._was_read

    def written(self) -> List[str]:
        return sorted(path for path, stamp in self._stamps().items() if self._before.get(path) != stamp)

    def _links_to_folders(self) -> Iterator[str]:
        """Yield the links by which many jobs mark their latest checkpoint."""
        for parent, folders, _ in os.walk(self.path):
            yield from filter(os.path.islink, (os.path.join(parent, name) for name in folders))

    def pack(self) -> None:
        """Leave what the job saved for the host, if the host wants it. Call this once the job has ended."""
        written = self.written() if self._rules.keeps_checkpoint else []
        if not written:
            return
        with tarfile.open(self._archive, "w") as archive:
            for path in written:  # a link to a file is packed as that file
                member = tarfile.TarInfo(os.path.relpath(path, self._parent))
                member.size = os.path.getsize(path)
                with open(path, "rb") as stream:
                    archive.addfile(member, _Beating(stream, self._beat))
            for path in self._links_to_folders():
                archive.add(path, os.path.relpath(path, self._parent), recursive=False)
        os.chmod(self._archive, 0o644)
