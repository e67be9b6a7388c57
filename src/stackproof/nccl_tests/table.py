"""One run of an nccl-tests program, whichever layout it was read from."""

from dataclasses import dataclass, field

from stackproof.store import PrintedFigures, PrintedRow

TYPE_NAMES = {"float": "float32", "half": "float16", "double": "float64", "int": "int32", "char": "int8"}
PROGRAM_NAMES = {"alltoall": "all_to_all", "alltoallv": "all_to_allv"}


def collective_of(program: str) -> str | None:
    name, found, _ = program.rpartition("/")[2].partition("_perf")
    return PROGRAM_NAMES.get(name, name) if found else None


@dataclass
class Table:
    rows: list[PrintedRow] = field(default_factory=list)
    collective: str | None = None
    devices: dict[tuple[int, int], tuple[str, str, str]] = field(default_factory=dict)  # (group, rank): host, bus, name
    gpus_per_process: int = 1
    blank_redop: bool | None = None  # in the 2019 layout, all-to-all alone has a redop column with nothing in it
    graph: bool = False
    blocking: bool = False
    nccl: str | None = None
    finished: bool = False
    out_of_bounds: int = 0
    failure: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def mode(self) -> str:
        if self.graph:
            return "graph"
        return "blocking" if self.blocking else "pipelined"


def row(
    size: int, count: int, dtype: str, redop: str | None, root: int | None, placements: list[PrintedFigures]
) -> PrintedRow:
    first, *rest = placements
    made: PrintedRow = {
        "bytes": size,
        "count": count,
        "dtype": TYPE_NAMES.get(dtype, dtype),
        "redop": redop,
        "root": root,
        "time_us": first["time_us"],
        "algbw_gb_s": first["algbw_gb_s"],
        "busbw_gb_s": first["busbw_gb_s"],
        "wrong": first["wrong"],
        "in_place": rest[0] if rest else None,
    }
    if "error" in first:
        made["error"] = first["error"]
    return made
