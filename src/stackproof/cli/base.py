"""`stackproof base`."""

from typing import Annotated

import typer


def base(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENT...]", help="More for mmdebstrap, such as a mirror.")
    ] = None,
) -> None:
    """Make a base image from Debian's packages, for hosts that reach no registry. Needs mmdebstrap."""
    from stackproof.runtimes.docker import base_image

    print(f"Made {base_image.make(arguments or [])}. Stacks are built on it from now on.")
