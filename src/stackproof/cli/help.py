"""Lays out the --help of a command: its arguments, and then its options under the headings that they declare."""

from typing import Any

from typer.core import TyperCommand

from stackproof.options import commands

_FIRST_HEADINGS = (commands.STACKS, commands.GPUS, commands.CHECKS, commands.BENCHMARKS, commands.JOB)


def _place(heading: str) -> int:
    """What most runs need comes first, and the catch-all last."""
    if heading in _FIRST_HEADINGS:
        return _FIRST_HEADINGS.index(heading)
    return len(_FIRST_HEADINGS) + (heading == commands.OTHER)


def _spelling(option: Any) -> str:
    flags = ", ".join([*option.opts, *option.secondary_opts])
    return f"{flags} {option.metavar}" if option.metavar else flags


class GroupedHelp(TyperCommand):
    """A command whose help shows each metavar as it was declared. typer would add Python's types and more brackets."""

    def _parameters(self, ctx: Any, kind: str) -> list[Any]:
        return [parameter for parameter in self.get_params(ctx) if parameter.param_type_name == kind]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(argument.metavar for argument in self._parameters(ctx, "argument"))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(argument.metavar, argument.help) for argument in self._parameters(ctx, "argument")]
        if arguments:
            with formatter.section("Arguments"):
                formatter.write_dl(arguments)

        rows_by_heading: dict[str, list[tuple[str, str]]] = {}
        for option in self._parameters(ctx, "option"):
            heading = getattr(option, "rich_help_panel", None) or commands.OTHER
            rows_by_heading.setdefault(heading, []).append((_spelling(option), option.help))
        for heading in sorted(rows_by_heading, key=_place):
            with formatter.section(heading if len(rows_by_heading) > 1 else "Options"):
                formatter.write_dl(rows_by_heading[heading])
