"""Decides from what was seen of each rank whether a job moves."""

import re
from collections.abc import Sequence

from stackproof.diagnose import stacks
from stackproof_suites.attach.sighting import Sighting
from stackproof_suites.evidence import calls, frames

# A wait in these wakes up again and again, though nothing has happened.
_POLLING_FUNCTIONS = {"init_process_group", "_try_get_data", "_store_based_barrier"}
_POLLING_NATIVE = re.compile(r"NCCL|nccl")


def _is_polling(seen: Sighting) -> bool:
    if any(frame.function in _POLLING_FUNCTIONS for frame in frames.parse(seen.stack)):
        return True
    return stacks.waits_for_gpu(seen.native) or any(map(_POLLING_NATIVE.search, seen.native))


def moved(seen: Sighting) -> bool:
    # A step may be so short that no sample falls in it, but a thread that sleeps must wake to take it.
    return not seen.stayed_in_place or (seen.wakeups > 0 and not _is_polling(seen))


def _made_collectives(seen: Sighting) -> bool:
    return moved(seen) and any(calls.called_in(frames.parse(stack)) for stack in seen.samples)


def job_moves(sightings: Sequence[Sighting]) -> bool:
    """Tell whether a job moves. A rank that only runs, as in retries, is no progress while another stands still."""
    if any(seen.writes > 0 or _made_collectives(seen) for seen in sightings):
        return True
    return all(map(moved, sightings))
