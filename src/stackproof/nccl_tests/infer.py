"""Works out the collective and the rank count of a log that does not state them."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from stackproof.errors import UsageError
from stackproof.nccl_tests.table import Table
from stackproof.store import PrintedRow

MOST_RANKS = 4096


class Shape(NamedTuple):
    split: bool  # `size` is the whole and `count` one rank's part
    factor: Callable[[int], float]  # busbw / algbw
    reduces: bool = False
    rooted: bool = False
    checks_in_place: bool = True


def _share(n: int) -> float:
    return (n - 1) / n


SHAPES = {
    "all_reduce": Shape(False, lambda n: 2 * _share(n), reduces=True),
    "all_gather": Shape(True, _share),
    "reduce_scatter": Shape(True, _share, reduces=True),
    "all_to_all": Shape(True, _share, checks_in_place=False),
    "broadcast": Shape(False, lambda n: 1.0, rooted=True),
    "reduce": Shape(False, lambda n: 1.0, reduces=True, rooted=True),
    "sendrecv": Shape(False, lambda n: 1.0, checks_in_place=False),
    "gather": Shape(True, _share, rooted=True),
    "scatter": Shape(True, _share, rooted=True),
}
COLLECTIVES = (*SHAPES, "hypercube", "all_to_allv")


@functools.lru_cache
def _width(dtype: str) -> int:
    """Return the bytes in one element."""
    return int(re.sub(r"e\dm\d|\D", "", dtype) or 8) // 8


def _figures_fit(shape: Shape, ranks: int, row: PrintedRow) -> bool:
    """Tell whether a row's size and bandwidths are those of this collective on this many ranks."""
    parts = ranks if shape.split else 1
    if row["bytes"] != row["count"] * _width(row["dtype"]) * parts:
        return False
    algbw = row["algbw_gb_s"] or 0
    busbw = row["busbw_gb_s"] or 0
    factors = [shape.factor(ranks)]
    if shape.split and "error" in row:
        factors.append(1.0)  # until 2020 the split collectives printed the two bandwidths alike
    rounding = 0.016 if algbw < 1000 else 0.16
    return any(abs(busbw - algbw * factor) <= rounding for factor in factors)


def _columns_fit(table: Table, name: str, row: PrintedRow) -> bool:
    """Tell whether a row's root, reduction and in-place columns are those that this collective prints."""
    shape = SHAPES[name]
    rooted = row["root"] is not None and row["root"] >= 0
    reduces = row["redop"] not in (None, "none")
    if shape.rooted != rooted:
        return False
    if shape.reduces != reduces and name != "sendrecv":
        return False
    if table.blank_redop is not None and table.blank_redop != (name == "all_to_all"):
        return False
    in_place = row["in_place"]
    if row["wrong"] is None or not in_place:
        return True
    was_checked_in_place = in_place["wrong"] is not None
    return shape.checks_in_place == was_checked_in_place


def _stated_ranks(table: Table) -> int | None:
    """Return the rank count by the log's list of devices, unless that list has gaps."""
    ranks = [rank for group, rank in table.devices if group == 0]
    if not ranks:
        return None
    several_groups = len(ranks) < len(table.devices)
    return len(ranks) if several_groups or len(ranks) == max(ranks) + 1 else None


def _fitting(table: Table, collective: str | None, ranks: int | None) -> list[tuple[str, int]]:
    """Return each collective and rank count that fits the table, within what is already known."""
    # The fastest rows lose the least to rounding.
    rows = [row for row in table.rows if row["bytes"]]
    rows = sorted(rows, key=lambda row: row["algbw_gb_s"] or 0, reverse=True)[:6]
    if collective:
        names = [collective]
    else:
        names = [name for name in SHAPES if all(_columns_fit(table, name, row) for row in rows)]
    counts = [ranks] if ranks else range(1, MOST_RANKS + 1)
    fitting = []
    for name in names:
        for count in counts:
            if name not in SHAPES or all(_figures_fit(SHAPES[name], count, row) for row in rows):
                fitting.append((name, count))
    return fitting


def _deciding_options(fitting: list[tuple[str, int]]) -> str:
    """Name the options that would choose among several collectives and rank counts."""
    names = list(dict.fromkeys(name for name, _ in fitting))
    needed = []
    if len(names) > 1:
        needed.append(f"--collective (it could be {' or '.join(names)})")
    if len({count for _, count in fitting}) > 1:
        needed.append("--ranks")
    return " and ".join(needed)


def resolve(table: Table, source: str, collective: str | None, ranks: int | None) -> tuple[str | None, int]:
    """Return the table's collective and rank count. The log wins, and the options fill in what it leaves open.

    A run that failed before its first row has no figures to put under either, so it may do without them.
    """
    stated_ranks = _stated_ranks(table)
    if table.collective and stated_ranks:
        return table.collective, stated_ranks
    collective = table.collective or collective
    ranks = stated_ranks or ranks
    if not any(row["bytes"] for row in table.rows):
        return collective, ranks or 0
    fitting = _fitting(table, collective, ranks)
    if len(fitting) == 1:
        return fitting[0]
    if not fitting:
        tried = collective or "any known collective"
        if ranks:
            tried += f" on {ranks} ranks"
        raise UsageError(f"{source}: its sizes and bandwidths do not fit {tried}. Check --collective and --ranks.")
    raise UsageError(f"{source} does not say what it measured. Give {_deciding_options(fitting)}.")
