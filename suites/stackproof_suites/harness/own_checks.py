"""The team's own file of checks. Only the ranks that run one of them load it, so it cannot spoil any other check."""

import os
import sys
import types

from stackproof_suites.protocol import SourceFile

MODULE = "stackproof_own_checks"


def save(file: SourceFile, folder: str) -> str:
    """Write the file where the ranks can read it, and where a traceback finds its lines."""
    path = os.path.join(folder, file.name)
    with open(path, "w", encoding="utf-8") as stream:
        stream.write(file.text)
    return path


def load(path: str) -> None:
    """Run the file, which registers its checks."""
    module = sys.modules[MODULE] = types.ModuleType(MODULE)
    module.__file__ = path
    # As text, since the encoding that the file may declare was that of the original.
    with open(path, encoding="utf-8") as stream:
        exec(compile(stream.read(), path, "exec"), vars(module))
