"""What a process's stack shows: the user's line, and whether it waits for other ranks."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from stackproof_suites.evidence import frames
from stackproof_suites.evidence.calls import UNNAMED, called_in
from stackproof_suites.evidence.frames import Frame
from stackproof_suites.protocol import ProcessState, RankSnapshot, SourceLine

GPU_WAIT = "a wait for the GPU"  # in which a rank is known to wait, but not for which collective
_IN_TORCH = re.compile(r"\((?:.*/)?(?:torch|horovod|stackproof_suites)/[^()]*\)$")
_NATIVE_GPU_WAIT = re.compile(r"cu(?:da)?(?:Stream|Event|Device|Ctx)Synchronize|cudaMemcpy|\(libcuda\.so")
_NATIVE_COLLECTIVE = re.compile(r"c10d::|gloo::")


def group_stacks(ranks: Sequence[RankSnapshot]) -> list[list[RankSnapshot]]:
    """Ranks that are in the same place, the rarest place first."""
    places: dict[tuple[object, ...], list[RankSnapshot]] = defaultdict(list)
    for rank in ranks:
        state = ProcessState.RUNNING if rank.state is ProcessState.SLEEPING else rank.state
        places[rank.job, rank.phase, state, rank.message, *rank.stack].append(rank)
    return sorted(places.values(), key=len)


def outside_torch(rank: RankSnapshot) -> bool:
    return bool(rank.stack) and not _IN_TORCH.search(rank.stack[0])


def own_site(rank: RankSnapshot) -> str | None:
    """The innermost line of the user's code. Only the processes of a user's job have a pid stored."""
    return frames.own_site(frames.parse(rank.stack)) if rank.in_user_job else None


def waits_for_gpu(native: Sequence[str]) -> bool:
    return any(map(_NATIVE_GPU_WAIT.search, native))


def waits_in(rank: RankSnapshot) -> str | None:
    """The call in which it waits for other ranks, as far as its stacks show."""
    called = called_in(frames.parse(rank.stack))
    if called and called != UNNAMED:
        return called
    if waits_for_gpu(rank.native):
        return GPU_WAIT
    return UNNAMED if called or any(map(_NATIVE_COLLECTIVE.search, rank.native)) else None


def is_busy(rank: RankSnapshot) -> bool:
    """It is known to wait for no other rank. On NCCL only native frames can show that."""
    return bool(rank.native) and not waits_in(rank)


def worker_site(worker: RankSnapshot) -> str | None:
    """Where a DataLoader's worker is in the dataset's code. A forked one also has its parent's frames, further out."""
    stack = frames.parse(worker.stack)
    inner = list(itertools.takewhile(lambda frame: frame.function != "_worker_loop", stack))
    return frames.own_site(inner) if len(inner) < len(stack) else None


def _parting(one: RankSnapshot, other: RankSnapshot) -> tuple[list[Frame], Frame, Frame] | None:
    """The outer frames that two stacks share, and the two lines of one function at which they part."""
    shared: list[Frame] = []
    for mine, theirs in zip(frames.parse(reversed(one.stack)), frames.parse(reversed(other.stack)), strict=False):
        if mine != theirs:
            return (shared, mine, theirs) if (mine.function, mine.file) == (theirs.function, theirs.file) else None
        shared.append(mine)
    return None


def _loop_end(frame: Frame, source: Mapping[str, SourceLine]) -> int | None:
    return source[frame.site].loop_end if frame.site in source else None


def is_past_the_loop(one: RankSnapshot, other: RankSnapshot, source: Mapping[str, SourceLine]) -> bool:
    """Whether it is below the end of a loop that the other is still in."""
    parting = _parting(one, other)
    if not parting:
        return False
    _, mine, theirs = parting
    end = _loop_end(theirs, source)
    return end is not None and mine.line > end


def may_come_round(one: RankSnapshot, other: RankSnapshot, source: Mapping[str, SourceLine]) -> bool:
    """Whether an outer loop, over epochs say, may bring it to where the other is. A framework's code may have one."""
    parting = _parting(one, other)
    if not parting:
        return True
    shared, mine, _ = parting
    outer = [frame for frame in (*shared, mine) if not frames.is_machinery(frame.file)]
    return any(frame.site not in source or _loop_end(frame, source) for frame in outer)
