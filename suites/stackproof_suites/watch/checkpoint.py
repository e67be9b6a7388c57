"""A workload's checkpoint: sees whether the job saves it, packs it for the host, and unpacks the baseline's."""

import contextlib
import ctypes
import glob
import os
import tarfile
from typing import Callable, Iterator, Optional

from stackproof_suites.protocol import CHECKPOINT_ARCHIVE, WorkloadRules
from stackproof_suites.system import mounts
from stackproof_suites.watch import output_files

_CLOSED_AFTER_READING = 0x10  # IN_CLOSE_NOWRITE
_READ = 0x01  # IN_ACCESS
_LIBC = ctypes.CDLL(None)


class Checkpoint:
    """The file or folder to which the job saves, as the job sees it."""

    def __init__(self, rules: WorkloadRules, cwd: str, exchange: str) -> None:
        self.path = os.path.normpath(os.path.join(cwd, rules.checkpoint or ""))
        self._rules = rules
        self._archive = os.path.join(exchange, CHECKPOINT_ARCHIVE)
        self._before: output_files.Stamps = {}
        self._reads: Optional[int] = None  # inotify's descriptor
        self._was_read = False

    def is_protected(self) -> bool:
        """Tell whether writes to the checkpoint are thrown away, so that no checkpoint of the user's is replaced."""
        point, kind = mounts.holding(os.path.realpath(self.path))
        if point == "/":  # a container's own files go with it
            return not self._rules.protect
        return "overlay" in kind

    def _stamps(self) -> output_files.Stamps:
        return output_files.stamps("/", [glob.escape(self.path)])

    def prepare(self) -> None:
        """Put the baseline's files in place if the job is to resume. Call this before the job starts."""
        if self._rules.resumes:
            self._unpack()
        self._before = self._stamps()

    def _unpack(self) -> None:
        folder = os.path.dirname(self.path)
        self._reads = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        with tarfile.open(self._archive) as archive:
            for member in archive:
                target = os.path.join(folder, member.name)
                os.makedirs(os.path.dirname(target), exist_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(target)  # it may be a link to a file that is not protected
                archive.extract(member, folder, set_attrs=False)
                if member.isfile():
                    _LIBC.inotify_add_watch(self._reads, os.fsencode(target), _READ | _CLOSED_AFTER_READING)

    def was_read(self) -> bool:
        """Tell whether the job has read any of the baseline's files."""
        if self._reads is not None and not self._was_read:
            with contextlib.suppress(BlockingIOError):
                self._was_read = bool(os.read(self._reads, 4096))
        return self._was_read

    def _written(self) -> Iterator[str]:
        return (path for path, stamp in self._stamps().items() if self._before.get(path) != stamp)

    def was_saved(self) -> bool:
        return any(self._written())

    def _links(self) -> Iterator[str]:
        """Yield the links to folders, by which many jobs mark their latest checkpoint."""
        for parent, folders, _ in os.walk(self.path):
            yield from filter(os.path.islink, (os.path.join(parent, name) for name in folders))

    def pack(self, beat: Callable[[], None]) -> None:
        """Leave what the job saved for the host, if the host wants it. Call this once the job has ended."""
        written = sorted(self._written()) if self._rules.keeps_checkpoint else []
        if not written:
            return
        with tarfile.open(self._archive, "w") as archive:
            for path in (*written, *self._links()):
                beat()
                archive.add(path, os.path.relpath(path, os.path.dirname(self.path)), recursive=False)
        os.chmod(self._archive, 0o644)
