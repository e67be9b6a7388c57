"""Turns a dump of torch's flight recorder, of any release from 2.1, into each group's progress."""

import io
import json
import pickle
import re
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

from stackproof_suites.evidence import frames
from stackproof_suites.evidence.frames import Frame
from stackproof_suites.protocol import Call, GroupKind, GroupProgress, Json

SHOWN_ENTRIES = 8
SHOWN_FIELDS = (
    "profiling_name",
    "collective_seq_id",
    "seq_id",
    "process_group",
    "input_sizes",
    "input_dtypes",
    "state",
)
NEAREST_CALLS = 8  # kept on each side of the first that is unfinished
MOST_SITES = 32
DEFAULT_GROUP = "0"
FROM_ANY_RANK = "the messages from any rank"
# Every rank gives these the same number of elements. In the others each may have its own share.
SAME_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")
_OPS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reducescatter": "reduce_scatter",
    "all_reduce_barrier": "barrier",
}
_VARIANT = re.compile(r"^_|_(?:base|oop|single|into_tensor|tensor|coalesced)(?![a-z])")
_MESSAGE = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")


class NoDump(ValueError):
    """The data is not a flight recorder's."""


class Recording(NamedTuple):
    entries: List[Dict[str, str]]  # the last few, for people to read
    groups: Dict[str, GroupProgress]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def unpickle(data: bytes) -> Any:
    """Load only plain data: a dump may be anybody's, and a pickle can run code."""
    try:
        return _PlainUnpickler(io.BytesIO(data)).load()
    except Exception as error:  # damaged pickles raise almost anything
        raise NoDump(str(error)) from None


def group_title(backend: str, name: str) -> str:
    """Return a title that names the backend too, since a group with two backends has a count in each."""
    library = "Gloo" if backend.startswith("gloo") else backend.rstrip("2").upper()
    return f"{library}'s default group" if name == DEFAULT_GROUP else f"{library}'s group {name}"


def with_kind(progress: GroupProgress, backend: str, name: str) -> GroupProgress:
    """Return the progress with what torch's names for the backend and the group say about the group."""
    kind = GroupKind.DEFAULT if name == DEFAULT_GROUP else GroupKind.OTHER
    return progress._replace(kind=kind, on_nccl=backend.lower().startswith("nccl"))


def channel_title(sender: int, receiver: int) -> str:
    """Return the title of the messages between two ranks. They pair up in order, like the calls of a group."""
    return f"the messages from rank {sender} to rank {receiver}"


def op_name(text: str) -> str:
    """Return one name for a collective, whichever backend, release or variant made it."""
    name = _VARIANT.sub("", text.lower())
    return _OPS.get(name, name)


def _elements(shapes: Optional[Sequence[Sequence[int]]]) -> int:
    total = 0
    for shape in shapes or ():
        count = 1
        for length in shape:
            count *= length
        total += count
    return total


def _number(entry: Json) -> int:
    return int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry.get("seq_id", 0))


def _name(entry: Json) -> str:
    return str(entry["profiling_name"]).rpartition(":")[2]


def _call(entry: Json) -> Call:
    op = op_name(_name(entry).partition(" ")[0])
    size = ""
    if op in SAME_SIZE and entry.get("input_sizes"):
        count = max(_elements(entry["input_sizes"]), _elements(entry.get("output_sizes")))
        size = " ".join([str(count), *entry.get("input_dtypes", [])[:1]])
    stack = [Frame(frame["name"], frame["filename"], frame["line"]) for frame in entry.get("frames") or ()]
    return Call(_number(entry), op, size, frames.own_site(stack))


def _is_done(entry: Json) -> bool:
    # Until torch 2.16 Gloo's entries stay "scheduled", and are only retired.
    retired_by_gloo = entry["profiling_name"].startswith("gloo") and entry.get("retired")
    return bool(entry.get("state") == "completed" or retired_by_gloo)


def _unfinished(entries: List[Json]) -> List[Json]:
    """Return the entries of a group that are not done."""
    if entries[0]["profiling_name"].startswith("gloo"):
        return [entry for entry in entries if not _is_done(entry)]
    # NCCL runs a group's calls in order, and of a batch only the last entry is ever marked as completed.
    last_done = max((index for index, entry in enumerate(entries) if _is_done(entry)), default=-1)
    return entries[last_done + 1 :]


def _since_init(entries: List[Json]) -> List[Json]:
    """Drop the entries from before a job's latest start, which counts from 1 again under the same names."""
    latest = [entry for entry in entries if entry.get("pg_id") == entries[-1].get("pg_id")]
    restarts = [index for index in range(1, len(latest)) if _number(latest[index]) < _number(latest[index - 1])]
    return latest[max(restarts, default=0) :]


