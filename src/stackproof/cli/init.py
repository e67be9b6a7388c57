"""`stackproof init`."""

from pathlib import Path
from typing import Annotated

import typer

from stackproof.errors import UsageError
from stackproof.system import invocation


def init(
    file: Annotated[Path, typer.Argument(metavar="[FILE]", help="The file to write. Default: stackproof.toml.")] = Path(
        "stackproof.toml"
    ),
) -> None:
    """Write a commented config file."""
    from stackproof.system import paths

    try:
        with open(file, "x", encoding="utf-8") as stream:
            stream.write((paths.IMAGES / "matrix.toml").read_text(encoding="utf-8"))
    except OSError as error:
        raise UsageError(f"{file} cannot be written: {error.strerror}. Name another file.") from None
    print(f"Wrote {file}. Edit it, then run: {invocation.as_called('matrix', '--config', str(file))}")
