"""The team's own jobs, each of which is a check under workload/."""

import re
from dataclasses import dataclass, replace

from stackproof_suites.api import registry
from stackproof_suites.api.registry import Check
from stackproof_suites.protocol import Timing

GROUP = "workload"
# What the planner takes a job to last that runs to its end, until it has been timed.
GUESSED_S = 60.0
DEFAULT_LIMIT_S = 300.0  # most training scripts would never end

registry.group(GROUP, "Your own jobs: must be ok, and as fast as on the baseline", noun="workload", place=0)


@dataclass(frozen=True)
class Patterns:
    """What to read from a job's output, in place of what the hooks see. The first group of each is the number."""

    step_time: re.Pattern[str] | None = None
    step_time_unit_s: float = 1.0
    throughput: re.Pattern[str] | None = None
    loss: re.Pattern[str] | None = None


@dataclass(frozen=True)
class Workload:
    """One of the team's jobs, and how to measure it."""

    name: str  # with its group
    command: str  # for sh
    directory: str  # on the host
    stall_s: float
    for_s: float | None = None
    warmup_steps: int | None = None
    loss_tolerance: float | None = None
    patterns: Patterns = Patterns()
    outputs: tuple[str, ...] = ()  # patterns of the files to compare, from `directory`
    output_tolerance: float | None = None
    checkpoint: str | None = None  # the file or folder to which the job saves, from `directory`
    resume_command: str | None = None
    resumes: str | None = None  # the workload whose checkpoint on the baseline each launch begins with

    def with_its_resumption(self) -> list["Workload"]:
        """Return the workload, and if it has a checkpoint, the workload that resumes from that."""
        if not self.checkpoint:
            return [self]
        command = self.resume_command or self.command
        return [self, replace(self, name=f"{self.name}-resume", command=command, resumes=self.name, outputs=())]

    def limit_s(self, budget_s: float | None) -> float:
        """Return how long a launch may take."""
        return self.for_s or min(DEFAULT_LIMIT_S, budget_s or DEFAULT_LIMIT_S)

    @property
    def check(self) -> Check:
        stands_for = "Your own job is slower, needs more memory, fails or diverges"
        if self.resumes:
            stands_for = "Your own job cannot go on from the checkpoints that it has saved so far"
        # A resumption is skipped if nothing was saved. As it is essential, the stack then does not pass.
        return registry.stand_in(
            self.name, stands_for, timing=Timing.JOB, pause_s=self.for_s or GUESSED_S, essential=bool(self.resumes)
        )
