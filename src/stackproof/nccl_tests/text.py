"""Reads the text that nccl-tests has printed since 2017, as it arrives in real logs."""

import math
import re
from collections.abc import Mapping, Sequence

from stackproof.nccl_tests.table import Table, collective_of, row
from stackproof.store import PrintedFigures, PrintedRow
from stackproof.system.text import strip_ansi
from stackproof_suites.harness.probe import version_text

_TAG = re.compile(r"\[\d+,\d+\]<std(?:out|err)>:|\[\d+\](?= |$)")
_PREFIX = re.compile(r"^(?:\s*(?:\d{4}-\d\d-\d\dT[\d:.]+Z|\d+:(?=\s|#|$)|\[[\w./:-]+\]:?(?=\s|#)|>))+")
_NCCL_LINE = re.compile(
    r"(?:\[[\d\- :.]+\] )?[A-Za-z][\w.-]*:\d+:\d+ \[\d+\] .*NCCL (?:INFO|WARN|ATTN).*|NCCL version \d.*"
)
_DEVICE = re.compile(
    r"Rank\s+(\d+)(?:\s+Group\s+(\d+))?(?:\s+Pid\s+\d+)?\s+on\s+(\S+)\s+device\s+\d+\s+\[(\S*)\]\s*(.*)"
)
_FAILURE = re.compile(
    r"Test (?:NCCL |CUDA )?failure.*|Test timeout.*|(?:NCCL|Cuda) failure \S+:\d+.*|Segmentation fault.*"
)
_TYPE = re.compile(r"u?int(?:8|32|64)?|char|half|float|double|bfloat16|f8e\dm\d")
_FIGURE = re.compile(r"-?(?:\d+\.?\d*(?:e[+-]?\d+)?|inf|nan)|N/A", re.IGNORECASE)
# What the layouts before 2022 allowed as `error`, per rank beyond the first.
TOLERANCES = {"float32": 1e-5, "float16": 1e-2, "bfloat16": 1e-2, "float64": 1e-12}


def _number(cell: str) -> float | None:
    value = math.nan if cell.upper() == "N/A" else float(cell)
    return value if math.isfinite(value) else None


