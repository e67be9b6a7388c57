"""The paths of the user's that a stack is given, each written SOURCE:TARGET[:MODE]."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stackproof.config import Config
from stackproof.errors import UsageError


class Mount(NamedTuple):
    source: str
    target: str
    modes: Sequence[str]

    @property
    def writable(self) -> bool:
        """Tell whether the user has allowed a workload's real writes."""
        return "rw" in self.modes

    @property
    def needs_protection(self) -> bool:
        return not (self.writable or "ro" in self.modes)


def parse(text: str) -> Mount:
    source, target, *mode = text.split(":")
    return Mount(source, target, "".join(mode).split(","))


def inside(given: Sequence[str], folder: Path) -> str | None:
    """Return the path at which a container sees this folder of the host, if it is mounted."""
    for mount in map(parse, given):
        if folder.is_relative_to(mount.source):
            return str(mount.target / folder.relative_to(mount.source))
    return None


def _claims_in_the_patch(config: Config) -> Iterator[str]:
    """Yield each path at which a pod mounts a volume that outlives it, unless the patch sets readOnly."""
    pod = config.kubernetes.patch.get("spec", {}).get("template", {}).get("spec", {})
    kinds = {"persistentVolumeClaim", "hostPath", "nfs", "csi"}
    volumes = {}
    for volume in pod.get("volumes", []):
        for kind in kinds & set(volume):
            volumes[volume.get("name")] = volume[kind]
    for container in pod.get("containers", []):
        for mount in container.get("volumeMounts", []):
            volume = volumes.get(mount.get("name"))
            if volume is not None and "readOnly" not in mount and "readOnly" not in volume:
                yield mount.get("mountPath", mount["name"])


def refuse_unprotected(config: Config, runtime: str) -> None:
    """Raise UsageError for a mount that needs an overlay, which a container on another machine cannot have."""
    why = f"With --runtime {runtime} a workload's writes cannot be kept off"
    for mount in map(parse, config.container.mounts):
        if mount.needs_protection:
            place = f"{mount.source}:{mount.target}"
            raise UsageError(f"{why} {mount.source}. Mount it as {place}:ro, or as {place}:rw to allow real writes.")
    if runtime != "kubernetes":
        return
    for path in _claims_in_the_patch(config):
        raise UsageError(f"{why} {path}. Give that volumeMount readOnly = true, or readOnly = false to allow them.")
