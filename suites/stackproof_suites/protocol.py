"""Every message between the host and a stack. docs/protocol.md shows the order in which they pass."""

import enum


class Word(str, enum.Enum):
    """An enum whose members are also their stored text, like the StrEnum of later Pythons."""

    def __str__(self) -> str:
        return str(self.value)

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


class Outcome(Word):
    """How a trial ended, from the best to the worst."""

    OK = "ok"
    ERROR = "error"
    CRASH = "crash"
    HANG = "hang"
    WRONG = "wrong"


class Phase(Word):
    """Where a rank is in its life, in order."""

    IMPORT = "import"
    RENDEZVOUS = "rendezvous"
    FIRST_COLLECTIVE = "first-collective"
    WORK = "work"
    TEARDOWN = "teardown"


class SkipCause(Word):
    UNSUPPORTED = "unsupported"  # the host or the stack lacks what the check needs
    MISSING = "missing"  # the stack lacks that collective
    BUDGET = "budget"
    HUNG = "hung"  # the stack had already hung for too long
    FAULT = "fault"  # the harness failed


class Timing(Word):
    """Which of a check's times is compared with the baseline's."""

    NONE = "none"
    START = "start"  # from init to the end of teardown
    BY_SIZE = "by size"  # a sweep, compared in ranges of sizes
    WHOLE = "whole"  # one figure, such as a training step
    REFERENCE = "reference"  # another program's figures, which are shown and not judged


OUTCOMES = tuple(Outcome)
PHASES = tuple(Phase)
START_PHASES = (Phase.IMPORT, Phase.RENDEZVOUS, Phase.FIRST_COLLECTIVE)
