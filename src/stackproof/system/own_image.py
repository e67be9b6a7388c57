"""The standalone image that this copy of stackproof is part of, if it is."""

import functools
import platform
import re
from pathlib import Path

from pydantic import BaseModel

from stackproof.errors import UsageError

FOLDER = Path("/opt/stackproof")
DESCRIPTION = "image.json"
BUILD = "build.json"
OUT = Path("/out")
GPU_ADVICE = "Start the container with --gpus all; in Podman --device nvidia.com/gpu=all, and in Apptainer --nv."
SHM_ADVICE = "Start the container with --shm-size=8g."


class OwnImage(BaseModel):
    """The stack below the tool, and how its image would have started it."""

    spec: str
    name: str
    env: dict[str, str]
    cuda: str | None
    entrypoint: list[str]
    user: str
    workdir: str


@functools.cache
def find() -> OwnImage | None:
    # By this file's place, so that another stackproof which is installed in the stack is not misled.
    if FOLDER not in Path(__file__).parents:
        return None
    return OwnImage.model_validate_json((FOLDER / DESCRIPTION).read_bytes())


def read() -> OwnImage:
    image = find()
    if not image:
        raise UsageError("The stack `self` exists only inside an image from `build --standalone`. Name another.")
    return image


def has_a_made_up_name() -> bool:
    """Tell whether the host name is only the name that an engine gives each new container."""
    return bool(find() and re.fullmatch(r"[0-9a-f]{12}|localhost", platform.node()))


def is_mounted(folder: Path) -> bool:
    """Tell whether a folder is mounted into the container."""
    # The device would not tell: under some engines the container's root is on the same disk as the host's folder.
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    points = {mount.split()[4].replace(r"\040", " ") for mount in mounts}
    return any(folder.resolve().is_relative_to(point) for point in points - {"/"})


def refuse_unmounted(folder: Path) -> None:
    """Raise UsageError if what is written to this folder would go with the container."""
    if find() and not is_mounted(folder):
        raise UsageError(f'{folder} would be lost with this container. Start it with -v "$PWD":{OUT}.')
