"""Which call of torch.distributed a process is in, as far as its stacks show."""

import itertools
import re
from typing import Optional, Sequence

from stackproof_suites.evidence import frames, recording
from stackproof_suites.evidence.frames import Frame
from stackproof_suites.protocol import START_PHASES, RankSnapshot

# In these a rank is known to wait, but not in which collective.
UNNAMED = "a collective"
BACKWARD = "backward"
_NATIVE_INIT = re.compile(r"ncclComm(?:Init|Split)|(?:init|get)NCCLComm|NCCLComm::(?:create|split|waitReady)")


def called_in(stack: Sequence[Frame]) -> Optional[str]:
    """Return the collective that these Python frames are in."""
    inner = list(itertools.takewhile(lambda frame: frames.is_machinery(frame.file), stack))
    if not inner:
        return None
    called = [frame.function for frame in inner if frame.file.endswith("/distributed_c10d.py")]
    if called:
        return recording.op_name(called[-1])
    if "/torch/autograd/" in inner[0].file:
        return BACKWARD
    if re.search(r"/torch/(?:distributed/|nn/parallel/distributed)", inner[0].file):
        return UNNAMED
    return None


def _may_be_making_a_communicator(rank: RankSnapshot) -> bool:
    if rank.phase in START_PHASES:
        return True
    if rank.native:
        return any(map(_NATIVE_INIT.search, rank.native))
    # Without native frames, any call of torch.distributed may be a group's first, which makes its communicator.
    return called_in(frames.parse(rank.stack)) is not None


def ras_is_safe(ranks: Sequence[RankSnapshot]) -> bool:
    """Tell whether NCCL's RAS may be asked. Give the ranks of every node, before they are thinned.

    Before NCCL 2.27.3, a question to RAS can crash a rank that is making a communicator, on any node of the job.
    """
    return not any(_may_be_making_a_communicator(rank) for rank in ranks if not rank.finished)
