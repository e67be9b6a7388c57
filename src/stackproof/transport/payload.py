"""The files that every stack is given."""

import errno
import os
import shutil
from pathlib import Path

import stackproof_suites
from stackproof.errors import Halted
from stackproof.system import paths

ENTRY = "stackproof_suites/__main__.py"


def copy_to(folder: Path) -> None:
    """Put the suites in `folder`, with py-spy where this host has it."""
    suites = Path(stackproof_suites.__file__).parent
    py_spy = paths.py_spy()
    try:
        shutil.copytree(suites, folder / suites.name, ignore=shutil.ignore_patterns("__pycache__"))
        if py_spy:
            shutil.copy(py_spy, folder / "py-spy")
    except OSError as error:  # copytree's has a list of every file in place of an errno
        if os.strerror(errno.ENOSPC) not in str(error):
            raise
        raise Halted(f"The disk under {folder} is full") from None
