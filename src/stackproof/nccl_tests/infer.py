"""Works out the collective and the rank count of a log that does not state them."""

import re
from collections.abc import Callable
from typing import NamedTuple

from stackproof.errors import UsageError
from stackproof.nccl_tests.table import Table
from stackproof.store import Json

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


def _width(dtype: str) -> int:
    return int(re.sub(r"e\dm\d|\D", "", dtype) or 8) // 8


def _fits(table: Table, name: str, n: int, row: Json, columns: bool) -> bool:
    shape = SHAPES[name]
    if row["bytes"] != row["count"] * _width(row["dtype"]) * (n if shape.split else 1):
        return False
    algbw, busbw = row["algbw_gb_s"] or 0, row["busbw_gb_s"] or 0
    # Until 2020 the split collectives printed the two bandwidths alike.
    factors = [shape.factor(n), *([1.0] if shape.split and "error" in row else [])]
    rounding = 0.016 if algbw < 1000 else 0.16
    if not any(abs(busbw - algbw * factor) <= rounding for factor in factors):
        return False
    if not columns:
        return True
    reduces = row["redop"] not in (None, "none")
    if shape.rooted != (row["root"] is not None and row["root"] >= 0) or (
        shape.reduces != reduces and name != "sendrecv"
    ):
        return False
    if table.blank_redop is not None and table.blank_redop != (name == "all_to_all"):
        return False
    in_place = row["in_place"]
    return row["wrong"] is None or not in_place or shape.checks_in_place == (in_place["wrong"] is not None)


def _stated_ranks(table: Table) -> int | None:
    ranks = [rank for group, rank in table.devices if group == 0]
    return (
        len(ranks)
        if len(ranks) == len(table.devices) == max(ranks, default=-1) + 1 or len(ranks) < len(table.devices)
        else None
    )


def resolve(table: Table, source: str, collective: str | None, ranks: int | None) -> tuple[str, int]:
    """What the log says wins; the options fill in what it leaves open."""
    name, n = table.collective, _stated_ranks(table) or None
    if name and n:
        return name, n
    rows = sorted((row for row in table.rows if row["bytes"]), key=lambda row: -(row["algbw_gb_s"] or 0))[:6]
    names = [name] if name else [collective] if collective else list(SHAPES)
    counts = [n or ranks] if n or ranks else range(1, MOST_RANKS + 1)
    fitting = [
        (each, count)
        for each in names
        for count in counts
        if count and (each not in SHAPES or all(_fits(table, each, count, row, len(names) > 1) for row in rows))
    ]
    found_names = list(dict.fromkeys(each for each, _ in fitting))
    if len(fitting) == 1:
        return fitting[0]
    if not fitting:
        tried = f"{names[0] if len(names) == 1 else 'any known collective'}" + (
            f" on {n or ranks} ranks" if n or ranks else ""
        )
        raise UsageError(f"{source}: its sizes and bandwidths do not fit {tried}. Check --collective and --ranks.")
    asks = [f"--collective (it could be {' or '.join(found_names)})"] if len(found_names) > 1 else []
    asks += ["--ranks"] if len({count for _, count in fitting}) > 1 else []
    raise UsageError(f"{source} does not say what it measured. Give {' and '.join(asks)}.")
