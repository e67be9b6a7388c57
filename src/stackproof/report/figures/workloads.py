"""What each workload did on each stack: its speed, its memory and its loss."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from stackproof.judge import launches, losses, measures
from stackproof.judge.checks import CheckResult
from stackproof.judge.measures import Measure
from stackproof.judge.verdicts import Judgement
from stackproof.report import summary
from stackproof.store import Run, Trial
from stackproof_suites.protocol import Outcome


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else float(f"{figure:.6g}")


def _measured(result: CheckResult) -> list[Trial]:
    """Return the launches that have figures. One whose loss is wrong still has its times."""
    return [trial for trial in result.trials if trial.outcome in (Outcome.OK, Outcome.WRONG)]


def _medians(run: Run, trials: Sequence[Trial]) -> dict[Measure, float]:
    by_measure = defaultdict(list)
    for trial in trials:
        for measure, figure in launches.job_figures(run.manifest, trial).items():
            by_measure[measure].append(figure)
    return {measure: statistics.median(figures) for measure, figures in by_measure.items()}


def _loss(run: Run, result: CheckResult) -> summary.Loss | None:
    curves = losses.of(result.trials)
    if not curves:
        return None
    stride = max(launch.curve.stride for launch in curves)
    columns = itertools.zip_longest(*(losses.coarser(launch.curve, stride) for launch in curves))
    finite = [[value for value in column if value is not None] for column in columns]
    worst = max(curves, key=losses.severity)
    drift = losses.typical_drift(run, result.stack, result.check)
    return summary.Loss(
        source=worst.source,
        stride=stride,
        median=[_rounded(statistics.median(values)) if values else None for values in finite],
        low=[_rounded(min(values, default=None)) for values in finite],
        high=[_rounded(max(values, default=None)) for values in finite],
        not_finite=losses.where(worst) if worst.not_finite else None,
        drift=_rounded(drift),
        tolerance=losses.tolerance(run.manifest.workloads[result.check]),
        wrong=any(losses.why_wrong(run, trial, drift) for trial in result.trials),
    )


def _step_s(figures: Mapping[Measure, float]) -> float | None:
    speed = measures.speed_among(figures)
    if speed is None or speed in (Measure.THROUGHPUT, Measure.WALL_TIME):
        return None
    return _rounded(figures[speed])


def _throughput(figures: Mapping[Measure, float]) -> float | None:
    """A printed throughput is judged by its inverse, like a time."""
    if measures.speed_among(figures) is not Measure.THROUGHPUT:
        return None
    return _rounded(1 / figures[Measure.THROUGHPUT])


def _launch(run: Run, trial: Trial) -> summary.Launch:
    training = trial.training
    figures = launches.job_figures(run.manifest, trial)
    return summary.Launch(
        outcome=trial.outcome,
        steps=training.step_count,
        ended_by_limit=training.cut,
        step_s=_step_s(figures),
        throughput=_throughput(figures),
        first_step_s=training.steps.first_s if training.steps else None,
        wall_s=training.wall_s,
        gpu_bytes=training.gpu_bytes,
        host_bytes=training.host_bytes,
        last_loss=training.losses.curve.means[-1] if training.losses else None,
    )


def _workload(run: Run, result: CheckResult) -> summary.Workload:
    trials = _measured(result)
    medians = _medians(run, trials)
    steps = [trial.training.steps for trial in trials if trial.training.steps]
    walls_s = [trial.training.wall_s for trial in trials if trial.training.wall_s]
    loaded = [trial.training.torch for trial in trials if trial.training.torch is not None]
    return summary.Workload(
        stack=result.stack,
        check=result.check,
        command=run.manifest.workloads[result.check].command,
        launches=len(trials),
        steps=statistics.median_low(launch.seen for launch in steps) if steps else 0,
        source=steps[0].source if steps else None,
        step_s=_step_s(medians),
        throughput=_throughput(medians),
        first_step_s=_rounded(medians.get(Measure.FIRST_STEP)),
        gpu_bytes=round(medians[Measure.GPU_MEMORY]) if Measure.GPU_MEMORY in medians else None,
        host_bytes=round(medians[Measure.HOST_MEMORY]) if Measure.HOST_MEMORY in medians else None,
        loss=_loss(run, result),
        wall_s=_rounded(statistics.median(walls_s)) if walls_s else None,
        loaded_torch=any(loaded) if loaded else None,
        outputs=sorted({file.name for trial in trials for file in trial.training.outputs}),
        by_launch=[_launch(run, trial) for trial in result.trials],
    )


def rows(judgement: Judgement) -> list[summary.Workload]:
    """Return a row for each workload on each stack that ran it."""
    run = judgement.run
    results = [stack.checks.get(check) for check in run.manifest.workloads for stack in judgement.stacks]
    return [_workload(run, result) for result in results if result and result.trials]
