"""Takes a job's own output out of the JSON in which Docker and CloudWatch keep it."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator

HEAD_CHARACTERS = 1 << 16
LONGEST_RECORD = 4 << 20  # CloudWatch allows 1 MB, and Docker splits a line at 16 kB
# A record with any other field is a program's own, and its cause may be in that field.
_CLOUDWATCH_FIELDS = {"message", "timestamp", "ingestionTime", "logStreamName", "eventId", "id", "logStream", "ptr"}
_RECORD = re.compile(r'^\{.*"(?:log|@?message)"\s*:', re.MULTILINE)
_DOCUMENT = re.compile(r'\s*(?:\{.{0,2000}?"(?:events|logEvents)"\s*:\s*\[|\[\s*\{.*?"ingestionTime")', re.DOTALL)
_MESSAGE = re.compile(r'"message"\s*:\s*("(?:[^"\\]++|\\.)*+")')


def _ended(line: str) -> str:
    return line if line.endswith("\n") else line + "\n"


def _output_in_record(line: str) -> str:
    """Return the job's output in one line of JSON. Any other line stays as it is."""
    if not line.startswith("{"):
        return _ended(line)
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return _ended(line)
    if isinstance(record.get("log"), str):
        # Docker leaves the line end off all but the last part of a long line. Its forwarders leave it off every line.
        from_docker = "time" in record and record.keys() <= {"log", "stream", "time", "attrs"}
        return str(record["log"]) if from_docker else _ended(record["log"])
    message = record.get("message", record.get("@message"))
    if isinstance(message, str) and {field.lstrip("@") for field in record} <= _CLOUDWATCH_FIELDS:
        return _output_in_record(message)  # a container's record may be inside
    return _ended(line)


def _output_in_lines(chunks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        yield "".join(map(_output_in_record, lines))
        if len(rest) > LONGEST_RECORD:
            yield rest
            rest = ""
    if rest:
        yield _output_in_record(rest)


def _output_in_string(literal: str) -> str:
    try:
        return _output_in_record(json.loads(literal, strict=False))
    except ValueError:
        return _ended(literal)


def _output_in_document(chunks: Iterable[str]) -> Iterator[str]:
    """Search a document without parsing it, so that it may be of any size, cut short, or several pages in a row."""
    rest = ""
    for chunk in chunks:
        text = rest + chunk
        matches = list(_MESSAGE.finditer(text))
        yield "".join(_output_in_string(match[1]) for match in matches)
        rest = text[matches[-1].end() :] if matches else text[-LONGEST_RECORD:]
    _, cut, message = rest.partition('"message"')
    if cut:
        yield message


def unwrapped(chunks: Iterator[str]) -> Iterator[str]:
    """Return the text of a log as its job printed it."""
    first = next(chunks, "")
    head = first[:HEAD_CHARACTERS]
    whole = itertools.chain([first], chunks)
    if _DOCUMENT.match(head):
        return _output_in_document(whole)
    return _output_in_lines(whole) if _RECORD.search(head) else whole
