"""What a stack takes and what it leaks. The ranks only take readings, and the host compares them."""

import functools

from stackproof_suites.api.registry import check, gpus, group
from stackproof_suites.checks.memory import footprint, leak, stray

group("memory", "Memory: must take no more than the baseline", noun="memory check", place=36)

_check = functools.partial(check, thorough=True)

_check("memory/footprint", "A job that used to fit and now runs out of memory", takes_readings=True, starts=2)(
    footprint.run
)
_check(
    "memory/leak",
    "A job that runs out of memory, descriptors or threads after hours",
    takes_readings=True,
    starts=leak.STARTS,
    work_s=4,
    enough_ranks=4,
)(leak.run)
_check("memory/stray-context", "GPU 0 that fills up with a context from every rank", needs=gpus(2))(stray.run)
