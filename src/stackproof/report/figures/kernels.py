"""The figures of the compute checks: for each stack and case, the median over its launches."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator

from stackproof.judge import kernels
from stackproof.judge.checks import CheckResult
from stackproof.judge.enums import Change
from stackproof.judge.verdicts import Judgement
from stackproof.report.summary import Kernel
from stackproof.store import Run
from stackproof_suites.protocol import KernelTime


def _of_check(run: Run, result: CheckResult) -> Iterator[Kernel]:
    by_title: dict[str, list[KernelTime]] = defaultdict(list)
    for trial in result.trials:
        for kernel in trial.kernels if trial.ran_to_its_end else ():
            by_title[kernel.title].append(kernel)
    baseline = run.baseline_of(result.stack)
    baseline_backends = kernels.backends(run, baseline, result.check)
    comparisons = {comparison.series.kernel_title: comparison for comparison in result.comparisons}
    peaks = {use.subject.what: round(use.amount) for use in result.memory}
    not_compared = Change.BASELINE if result.stack == baseline else Change.SKIPPED
    for title, launches in by_title.items():
        last = launches[-1]
        comparison = comparisons.get(title)
        baseline_backend = baseline_backends.get(title)
        yield Kernel(
            stack=result.stack,
            check=result.check,
            case=last.case,
            dtype=last.dtype,
            time_us=round(statistics.median(statistics.median(launch.times_us) for launch in launches), 3),
            peak_bytes=peaks.get(title),
            backend=last.backend,
            baseline_backend=None if baseline_backend == last.backend else baseline_backend,
            launches=len(launches),
            ratio=round(math.exp(comparison.shift.estimate), 4) if comparison else None,
            change=comparison.change if comparison else not_compared,
            title=title,
        )


def rows(judgement: Judgement) -> list[Kernel]:
    results = [result for stack in judgement.stacks for result in stack.checks.values() if result.traits.alone]
    return [row for result in results for row in _of_check(judgement.run, result)]
