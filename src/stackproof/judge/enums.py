"""The answers that the judge can give. Each member equals its text or number in summary.json."""

import enum


class Verdict(enum.StrEnum):
    """What is said of a stack, from the worst to the best."""

    BROKEN = "broken"
    WRONG = "wrong"
    HANGS = "hangs"
    REGRESSES = "regresses"
    INCOMPLETE = "incomplete"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"


VERDICTS = tuple(Verdict)
FINDINGS = (Verdict.BROKEN, Verdict.WRONG, Verdict.HANGS, Verdict.REGRESSES)


class Change(enum.StrEnum):
    """How a check, or one of its times, compares with the baseline's."""

    BASELINE = "baseline"
    SAME = "same"
    BETTER = "better"
    WORSE = "worse"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


class SizeRange(enum.StrEnum):
    """The message sizes that one comparison covers."""

    LATENCY = "latency"
    MIDDLE = "middle"
    BANDWIDTH = "bandwidth"
    ONE_SIZE = "one size"
    WHOLE = "whole"  # the check has no sizes


class Noise(enum.StrEnum):
    """Why the launches of a comparison are hard to read."""

    NOISY = "noisy"
    TWO_MODES = "two modes"


class ExperimentResult(enum.StrEnum):
    """What rerunning a finding with one setting changed showed."""

    VERIFIED = "verified"
    UNPROVEN = "unproven"
    NO_CURE = "no cure"
    DID_NOT_RECUR = "did not recur"


class ExitCode(enum.IntEnum):
    """How a command ends."""

    OK = 0
    FINDING = 1
    USAGE = 2
    UNFINISHED = 3
