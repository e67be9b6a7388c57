"""What stackproof has made and can make again. Each thing is known by a name or a label that only we give."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import docker

from stackproof.errors import UsageError
from stackproof.runtimes.docker import containers, images
from stackproof.system import locks, paths

_CACHED = re.compile(r"[0-9a-f]{16}(?:\.part)?(?:\.(?:sif|sqsh|json))?(?:\.lock)?")


@dataclass(frozen=True)
class Leftover:
    kind: str
    name: str
    size: int
    _remove: Callable[[], object]

    def remove(self) -> str | None:
        """Why it stays, if it does."""
        try:
            self._remove()
        except (OSError, *images.ENGINE_ERRORS) as error:
            return f"kept ({images.explain(error)})"
        return None


def _abandoned(exchange: Path) -> bool:
    """Its run is over. Another user's cannot be read, and is left alone."""
    try:
        with open(exchange / "lifeline", "r+") as lifeline:
            return locks.try_lock(lifeline.fileno())
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _in_docker() -> Iterator[Leftover]:
    with contextlib.suppress(*images.ENGINE_ERRORS):
        client = docker.from_env()
        for each in client.containers.list(all=True, filters={"label": containers.LABEL}, ignore_removed=True):
            if str(each.name).startswith("stackproof-") and _abandoned(Path(each.labels[containers.LABEL])):
                yield Leftover("container", str(each.name), 0, functools.partial(each.remove, force=True))
        # By tag, so that an image which the user has also tagged, or built on, stays.
        for image in sorted(
            client.images.list(images.REPOSITORY), key=lambda image: -len(image.attrs["RootFS"]["Layers"])
        ):
            for tag in (tag for tag in image.tags if tag.startswith(images.REPOSITORY + ":")):
                yield Leftover("image", tag, image.attrs["Size"], functools.partial(client.images.remove, tag))
        for image in client.images.list(filters={"dangling": True}):
            if "/opt/stackproof-build" in image.history()[0]["CreatedBy"]:  # from a build that was cut short
                yield Leftover("image", image.short_id, image.attrs["Size"], image.remove)


def _on_disk(kind: str, path: Path) -> Leftover:
    files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names] if path.is_dir() else [path]

    def remove() -> None:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        for extra in (f"{path}.lock", path.with_suffix(".json")):
            Path(extra).unlink(missing_ok=True)

    return Leftover(kind, str(path), sum(file.lstat().st_size for file in files), remove)


def _in_folders() -> Iterator[Leftover]:
    for kind, folder in (("environment", "venvs"), ("image file", "images")):
        for path in sorted((paths.cache() / folder).glob("*")):
            if _CACHED.fullmatch(path.name) and path.suffix not in (".lock", ".json") and not path.is_symlink():
                yield _on_disk(kind, path)
    for parent in (Path(tempfile.gettempdir()), paths.cache() / "exchanges"):
        for path in parent.glob("stackproof-*"):
            ours = os.path.isfile(path / "exchange/lifeline") and path.lstat().st_uid == os.getuid()
            if ours and _abandoned(path / "exchange"):
                yield _on_disk("scratch", path)


@contextlib.contextmanager
def found(only_looking: bool) -> Iterator[list[Leftover]]:
    with locks.cache_alone() as alone:
        if not (alone or only_looking):
            raise UsageError("A run is using these stacks. Wait until it ends, or list them with --dry-run.")
        yield [*_in_docker(), *_in_folders()]
