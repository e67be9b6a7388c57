"""Takes a job's own output out of the CSV that CloudWatch, Grafana, Splunk and the like export."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator

LONGEST_HEADER = 4096
LONGEST_RECORD = 100_000  # the csv module refuses a field much longer
_MESSAGE_COLUMNS = ("message", "@message", "textpayload", "log", "line", "_raw", "content", "logmessage")


def _message_column(header: str) -> tuple[str, int] | None:
    """Return the separator, and the index of the column with the job's own text."""
    for separator in ",;\t":
        row = next(csv.reader([header.replace("\r", "")], delimiter=separator), [])
        names = [name.strip(' "').lower() for name in row]
        known = [name for name in _MESSAGE_COLUMNS if name in names]
        if known and len(names) > 1:
            return separator, names.index(known[0])
    return None


def _records(chunks: Iterable[str]) -> Iterator[list[str]]:
    """Yield the records that end in each chunk. A quoted field may hold line ends."""
    record = ""
    quotes = 0
    for chunk in chunks:
        records = []
        for line in io.StringIO(chunk, newline="\n"):
            record += line
            quotes += line.count('"')
            if (line.endswith("\n") and not quotes % 2) or len(record) > LONGEST_RECORD:
                records.append(record)
                record = ""
                quotes = 0
        yield records
    yield [record] if record else []


def _message(record: str, separator: str, column: int) -> str:
    """Return the job's own text in a record, or the whole record if it does not fit the table."""
    try:
        return next(csv.reader([record], delimiter=separator))[column].removesuffix("\n") + "\n"
    except (csv.Error, IndexError):
        return record


def unwrapped(chunks: Iterator[str]) -> Iterator[str]:
    """Return a log as its job printed it. An empty line stands for the header, which keeps the lines' numbers."""
    first = next(chunks, "")
    header, line_end, _ = first[:LONGEST_HEADER].partition("\n")
    layout = _message_column(header) if line_end else None
    if not layout:
        return itertools.chain([first], chunks)
    separator, column = layout
    after_header = first[len(header) :]  # begins with the header's line end
    batches = _records(itertools.chain([after_header], chunks))
    return ("".join(_message(record, separator, column) for record in records) for records in batches)
