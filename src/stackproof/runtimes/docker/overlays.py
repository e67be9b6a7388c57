"""Has the engine lay an overlay over each mount of a workload, so that its writes land in volumes that are removed."""

import contextlib
import io
import os
import shutil
import stat
import tarfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

import docker
from docker.models.containers import Container
from docker.models.volumes import Volume
from docker.types import DriverConfig, Mount

from stackproof.runtimes import mounts
from stackproof.runtimes.docker.images import ENGINE_ERRORS
from stackproof_suites.system import mounts as mount_table

LARGEST_COPY = 256 << 20  # an overlay covers only folders, so one file is copied, or else is read-only
REMOVAL_LIMIT_S = 30


def _remove(volume: Volume) -> None:
    limit = time.monotonic() + REMOVAL_LIMIT_S
    while time.monotonic() < limit:
        try:
            volume.remove(force=True)
            return
        except docker.errors.APIError:  # the volume's container is still being removed
            time.sleep(0.1)
        except ENGINE_ERRORS:  # `clean` finds it by its label
            return


def _with_inner(mount: mounts.Mount) -> list[tuple[str, str]]:
    """Return the source and target of a mount and of each mount inside it, which one overlay would hide."""
    source = os.path.realpath(mount.source)
    inner = mount_table.below(source) if os.path.isdir(source) else []
    return [
        (source, mount.target),
        *((path, os.path.join(mount.target, os.path.relpath(path, source))) for path in inner),
    ]


class Overlays:
    """The mounts of one container. `cleanup` removes what the container wrote to them."""

    def __init__(
        self,
        client: docker.DockerClient,
        given: Sequence[str],
        exchange: Path,
        labels: dict[str, str],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._client = client
        self._exchange = exchange
        self._labels = labels
        self._cleanup = cleanup
        self.binds = [text for text in given if not mounts.parse(text).needs_protection]
        self.folders: list[tuple[str, str]] = []  # sources and targets
        targets = {mounts.parse(text).target for text in self.binds}
        protected = [mount for mount in map(mounts.parse, given) if mount.needs_protection]
        for mount in protected:
            for source, target in _with_inner(mount):
                if target not in targets:
                    targets.add(target)
                    self._add(source, target)

    def _add(self, source: str, target: str) -> None:
        if os.path.isdir(source):
            self.folders.append((source, target))
        elif not os.path.isfile(source):  # a socket or a device holds no data of the user's
            self.binds.append(f"{source}:{target}")
        elif os.path.getsize(source) > LARGEST_COPY or not os.access(source, os.R_OK):
            self.binds.append(f"{source}:{target}:ro")
        else:
            copy = self._exchange.parent / f"mounted-{len(self.binds)}"
            shutil.copy2(source, copy)
            with contextlib.suppress(PermissionError):
                os.chown(copy, os.stat(source).st_uid, os.stat(source).st_gid)
            self.binds.append(f"{copy}:{target}")

    def _scratch(self) -> str:
        """Make a volume and return its folder. A plain user could not remove a folder that a container's root wrote."""
        volume = self._client.volumes.create(f"stackproof-{uuid.uuid4().hex[:12]}", labels=self._labels)
        self._cleanup.callback(_remove, volume)
        return str(volume.attrs["Mountpoint"])

    def for_docker(self) -> list[Mount]:
        """Return an overlay for each folder, as a local volume, which can be any type of file system."""
        rootless = "name=rootless" in (self._client.info().get("SecurityOptions") or [])
        # With these a folder can be renamed, and a chmod copies no data. Only root may ask for them.
        extra = "userxattr" if rootless else "redirect_dir=on,metacopy=on"
        overlays = []
        for source, target in self.folders:
            lower = source.replace("\\", "\\\\").replace(",", "\\,").replace(":", "\\:")
            layers = f"lowerdir={lower},upperdir={self._scratch()},workdir={self._scratch()},{extra}"
            driver = DriverConfig("local", {"type": "overlay", "device": "overlay", "o": layers})
            overlays.append(Mount(target, None, no_copy=True, driver_config=driver))
        return overlays

    def for_podman(self) -> list[str]:
        return [f"{source}:{target}:O" for source, target in self.folders]

    def give_owners(self, container: Container) -> None:
        """Give each overlay its source's owner and mode. It starts with its scratch volume's, which are root's."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for source, target in self.folders:
                about = os.stat(source)
                entry = tarfile.TarInfo(target.strip("/"))
                entry.type, entry.mode = tarfile.DIRTYPE, stat.S_IMODE(about.st_mode)
                entry.uid, entry.gid, entry.mtime = about.st_uid, about.st_gid, about.st_mtime
                tar.addfile(entry)
        container.put_archive("/", archive.getvalue())
