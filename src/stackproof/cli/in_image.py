"""The entrypoint of a standalone image. It runs a command of stackproof, by default `matrix`, or another program."""

import os
import shutil
import sys
from collections.abc import Sequence

from stackproof import cli
from stackproof.runtimes.own_image import entering
from stackproof.standalone import container
from stackproof.system import own_image

_OWN_FLAGS = ("-h", "--help", "--version")


def own_arguments(words: Sequence[str]) -> list[str] | None:
    """Read the words after the image as arguments of stackproof. Return None if they name another program."""
    if not words:
        return ["matrix"]
    first, *rest = words
    if first == "stackproof":
        return rest
    if first in cli.COMMANDS or first in _OWN_FLAGS or (first == "--verbose" and set(rest[:1]) & set(cli.COMMANDS)):
        return list(words)
    if first.startswith("-"):
        return ["matrix", *words]
    return None if "/" in first or shutil.which(first) else list(words)


def _run_in_the_stack(words: Sequence[str]) -> None:
    image = own_image.read()
    command = [*image.entrypoint, *words]
    env = image.env | entering.environment()
    entering.become_the_images_user()
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        print(f"Error: {command[0]} cannot be run: {error.strerror}.", file=sys.stderr)
        sys.exit(2)


def main() -> None:
    arguments = own_arguments(sys.argv[1:])
    if arguments is None:
        _run_in_the_stack(sys.argv[1:])
    else:
        sys.argv[1:] = arguments
        cli.main(before_parsing=container.prepare)
