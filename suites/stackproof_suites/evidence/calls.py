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
    """The collective that these Python frames are in."""
    inner = list(itertools.takewhile(lambda frame: frames.is_machinery(frame.file), stack))
    called = [frame.function for frame in inner if frame.file.endswith("/distributed_c10d.py")]
    if called:
        return recording.op_name(called[-1])
    if inner and "/torch/autograd/" in inner[0].file:
        return BACKWARD
    if inner and re.search(r"/torch/(?:distributed/|nn/parallel/distributed)", inner[0].file):
        return UNNAMED
    return None


def _makes_a_communicator(rank: RankSnapshot) -> bool:
    """Without native frames, any rank that is inside torch.distributed may be."""
    if rank.phase in START_PHASES:
        return True
    if rank.native:
        return any(map(_NATIVE_INIT.search, rank.native))
    return called_in(frames.parse(rank.stack)) is not None


def ras_is_safe(ranks: Sequence[RankSnapshot]) -> bool:
    """Before NCCL 2.27.3, a question to RAS can crash a rank that is making a communicator."""
    return not any(_makes_a_communicator(rank) for rank in ranks if not rank.finished)
