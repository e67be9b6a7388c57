"""How long a stack may be silent in each phase, derived from its own first start."""

import re

from stackproof_suites.protocol import PHASES, Phase

FACTOR = 5
FIRST_START_LIMIT_S = {"cuda": 300.0, "cpu": 30.0}
FLOOR_S = {"cuda": 30.0, "cpu": 10.0}
IMPORT_FLOOR_S = 60.0
# torch retries, so its own error can come as late as 2.5 times its timeout.
TIMEOUTS_PER_DEADLINE = 3
# From 2.24, NCCL retries a refused connection for this long by default, and only then raises.
NCCL_RETRIES_S = 60.0


def for_first_start(device: str) -> dict[Phase, float]:
    return dict.fromkeys(PHASES, FIRST_START_LIMIT_S[device]) | {Phase.IMPORT: FIRST_START_LIMIT_S["cuda"]}


def derive(device: str, phases_s: dict[Phase, float], import_s: float) -> dict[Phase, float]:
    seconds: dict[Phase, float] = {phase: phases_s.get(phase, 0.0) for phase in PHASES}
    seconds[Phase.IMPORT] += import_s
    # Work includes making groups, and each of those is a start.
    seconds[Phase.WORK] = seconds[Phase.RENDEZVOUS] + seconds[Phase.FIRST_COLLECTIVE]
    floors = dict.fromkeys(PHASES, FLOOR_S[device]) | {Phase.IMPORT: IMPORT_FLOOR_S}
    return {phase: round(max(floors[phase], FACTOR * seconds[phase]), 1) for phase in PHASES}


def can_shorten_retries(nccl: str | None) -> bool:
    """Tell whether this release of NCCL reads the variable with which the hazards shorten its retries."""
    return [int(part) for part in re.findall(r"\d+", nccl or "")] >= [2, 24]


def for_hazards(deadlines: dict[Phase, float], timeout_s: float, nccl_retries: bool) -> dict[Phase, float]:
    least_s = TIMEOUTS_PER_DEADLINE * timeout_s + 1
    if nccl_retries:
        least_s = max(least_s, NCCL_RETRIES_S + timeout_s)
    return {phase: max(limit, least_s) for phase, limit in deadlines.items()}
