"""Loads one package. This runs in a process of its own, which the package may crash or hang."""

import ctypes
import importlib
import os
import re
import traceback
from typing import List, Optional

from stackproof_suites.system import events, procs

MESSAGE_CHARACTERS = 400
# A binary may fail to load for want of something optional, such as FFmpeg. These failures are never of that kind.
BUILT_FOR_ANOTHER_STACK = re.compile(
    r"undefined symbol: (?:_Z[A-Z]{1,3}(?:3c10|2at\d|5torch|6caffe2)|aoti_torch_)"
    r"|lib(?:cudart|cublas|cudnn|nvrtc|cusparse)\w*\.so[.\d]*: cannot open shared object file"
)


def _why_no_binary_loads(binaries: List[str]) -> Optional[str]:
    """Try the binaries of a package that has loaded none, as many packages hide the error and go on without them.

    One that loads is enough, since a package may bring a binary for each of several releases.
    """
    if set(map(os.path.realpath, binaries)) & set(procs.mapped_files()):
        return None
    errors = []
    for path in binaries:
        try:
            ctypes.CDLL(path)
            return None
        except OSError as error:
            errors.append(str(error).replace(os.path.dirname(path) + "/", ""))
    return next(filter(BUILT_FOR_ANOTHER_STACK.search, errors), None)


def _why_no_import(modules: List[str]) -> Optional[str]:
    try:
        for module in modules:
            importlib.import_module(module)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        first: BaseException = error
        while first.__cause__:  # the last error of a chain often says only that an import failed
            first = first.__cause__
        return " ".join(f"{type(first).__name__}: {first}".split())[:MESSAGE_CHARACTERS]
    return None


def main(path: str) -> int:
    """Load the package that the file at `path` describes, and write what went wrong beside that file."""
    package = events.load(path)
    importlib.import_module("torch")  # an extension finds torch's libraries only once they are loaded
    of_import = _why_no_import(package["modules"])
    of_binaries = _why_no_binary_loads(package["binaries"])
    problems = [of_import] if of_import else []
    if of_binaries and of_binaries.rpartition(": ")[2] not in (of_import or ""):
        problems.append(f"its compiled code does not load: {of_binaries[:MESSAGE_CHARACTERS]}")
    events.publish(path + ".answer", {"problem": "; ".join(problems)})
    return 0
