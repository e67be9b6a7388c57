"""A log's text as its job printed it, however it was packed or wrapped, for both `explain` and `import`."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from stackproof.diagnose import csv_logs, json_logs
from stackproof.errors import UsageError
from stackproof.system import text
from stackproof.system.unpack import Member, Problem

NAMED_PROBLEMS = 10
GIVE_TEXT = "Give the job's output as text, plain or in a .gz, .xz, .bz2, .zst, .zip or .tar."
# How Kubernetes keeps a container's output on a node. F ends a line, and P is a part of a long one.
_POD_LINE = re.compile(
    r"^\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:\d\d) std(?:out|err) (?:F ?(.*\n?)|P (.*)\n?)", re.M
)


def _output_in_pod_lines(chunks: Iterable[str]) -> Iterator[str]:
    rest = ""
    for chunk in chunks:
        lines, line_end, rest = (rest + chunk).rpartition("\n")
        yield _POD_LINE.sub(r"\1\2", lines + line_end)
        if len(rest) > json_logs.LONGEST_RECORD:
            yield rest
            rest = ""
    yield _POD_LINE.sub(r"\1\2", rest)


def _without_pod_prefixes(chunks: Iterator[str]) -> Iterator[str]:
    first = next(chunks, "")
    whole = itertools.chain([first], chunks)
    return _output_in_pod_lines(whole) if _POD_LINE.search(first[: json_logs.HEAD_CHARACTERS]) else whole


def text_of(member: Member) -> Iterator[str]:
    """Return the text of a log in chunks, as its job printed it."""
    chunks = text.decode(member.stream)
    chunks = csv_logs.unwrapped(chunks)
    chunks = _without_pod_prefixes(chunks)
    return json_logs.unwrapped(chunks)


def why_no_text(member: Member) -> Problem | None:
    kind = text.binary_kind(member.head)
    return Problem(member.name, f"it is {kind}", GIVE_TEXT) if kind else None


def listed(problems: Sequence[Problem]) -> str:
    named = [f"{problem.name} ({problem.reason})" for problem in problems[:NAMED_PROBLEMS]]
    more = f", and {len(problems) - len(named):,} more" if len(problems) > len(named) else ""
    return ", ".join(named) + more


def refusal(name: str, problems: Sequence[Problem]) -> UsageError:
    """Return the error for a path that gave no log at all."""
    if not problems:
        return UsageError(f"Cannot read {name}: it holds no log. Check the path, and where the job's output went.")
    first = problems[0]
    if first.name == name:
        return UsageError(f"Cannot read {name}: {first.reason}. {first.fix}")
    return UsageError(f"Cannot read {name}: it holds no log, only {listed(problems)}. {first.fix}")