def _is_message(entry: Json) -> bool:
    return bool(entry.get("is_p2p")) or _name(entry).startswith(("send", "recv"))


def _numbers_agree(entries: List[Json]) -> bool:
    """Tell whether all ranks number their collectives alike. Earlier releases count sends, or batches of them, too."""
    if not any(map(_is_message, entries)):
        return True
    counts_apart = all("collective_seq_id" in entry for entry in entries)
    counts_batches = any(_name(entry) == "coalesced" and not entry.get("is_p2p") for entry in entries)
    return counts_apart and not counts_batches


def _progress(entries: List[Json], unfinished: List[Json], members: Optional[List[int]]) -> GroupProgress:
    calls = {_number(entry): _call(entry) for entry in entries}
    queued = max(calls)
    done = min((_number(entry) - 1 for entry in unfinished if not _is_message(entry)), default=queued)
    last_at_site = {(call.op, call.site): call for call in calls.values() if call.number <= done}
    kept = set(sorted(last_at_site.values())[-MOST_SITES:])
    kept.update(call for call in calls.values() if abs(call.number - done) <= NEAREST_CALLS)
    last = calls[queued]
    return GroupProgress(members, last.op, entered=queued, queued=queued, done=done, site=last.site, calls=sorted(kept))


def _channels(unfinished: List[Json], members: Optional[List[int]]) -> Dict[str, GroupProgress]:
    """Return a channel for each unfinished message. The recorder does not count by peer, so it shows no others."""
    channels = {}
    for entry in unfinished:
        match = _MESSAGE.match(_name(entry))
        if not match:
            continue
        op = match.group(1)
        ends = [int(rank_in_group) for rank_in_group in match.group(2, 3)]
        if members:
            ends = [members[rank_in_group] for rank_in_group in ends]
        sender, receiver = ends if op == "send" else reversed(ends)
        channels[channel_title(sender, receiver)] = GroupProgress(
            sorted(ends), op, entered=1, queued=1, done=0, site=_call(entry).site, kind=GroupKind.CHANNEL
        )
    return channels


def _group_name(entry: Json) -> str:
    group = entry.get("process_group", entry.get("pg_id", DEFAULT_GROUP))
    return str(group[0] if isinstance(group, (list, tuple)) else group)


def _listed_members(dump: Json) -> Dict[str, List[int]]:
    listed = {name: config["ranks"] for name, config in dump.get("pg_config", {}).items()}
    return {name: json.loads(ranks) if isinstance(ranks, str) else ranks for name, ranks in listed.items()}


def _entries_and_members(dumps: Sequence[Any]) -> Tuple[List[Json], Dict[str, List[int]]]:
    entries: List[Json] = []
    members: Dict[str, List[int]] = {}
    for dump in dumps:
        if isinstance(dump, list):  # as torch 2.1 and 2.2 write it
            entries += dump
        elif "entries" in dump or "pg_config" in dump:
            entries += dump.get("entries", [])
            members.update(_listed_members(dump))
        else:
            raise NoDump("it has no entries")
    return entries, members


def _recording(dumps: Sequence[Any], live_members: Dict[str, List[int]]) -> Recording:
    entries, members = _entries_and_members(dumps)
    members.update(live_members)
    by_group: Dict[Tuple[str, str], List[Json]] = {}
    for entry in entries:
        backend = entry["profiling_name"].partition(":")[0]
        by_group.setdefault((backend, _group_name(entry)), []).append(entry)
    groups = {}
    for (backend, name), group_entries in by_group.items():
        if live_members and name not in live_members:  # the group has been destroyed
            continue
        current = _since_init(group_entries)
        unfinished = _unfinished(current)
        ranks = [int(rank) for rank in members.get(name, ())] or None
        collectives = [entry for entry in current if not _is_message(entry)]
        if collectives and _numbers_agree(current):
            groups[group_title(backend, name)] = with_kind(_progress(collectives, unfinished, ranks), backend, name)
        groups.update(_channels(unfinished, ranks))
    shown = [{key: str(entry[key]) for key in SHOWN_FIELDS if key in entry} for entry in entries[-SHOWN_ENTRIES:]]
    return Recording(shown, groups)


def of_dumps(dumps: Sequence[Any], members: Optional[Dict[str, List[int]]] = None) -> Recording:
    """Read the dumps of one rank. `members` has the ranks of each group, which not every dump lists."""
    try:
        return _recording(dumps, members or {})
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise NoDump(f"it is not laid out as one ({error})") from None
