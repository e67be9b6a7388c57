"""Where stackproof's own files are."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel carries a copy of images/; an editable install uses the checkout's.
IMAGES = _PACKAGE / "_images" if (_PACKAGE / "_images").is_dir() else _PACKAGE.parents[1] / "images"


def cache() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stackproof"
    return Path(os.environ.get("STACKPROOF_CACHE") or default).absolute()


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.exists(folder))
