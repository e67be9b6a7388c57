"""Makes a base image from Debian's packages, for hosts that reach no registry."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stackproof.config import Config
from stackproof.errors import HarnessFault, UsageError
from stackproof.runtimes.docker import images
from stackproof.runtimes.docker.runtime import LOCAL_BASE, DockerRuntime, NoEngine
from stackproof.system import debug

_OPTIONS = (
    "--variant=apt",
    "--include=ca-certificates,python3,python3-venv",
    # The host's name and resolver are no part of a base image.
    '--customize-hook=rm -f "$1/etc/hostname" "$1/etc/resolv.conf"',
)
_PATH = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def make(arguments: Sequence[str], tag: str = LOCAL_BASE) -> str:
    """Run mmdebstrap with these further arguments, import the result into Docker, and return its tag."""
    if not shutil.which("mmdebstrap"):
        raise UsageError(
            "mmdebstrap is not installed. On Debian or Ubuntu: apt-get install mmdebstrap debian-archive-keyring"
        )
    try:
        client = DockerRuntime(Config()).client
    except NoEngine as reason:
        raise UsageError(f"A base image needs Docker, but {reason}. Check `docker info`.") from None
    with tempfile.TemporaryDirectory(prefix="stackproof-") as folder:
        archive = Path(folder, "base.tar")
        command = ["mmdebstrap", *_OPTIONS, "bookworm", str(archive), *arguments]
        debug.command(command)
        status = subprocess.run(command, stdout=sys.stderr, check=False).returncode
        if status:
            raise HarnessFault(f"mmdebstrap ended with status {status}. Its output above says why.")
        repository, _, version = tag.rpartition(":")
        try:
            client.api.import_image_from_file(str(archive), repository, version, changes=[_PATH])
            client.images.get(tag)  # the import reports a late failure only in its output
        except images.ENGINE_ERRORS as error:
            raise HarnessFault(f"Docker did not import the base image: {images.explain(error)}") from None
    return tag
