"""Types for the text in stored documents. Each says what a field holds, which decides how it is masked and published.

A password may be a word such as "nvidia". Masking that word in the name of an image would break the name and give the
password away, so only commands and free text are searched for secrets.
"""

import enum
import sys


class Holds(enum.Enum):
    NAME = "name"  # one of stackproof's own words, an id or a version: never masked, and published as it is
    PLACE = "place"  # a path, an image or a name that the user chose: not masked, but `--redact` scrubs it
    MACHINE = "machine"  # a place that names hosts or a cluster, which `--redact` removes from all other text too
    PACKAGE = "package"  # NAME==VERSION, where the name may be private
    VARIABLE = "variable"  # the name of an environment variable, which tells whether its value is a secret
    STACK = "stack"  # a stack as it was typed: places, and variables whose values are free text
    COMMAND = "command"  # a line for a shell, whose options tell which values are secrets
    FREE_TEXT = "free text"  # anything else, such as a message or a log


if sys.version_info >= (3, 9):
    from typing import Annotated  # novermin

    Name = Annotated[str, Holds.NAME]
    Place = Annotated[str, Holds.PLACE]
    Machine = Annotated[str, Holds.MACHINE]
    Package = Annotated[str, Holds.PACKAGE]
    Variable = Annotated[str, Holds.VARIABLE]
    StackSpec = Annotated[str, Holds.STACK]
    Command = Annotated[str, Holds.COMMAND]
    FreeText = Annotated[str, Holds.FREE_TEXT]
else:  # only the host reads the declarations
    Name = Place = Machine = Package = Variable = StackSpec = Command = FreeText = str
