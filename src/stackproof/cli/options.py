"""Turns a command's options class into typer's parameters, and holds the few options that only the command line has."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import typer

from stackproof.options.declare import Option, Options, declared

Stacks = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[STACK]...",
        help="A stack is torch=2.7.1[,cuda=12.6][,nccl=2.27.7], ngc:25.06, image:REF, dockerfile:PATH or python:PATH. "
        "Add ,name=NAME to name it and ,env.VAR=VALUE to set a variable. Except in python: stacks, ,pip=PACKAGE and "
        ",requirements=FILE install packages. The first stack is the baseline. Default: the stacks of the config.",
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and stop.")]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON document on stdout, and everything else on stderr.")
]
Verbose = Annotated[
    bool,
    typer.Option("--verbose", help="Log on stderr each program that is started and each job that is sent to a stack."),
]


def _parameter(name: str, annotation: Any, default: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _from_field(name: str, declaration: Option, field_type: Any) -> inspect.Parameter:
    """Every parameter defaults to None, so that an option which was typed differs from one which was not."""
    flag = declaration.flag
    if field_type == bool | None:  # a stored run may have it on, so it can be turned off
        flag += "/--no-" + flag.removeprefix("--")
    metavar = declaration.metavar or "|".join(declaration.choices) or None
    info = typer.Option(flag, help=declaration.help, metavar=metavar, rich_help_panel=declaration.group)
    return _parameter(name, Annotated[field_type | None, info], None)


def _from_class(options: type[Options]) -> list[inspect.Parameter]:
    field_types = get_type_hints(options)
    return [_from_field(name, declaration, field_types[name]) for name, declaration in declared(options).items()]


def _gather(options: type[Options], arguments: dict[str, Any]) -> Options:
    """Take the values that were typed for this class out of `arguments`."""
    values = {}
    for name, declaration in declared(options).items():
        value = arguments.pop(name)
        if value is not None and value != []:
            values[name] = value.lower() if declaration.choices else value
    return options.from_values(values)


def show_debug_lines() -> None:
    from stackproof.system import debug, version

    debug.show_on_stderr()
    debug.log.debug("stackproof %s", version.installed())


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command as typer needs it: with a parameter for each field of its `options`, and with --verbose."""
    options: type[Options] | None = get_type_hints(command).get("options")
    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if options and parameter.name == "options":
            parameters += _from_class(options)
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    parameters.append(_parameter("verbose", Verbose, False))

    @functools.wraps(command)
    def call(verbose: bool, **arguments: Any) -> None:
        if verbose:
            show_debug_lines()
        if options:
            arguments["options"] = _gather(options, arguments)
        command(**arguments)

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
