"""Which backend torch chose for each kernel, and what a slower or larger kernel points at."""

from collections.abc import Collection

from stackproof.diagnose import stack_diff
from stackproof.diagnose.catalogue import Diagnosis
from stackproof.store import Run

MOST_QUOTED = 4


def backends(run: Run, stack: str, check: str) -> dict[str, str]:
    """Return the backend of each case, by the case's title."""
    return {kernel.title: kernel.backend for trial in run.of(stack, check) for kernel in trial.kernels}


def cause_of_change(run: Run, stack: str, check: str, titles: Collection[str]) -> Diagnosis:
    """Return the likely cause of the slowdown or the rise in memory of these cases."""
    baseline = run.baseline_of(stack)
    before, after = backends(run, baseline, check), backends(run, stack, check)
    changed = [title for title in after if title in titles and before.get(title, after[title]) != after[title]]
    if changed:
        lines = [f"{title}: {before[title] or 'none'} \u2192 {after[title] or 'none'}" for title in changed]
        return Diagnosis("backend-changed", False, tuple(lines[:MOST_QUOTED]))
    differences = stack_diff.differences(run, baseline, stack)
    libraries = [str(change) for change in differences if change.name in ("cuDNN", "cuBLAS")]
    if libraries and run.manifest.device == "cuda":
        return Diagnosis("kernel-library-changed", False, tuple(libraries))
    return Diagnosis()
