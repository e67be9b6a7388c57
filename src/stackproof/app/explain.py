"""`explain`: reads the logs of any job."""

import io
import sys
import zlib
from collections.abc import Sequence
from typing import cast

from stackproof.diagnose.logs import Reader
from stackproof.errors import UsageError
from stackproof.system.text import unzipped


def read_logs(paths: Sequence[str]) -> Reader:
    """A reader that has seen these files, where "-" is standard input."""
    reader = Reader()
    for path in paths:
        try:
            if path == "-":
                reader.read(unzipped(cast(io.BufferedReader, sys.stdin.buffer)), "stdin")
            else:
                with open(path, "rb") as stream:
                    reader.read(unzipped(stream), path)
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(f"Cannot read {path}: {reason}. Check the file.") from None
    return reader
