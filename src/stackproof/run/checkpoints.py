"""The checkpoints that workloads saved on the baseline, kept until every stack has resumed from them."""

import shutil
import tempfile
from pathlib import Path
from typing import IO

from stackproof.errors import Halted


class Checkpoints:
    """Each is an archive in a file with no name, of which nothing is left however the run ends."""

    def __init__(self) -> None:
        self._archives: dict[str, IO[bytes]] = {}  # by the workload that saved it

    def has(self, workload: str) -> bool:
        return workload in self._archives

    def keep(self, workload: str, path: Path) -> None:
        """Take the archive that a watcher has left at this path, if it has left one."""
        if not path.exists():
            return
        kept = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        with path.open("rb") as archive:
            _copy(archive, kept)
        self._archives[workload] = kept

    def write(self, workload: str, path: Path) -> None:
        archive = self._archives[workload]
        archive.seek(0)
        with path.open("wb") as copy:
            _copy(archive, copy)
        path.chmod(0o644)  # the image chooses the user that reads it

    def close(self) -> None:
        for archive in self._archives.values():
            archive.close()


def _copy(source: IO[bytes], target: IO[bytes]) -> None:
    try:
        shutil.copyfileobj(source, target)
        target.flush()
    except OSError as error:
        raise Halted(f"A workload's checkpoint cannot be copied under TMPDIR: {error.strerror}") from None
