"""Finds the names of hosts in the messages of torch, NCCL, Slurm, MPI and ssh."""

import itertools
import re
from collections.abc import Iterator

MOST_IN_A_RANGE = 5000
_NAME = r"[A-Za-z0-9][\w.-]{0,252}+"
# As Slurm writes several: gpu[01-04,07],login2. Other launchers give each its number of slots.
_ONE_OF_A_LIST = r"[A-Za-z][\w.-]{0,252}+(?:\[[\d,-]{1,500}\][\w.-]{0,60}+){0,3}"
_LIST = rf"{_ONE_OF_A_LIST}(?::\d+)?(?:,{_ONE_OF_A_LIST}(?::\d+)?)*"
# `{name}` is one host, and `{list}` one or several.
_PLACES = (
    # NCCL and nccl-tests
    r"(?<![\w.-]){name}:\d+:\d+ (?:\[|NCCL|\S+ NCCL)",
    r"(?<![\w.:%-]){name}<\d{{1,5}}>",
    r"Pid +\d+ on +{name}",
    r"(?<![\w.-]){name}(?: pid \d+)?: Test (?:NCCL |CUDA )?(?:failure|timeout)",
    # torch, its launcher and Gloo
    r"\({name}, \d{{2,5}}\)",
    r"(?m:^)\[{name}:\d+\]",
    r"\[{name}\]:\d{{2,5}}",
    r"[Nn]ode '{name_and_pid}",
    r"(?:tcp|etcd|c10d)://{name}",
    r"(?:onnect(?:ed|ing|ion)? to|to host|socket on|listen on|store (?:at|on)) '?{name}:\d{{2,5}}",
    r"""(?i:\b(?:(?<!to )host|hostname|nodename|(?:master|local)[-_]addr|rdzv[-_]endpoint))["']? *[=:] *["']?{name}""",
    r"--(?:master[-_]addr|local[-_]addr|rdzv[-_]endpoint) {name}",
    # Slurm
    r"(?:srun|slurmstepd|salloc): (?:error: )?{list}:(?!\S)",
    r"(?m:^)slurmstepd-{name}:",
    r"\bON {name} (?:CANCELLED|FAILED)",
    r"Nodes? {list} (?:are ready|not responding)",
    r"Node failure on {list}",
    r"(?:SLURM\w{{0,30}}(?:NODELIST|NODENAME|_HOST|TOPOLOGY_ADDR)|Node[Ll]ist|BatchHost)[=:] ?{list}",
    r"(?:--nodelist|--exclude|--hosts?|\bsrun [^\n]{{0,200}}?-[wx]|run [^\n]{{0,200}}?-H)[= ]{list}",
    # pdsh and DeepSpeed put it before each line
    r"(?m:^)((?=[\w.-]{{0,252}}\d)[a-z][\w.-]{{0,252}}+): (?=Traceback|\[| +File )",
    r"(?m:^){name}: Traceback \(most recent",
    # MPI and ssh
    r"\bon node {name} (?:exited|calling|exiting)",
    r"(?:connect to host|resolve hostname|Permanently added) '?{name}",
)
_FIELDS = {"name": f"({_NAME})", "list": f"({_LIST})", "name_and_pid": r"([\w.-]{1,252}?)_\d+_\d+'"}
_PATTERNS = [re.compile(place.format(**_FIELDS)) for place in _PLACES]
# What stands in those places and is no host. Replacing it everywhere would spoil the messages.
_NO_HOST = re.compile(r"[\d.]+|[A-Z][a-z]+|localhost|none|null|pyxis|spank|pmix|error|warning|host|rank\d*|args\..*")
_RANGE = re.compile(r"\[([\d,-]+)\]")


def _numbers(ranges: str) -> Iterator[str]:
    for part in filter(None, ranges.split(",")):
        first, _, last = part.partition("-")
        if first.isdigit() and (last or first).isdigit():
            yield from (str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1))


def _members(name: str) -> Iterator[str]:
    """Expand a range, so that gpu[01-02] gives gpu01 and gpu02."""
    match = _RANGE.search(name)
    if not match:
        yield name
        return
    for number in _numbers(match[1]):
        yield from _members(name[: match.start()] + number + name[match.end() :])


def named_in(text: str) -> set[str]:
    """Return every host that a text names. A range counts both as it is written and as its members."""
    names: set[str] = set()
    for listed in {match for pattern in _PATTERNS for match in pattern.findall(text)}:
        for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", listed):
            name = name.partition(":")[0].rstrip(".")
            names.update([name], itertools.islice(_members(name), MOST_IN_A_RANGE))
    return {name for name in names if not _NO_HOST.fullmatch(name)}
