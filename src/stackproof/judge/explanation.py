"""The answer to "why?" for one finding."""

from collections.abc import Sequence
from dataclasses import dataclass

from stackproof.diagnose.catalogue import Diagnosis
from stackproof.diagnose.stack_diff import Difference, Pointer
from stackproof.judge.experiments import Experiment
from stackproof.judge.gpu_faults import BadPart
from stackproof.store import Pair


@dataclass(frozen=True)
class Explanation:
    """A finding's likely causes, and all that bears on them."""

    causes: Sequence[Diagnosis]  # the best first
    reproduce: str | None  # a command
    pointer: Pointer | None = None  # what the other stacks say
    bad_nodes: Sequence[tuple[str, str]] = ()  # each with what it does; they take the pointer's place
    bad_gpus: Sequence[BadPart] = ()  # so do these
    shown_by: Experiment | None = None  # the cure that is evidence for the best cause
    differences: Sequence[Difference] = ()  # from the baseline
    experiments: Sequence[Experiment] = ()
    pairs: Sequence[Pair] = ()

    @property
    def cause(self) -> Diagnosis:
        return self.causes[0] if self.causes else Diagnosis()

    @property
    def remedy(self) -> Experiment | None:
        """Return the first setting that is verified to help, or else the first that seems to."""
        verified = [experiment for experiment in self.experiments if experiment.verified]
        promising = [experiment for experiment in self.experiments if experiment.promising]
        best = verified or promising
        return best[0] if best else None