class _Reader:
    def __init__(self) -> None:
        self.tables = [Table()]
        self.milliseconds = False
        self.deviation = False  # the last column is the largest error, not a count
        self.width = 4  # columns per placement
        self.placements = 2
        self.has_root = self.has_redop = False
        self.pending = ""  # a row that another line broke into

    @property
    def table(self) -> Table:
        return self.tables[-1]

    def _fresh(self) -> Table:
        """The table of a run that is beginning: a new one, unless the last is still unused."""
        if self.table.rows or self.table.finished or self.table.failure:
            self.tables.append(Table())
        return self.table

    def _placement(self, cells: Sequence[str]) -> PrintedFigures | None:
        time, algbw, busbw, check = map(_number, cells[:4])
        if time is None:
            return None
        figures = PrintedFigures(
            time_us=round(time * 1000, 6) if self.milliseconds else time,
            algbw_gb_s=algbw,
            busbw_gb_s=busbw,
            wrong=check,
        )
        if cells[3].lower().lstrip("-") in ("nan", "inf"):
            figures["wrong"] = 1
        elif self.deviation:
            figures["wrong"] = None if check is None else 0
            figures["error"] = check
        return figures

    def _row(self, line: str) -> bool:
        """Add the line to the table if it is a whole row, and say whether it was."""
        cells = line.split()
        rest = cells[3:]
        redop = None
        if rest and re.fullmatch(r"[a-z]+", rest[0]) and not _FIGURE.fullmatch(rest[0]):
            redop = rest.pop(0)
        while rest and not _FIGURE.fullmatch(rest[-1]):  # the date and time of -S
            rest.pop()
        if len(rest) == self.width * self.placements + 1 and re.fullmatch(r"-?\d+", rest[0]):
            root = int(rest.pop(0))
        elif len(rest) == self.width * self.placements and not (self.has_root and re.fullmatch(r"-?\d+", rest[0])):
            root = None
        else:
            return False
        if not all(map(_FIGURE.fullmatch, rest)):
            return False
        placements = [self._placement(rest[start:]) for start in range(0, len(rest), self.width)]
        if self.deviation:
            self.table.blank_redop = self.has_redop and redop is None
        if placements[0]:
            self.table.rows.append(
                row(int(cells[0]), int(cells[1]), cells[2], redop, root, [p for p in placements if p])
            )
        return True

    def _header(self, words: list[str]) -> None:
        self.milliseconds = "res" in words
        self.deviation = "res" in words or "error" in words
        self.placements = words.count("algbw")
        self.width = 8 if "i_min" in words else 4
        self.has_root = "root" in words
        self.has_redop = "redop" in words
        if "cputime" in words:
            self.table.notes.append("its time column is CPU enqueue time (-C 1); the bandwidths use the full time")

    def _comment(self, line: str) -> None:
        if match := re.search(r"nccl-library=(\d+)", line):
            self._fresh().nccl = version_text(int(match[1]))
        elif match := re.search(r"Collective test starting: (\S+)", line):
            self._fresh().collective = collective_of(match[1])
        elif match := re.search(r"nThread\s+(\d+)\s+nGpus\s+(\d+)", line):
            self._fresh().gpus_per_process = int(match[1]) * int(match[2])
            self.table.graph = bool(re.search(r"graph:\s*[1-9]", line))
        elif "Blocking Enabled" in line:
            self.table.blocking = True
        elif match := _DEVICE.search(line):
            key = (int(match[2] or 0), int(match[1]))
            if key == (0, 0) and key in self.table.devices:
                self.table.notes.append("it has two rank 0s, so the ranks ran as separate jobs: was it built with MPI?")
            self.table.devices[key] = (match[3], match[4], match[5].strip())
        elif "algbw" in line and "busbw" in line:
            self._header(line.split())
        elif match := re.search(r"Out of bounds values\s*:\s*(\d+)", line):
            self.table.out_of_bounds += int(match[1])
            self.table.finished = True
        elif match := _FAILURE.search(line):
            self.table.failure = self.table.failure or match[0].strip()

    def read(self, raw: str) -> None:
        if version := re.search(r"NCCL version (\d+\.\d+\.\d+)", raw):
            self.table.nccl = self.table.nccl or version[1]
        line = _PREFIX.sub("", _TAG.sub(" ", _NCCL_LINE.sub("", strip_ansi(raw))))
        cells = line.split()
        starts_row = len(cells) >= 3 and cells[0].isdigit() and cells[1].isdigit() and _TYPE.fullmatch(cells[2])
        continues = self.pending and cells and _FIGURE.fullmatch(cells[0])
        if starts_row and self.pending:
            self.table.notes.append(f"the row for {self.pending.split()[0]} bytes is damaged and was left out")
        if continues and not starts_row:
            line = f"{self.pending} {line}"
        if starts_row or continues:
            if self._row(line):
                self.pending = ""
                return
            self.pending = line
        self._comment(line)


def parse(text: str) -> list[Table]:
    """Every run in a log. A run that hung before its first row is one too."""
    reader = _Reader()
    for line in text.split("\n"):
        reader.read(line)
    if reader.pending:
        reader.table.notes.append(f"the row for {reader.pending.split()[0]} bytes is cut short and was left out")
    return [table for table in reader.tables if table.rows or table.devices or table.failure]


def rows_of_output(output: Mapping[str, Sequence[str]]) -> list[PrintedRow]:
    """The rows that bench/nccl_tests printed. `output` has its lines by collective."""
    rows: list[PrintedRow] = []
    for collective, lines in output.items():
        for table in parse("\n".join(lines)):
            rows += [{**each, "collective": collective, "mode": table.mode} for each in table.rows]
    return rows
