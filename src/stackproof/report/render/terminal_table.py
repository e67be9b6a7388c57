"""The table of figures, laid out for a terminal of any width or for a pipe."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stackproof.judge.enums import FINDINGS, Change, Verdict
from stackproof.report.summary import Cell, Column, Stack, Summary
from stackproof.system.progress import plain

_CHANGE_STYLES = {Change.WORSE: "red", Change.BETTER: "green"}
UNBOUNDED = 10000


def verdict_style(verdict: Verdict, gpu_tested: bool) -> str:
    if verdict in FINDINGS:
        return "bold red"
    if verdict is not Verdict.PASS:
        return "yellow"
    return "green" if gpu_tested else ""


def _verdict(summary: Summary, stack: Stack) -> Text:
    return plain(stack.full_label, verdict_style(stack.verdict, summary.gpu_tested))


def _cell(cell: Cell, separator: str) -> Text:
    difference = plain(cell.difference, _CHANGE_STYLES.get(cell.judged, "dim"))
    return plain(cell.figure + separator) + difference if cell.difference else plain(cell.figure)


def _table(titles: Sequence[str], rows: Iterable[Sequence[Text]], ruled: bool) -> Table:
    laid_out = Table(box=box.SIMPLE_HEAD if ruled else None, pad_edge=False, show_edge=False)
    for title in titles:
        laid_out.add_column(plain(title), no_wrap=True)
    for row in rows:
        laid_out.add_row(*row)
    return laid_out


def _loaded(stack: Stack) -> Text:
    return plain(stack.loaded or "-", "dim")


def _print_for_grep(console: Console, summary: Summary, columns: Sequence[Column]) -> None:
    """Print a line for each stack, however long."""
    rows = [
        [plain(stack.title), _verdict(summary, stack), _loaded(stack)]
        + [_cell(column.cells[place], ", ") for column in columns]
        for place, stack in enumerate(summary.stacks)
    ]
    laid_out = _table(["Stack", "Verdict", "Loaded", *(column.title for column in columns)], rows, ruled=False)
    for segments in console.render_lines(laid_out, console.options.update_width(UNBOUNDED), pad=False):
        console.print(plain("".join(segment.text for segment in segments).rstrip()), soft_wrap=True)


def _in_two_lines(summary: Summary, columns: Sequence[Column], first: bool) -> Table:
    """Each change stands below its figure. Only the `first` table has the versions and the verdicts."""
    rows = []
    for place, stack in enumerate(summary.stacks):
        name = plain(stack.title)
        lead = [name + "\n" + _loaded(stack), _verdict(summary, stack)] if first else [name]
        rows.append(lead + [_cell(column.cells[place], "\n") for column in columns])
    titles = ["Stack", "Verdict"] if first else ["Stack"]
    return _table(titles + [column.title for column in columns], rows, ruled=True)


def _print_as_list(console: Console, summary: Summary, columns: Sequence[Column]) -> None:
    width = max((len(column.title) for column in columns), default=len("Loaded")) + 2
    for place, stack in enumerate(summary.stacks):
        console.print(plain(f"{stack.title}: ") + _verdict(summary, stack), soft_wrap=True)
        lines = {"Loaded": Cell(value=stack.loaded or "-")}
        lines |= {column.title: column.cells[place] for column in columns}
        for title, cell in lines.items():
            if not cell.is_empty:
                console.print(plain(f"  {title:{width}}") + _cell(cell, ", "), soft_wrap=True)


def _print_to_fit(console: Console, summary: Summary, columns: Sequence[Column]) -> None:
    """Print one table if it fits, or else two with the bandwidth and the latency in the first, or else a list."""
    unbounded = console.options.update_width(UNBOUNDED)
    for parts in ([columns], [columns[:2], columns[2:]]):
        tables = [_in_two_lines(summary, part, first=not number) for number, part in enumerate(parts)]
        if all(console.measure(table, options=unbounded).maximum <= console.width for table in tables):
            for table in tables:
                console.print(table, "")
            return
    _print_as_list(console, summary, columns)


def print_table(console: Console, summary: Summary) -> None:
    print_columns = _print_to_fit if console.is_terminal else _print_for_grep
    print_columns(console, summary, summary.table.columns)
    if legend := summary.table.legend:
        console.print(plain(legend, "dim"), soft_wrap=True)
