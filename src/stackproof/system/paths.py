"""Where stackproof's own files are."""

import os
import shutil
import sysconfig
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parents[1]
# A wheel carries a copy of images/; an editable install uses the checkout's.
IMAGES = _PACKAGE / "_images" if (_PACKAGE / "_images").is_dir() else _PACKAGE.parents[1] / "images"


def cache() -> Path:
    """Return the folder of the environments that stackproof builds."""
    return Path(os.environ.get("STACKPROOF_CACHE") or platformdirs.user_cache_dir("stackproof")).absolute()


def nearest_existing(path: Path) -> Path:
    """Return the path itself if it exists, or else the closest folder above it that does."""
    path = path.absolute()
    while not os.path.exists(path):
        path = path.parent
    return path


def py_spy() -> str | None:
    """Return the py-spy that was installed with stackproof, or else any on PATH."""
    beside = os.pathsep.join([str(_PACKAGE.parent / "bin"), sysconfig.get_path("scripts")])
    return shutil.which("py-spy", path=beside) or shutil.which("py-spy")
