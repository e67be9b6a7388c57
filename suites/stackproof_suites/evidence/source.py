"""Reads the lines of the user's code that a job's stacks and calls point at."""

import ast
import contextlib
import linecache
import os
from typing import Dict, Iterable, List, Optional, Set, Tuple

from stackproof_suites.evidence import frames
from stackproof_suites.protocol import RankSnapshot, SourceLine

LONGEST_TEXT = 200


def _sites(process: RankSnapshot) -> Set[str]:
    sites: Set[Optional[str]] = {frame.site for frame in frames.own(frames.parse(process.stack))}
    for group in (*process.groups.values(), *(process.recorded or {}).values()):
        sites.add(group.site)
        sites.update(call.site for call in group.calls)
    return {site for site in sites if site}


def _loops(lines: List[str]) -> List[Tuple[int, int]]:
    """Return the first and the last line of each loop."""
    with contextlib.suppress(SyntaxError, ValueError):  # the file may be written for a later Python
        loops = [node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, (ast.For, ast.While))]
        return [(loop.lineno, max(getattr(node, "lineno", 0) for node in ast.walk(loop))) for loop in loops]
    return []


def _as_seen_by(process: RankSnapshot, file: str) -> str:
    """Return our path to a file of a process, which may be in a container or in another folder, or be gone."""
    through = f"/proc/{process.pid}/root{file}" if os.path.isabs(file) else f"/proc/{process.pid}/cwd/{file}"
    return through if os.path.isfile(through) else file


def lines_of(processes: Iterable[RankSnapshot]) -> List[SourceLine]:
    by_site: Dict[str, SourceLine] = {}
    loops: Dict[str, List[Tuple[int, int]]] = {}
    for process in processes:
        for site in sorted(_sites(process) - set(by_site)):
            file, _, digits = site.rpartition(":")
            number = int(digits)
            lines = linecache.getlines(_as_seen_by(process, file))
            if not 0 < number <= len(lines):
                continue
            if file not in loops:
                loops[file] = _loops(lines)
            ends = [last for first, last in loops[file] if first <= number <= last]
            text = lines[number - 1].strip()
            # A longer line is left out, not cut: half a secret would escape the masking.
            by_site[site] = SourceLine(site, text if len(text) <= LONGEST_TEXT else "", min(ends, default=None))
    return list(by_site.values())
