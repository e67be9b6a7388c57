"""One run of an nccl-tests program, whichever layout it was read from."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stackproof.store import PrintedFigures, PrintedRow
from stackproof.store.soundness import LARGEST

TYPE_NAMES = {"float": "float32", "half": "float16", "double": "float64", "int": "int32", "char": "int8"}
PROGRAM_NAMES = {"alltoall": "all_to_all", "alltoallv": "all_to_allv"}


def collective_of(program: str) -> str | None:
    name, suffix, _ = program.rpartition("/")[2].partition("_perf")
    return PROGRAM_NAMES.get(name, name) if suffix else None


class Device(NamedTuple):
    host: str
    bus: str
    name: str


@dataclass
class Table:
    rows: list[PrintedRow] = field(default_factory=list)
    collective: str | None = None
    devices: dict[tuple[int, int], Device] = field(default_factory=dict)  # by group and rank
    gpus_per_process: int = 1
    blank_redop: bool | None = None  # in the 2019 layout, all-to-all alone has a redop column with nothing in it
    graph: bool = False
    blocking: bool = False
    nccl: str | None = None
    finished: bool = False
    out_of_bounds: int = 0
    failure: str | None = None
    notes: list[str] = field(default_factory=list)
    announced: bool = False  # the log has the line that nccl-tests begins with
    last_size_above: int | None = None  # by that line, only the sweep's last size is larger than this
    file_is_cut: bool = False  # the file's archive ends too early

    @property
    def is_clean(self) -> bool:
        has_wrong_values = self.out_of_bounds or any(row["wrong"] for row in self.rows)
        return self.finished and not has_wrong_values and not self.failure

    @property
    def may_be_whole(self) -> bool:
        """Tell whether a run that lacks its footer may well have ended: nothing shows that it stopped early."""
        if self.file_is_cut:
            return True
        if not self.rows:
            return False
        if self.last_size_above is None:  # a job's own log would have its beginning, so this is an excerpt
            return not self.announced
        return self.rows[-1]["bytes"] > self.last_size_above

    @property
    def nodes(self) -> int:
        """Return the number of hosts, or 0 if the run lists no devices."""
        return len({device.host for device in self.devices.values()})

    @property
    def mode(self) -> str:
        if self.graph:
            return "graph"
        return "blocking" if self.blocking else "pipelined"


def row(
    size: int, count: int, dtype: str, redop: str | None, root: int | None, placements: list[PrintedFigures]
) -> PrintedRow:
    first, *rest = placements
    times = [figures["time_us"] for figures in placements]
    if not all(0 <= number < LARGEST for number in (size, count, *times)):
        raise ValueError("no run of nccl-tests has such a size or time")
    printed: PrintedRow = {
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
        printed["error"] = first["error"]
    return printed
