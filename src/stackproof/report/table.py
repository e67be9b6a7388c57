"""The table with which a report opens, in words. The page, the terminal and report.md each lay it out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stackproof.judge import traits
from stackproof.judge.enums import Change
from stackproof.report import tallies
from stackproof.report.summary import Figure, Loss, Overview, Stack, Summary
from stackproof.system import units

AS_A_FACTOR_FROM = 3  # "+640%" is hard to read


@dataclass(frozen=True)
class Cell:
    value: str = "-"
    where: str = ""  # such as "at 8 GiB"
    change: str = ""
    interval: str = ""
    found: Change = Change.SKIPPED

    @property
    def figure(self) -> str:
        return f"{self.value} {self.where}".strip()

    @property
    def difference(self) -> str:
        return f"{self.change} {self.interval}".strip()

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.figure, self.difference)))


@dataclass(frozen=True)
class Column:
    title: str
    hint: str
    cells: Sequence[Cell]  # by stack


def _digits(number: float) -> str:
    """Three significant digits, and never an exponent."""
    if not 0 < number < math.inf:
        return f"{number:g}"
    return f"{number:.{max(2 - math.floor(math.log10(float(f'{number:.3g}'))), 0)}f}"


def _duration(seconds: float) -> str:
    """With as many digits as its neighbours in a column."""
    if seconds < 1e-3:
        return f"{_digits(seconds * 1e6)} \u00b5s"
    return f"{_digits(seconds * 1e3)} ms" if seconds < 1 else f"{_digits(seconds)} s"


def value(figure: Figure) -> str:
    match figure.unit:
        case "GB/s":
            return f"{_digits(figure.value)} GB/s"
        case "us":
            return _duration(figure.value / 1e6)
        case "s":
            return _duration(figure.value)
        case "bytes":
            return units.show_bytes(round(figure.value))
        case "throughput":
            return _digits(figure.value)


def _percent(ratio: float) -> str:
    percent = (ratio - 1) * 100
    text = f"{percent:+.1f}" if abs(percent) < 9.95 else f"{percent:+.0f}"
    return text if float(text) else "0.0"


def _in_scale(figure: Figure, ratio: float) -> str:
    return _digits(ratio) if (figure.ratio or 1) >= AS_A_FACTOR_FROM else _percent(ratio)


def change(figure: Figure) -> str:
    """Such as "-29%" or "7.40x"."""
    ratio = figure.ratio or 1
    return _in_scale(figure, ratio) + ("x" if ratio >= AS_A_FACTOR_FROM else "%")


def _cell(figure: Figure | None) -> Cell:
    if not figure:
        return Cell()
    where = f"at {units.show_bytes(figure.bytes)}" if figure.bytes else ""
    if figure.ratio is None:
        return Cell(value(figure), where)
    interval = " to ".join(_in_scale(figure, end) for end in figure.interval or ())
    return Cell(value(figure), where, change(figure), f"({interval or 'no interval'})", figure.change)


def _starts(stack: Stack) -> Cell:
    failures, trials = stack.starts.failures, stack.starts.trials
    if not trials:
        return Cell()
    if not failures:
        return Cell(f"0 of {trials}", interval=f"rate under {tallies.upper_bound(trials)}")
    return Cell(f"{failures} of {trials}", interval=f"rate {tallies.between(failures, trials)}", found=Change.WORSE)


def _loss(loss: Loss | None, step: int, is_last: bool) -> Cell:
    if not loss:
        return Cell()
    found = Change.WORSE if loss.wrong else Change.SKIPPED
    mean = loss.median[max(step // loss.stride - 1, 0)]
    if mean is None or (loss.not_finite and loss.wrong):
        return Cell("not finite", found=found)
    drift = "" if loss.drift is None else f"drift {loss.drift * 100:.3g}%"
    return Cell(f"{mean:.4g}", "" if is_last else f"at step {step}", interval=drift, found=found)


def _of_workload(summary: Summary, check: str) -> list[Column]:
    """Its speed, and its loss at the last step that every stack reached."""
    name = traits.short_name(check)
    rows = {row.stack: row for row in summary.workloads if row.check == check}
    figures = [row.workloads.get(check) for row in summary.overview]
    hint = "time per step" if any(row.steps for row in rows.values()) else "wall time"
    if any(figure.unit == "throughput" for figure in figures if figure):
        hint = "printed throughput"
    losses = [rows[stack.name].loss if stack.name in rows else None for stack in summary.stacks]
    lengths = {len(loss.median) * loss.stride for loss in losses if loss}
    cells = [_loss(loss, min(lengths, default=0), len(lengths) == 1) for loss in losses]
    return [Column(f"Your job: {name}", hint, [*map(_cell, figures)]), Column(f"Loss: {name}", "at the end", cells)]


def _shows_starts(summary: Summary) -> bool:
    """A run of workloads alone has one start a stack, which tells nothing unless it failed."""
    jobs = {row.check for row in summary.workloads}
    only_jobs = jobs and all(check.check in jobs for check in summary.checks)
    return not only_jobs or any(stack.starts.failures for stack in summary.stacks)


def versions(summary: Summary, stack: Stack) -> str:
    """What a stack loaded. On CPU its CUDA and NCCL take no part."""
    observed = stack.observed
    loaded = {"torch": (observed.torch or "").partition("+cu")[0]}
    if summary.device == "cuda":
        loaded |= {"CUDA": observed.cuda or "", "NCCL": observed.nccl_loaded or ""}
    return ", ".join(f"{name} {version}" for name, version in loaded.items() if version)


def _benchmarks(summary: Summary) -> str:
    return ", ".join(dict.fromkeys(traits.short_name(row.benchmark) for row in summary.overview if row.benchmark))


def columns(summary: Summary) -> list[Column]:
    """Those in which any stack has a figure."""

    def cells(figure_of: Callable[[Overview], Figure | None]) -> list[Cell]:
        return [_cell(figure_of(row)) for row in summary.overview]

    benchmarks = _benchmarks(summary)
    bandwidths = cells(lambda row: row.bandwidth)
    if len({row.benchmark for row in summary.overview if row.benchmark}) > 1:  # imported logs need not be alike
        bandwidths = [
            replace(cell, where=f"{cell.where} of {traits.short_name(row.benchmark)}") if row.benchmark else cell
            for cell, row in zip(bandwidths, summary.overview, strict=True)
        ]
    starts = [_starts(stack) for stack in summary.stacks] if _shows_starts(summary) else []
    memory = "GPU memory" if summary.device == "cuda" else "Host memory"
    found = [
        Column("Peak bandwidth", f"{benchmarks}, bus bandwidth", bandwidths),
        Column("Latency", "at the smallest size", cells(lambda row: row.latency)),
        Column("Start-up", "init to teardown", cells(lambda row: row.startup)),
        Column("Failed starts", "hangs and errors", starts),
        Column(memory, "before the model", cells(lambda row: row.memory)),
    ]
    for check in dict.fromkeys(row.check for row in summary.workloads):
        found += _of_workload(summary, check)
    return [column for column in found if any(cell != Cell() for cell in column.cells)]


def has_changes(shown: Sequence[Column]) -> bool:
    return any(cell.change for column in shown for cell in column.cells)


def changes_legend(summary: Summary) -> str:
    return f"Changes are from {'run 1' if summary.compared else 'the baseline'}, with 95% intervals in brackets."


def legend(summary: Summary) -> str:
    """How to read the table, for the forms that have no room in its head."""
    sentences = []
    if benchmarks := _benchmarks(summary):
        sentences.append(f"Bus bandwidth and latency are those of {benchmarks}.")
    if has_changes(columns(summary)):
        sentences.append(changes_legend(summary))
    return " ".join(sentences)
