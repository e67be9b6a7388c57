"""What each workload did on each stack: its figures, its loss, and the words for them."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from stackproof.judge import launches, losses, measures
from stackproof.judge.checks import CheckResult
from stackproof.judge.measures import Measure
from stackproof.judge.verdicts import Judgement
from stackproof.report import summary, wording
from stackproof.store import Run, Trial
from stackproof.system import units
from stackproof_suites.protocol import Outcome, Source

_STEPS = {Source.OPTIMIZER: "optimizer step", Source.BACKWARD: "backward pass", Source.OUTPUT: "step, as printed"}


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else float(f"{figure:.6g}")


def _measured(result: CheckResult) -> list[Trial]:
    """A launch whose loss is wrong still has its times."""
    return [trial for trial in result.trials if trial.outcome in (Outcome.OK, Outcome.WRONG)]


def _medians(run: Run, trials: Sequence[Trial]) -> dict[Measure, float]:
    by_measure = defaultdict(list)
    for trial in trials:
        for measure, figure in launches.job_figures(run.manifest, trial).items():
            by_measure[measure].append(figure)
    return {measure: statistics.median(figures) for measure, figures in by_measure.items()}


def _loss(run: Run, result: CheckResult) -> summary.Loss | None:
    own = losses.of(result.trials)
    if not own:
        return None
    stride = max(each.curve.stride for each in own)
    columns = itertools.zip_longest(*(losses.coarser(each.curve, stride) for each in own))
    finite = [[value for value in column if value is not None] for column in columns]
    worst = max(own, key=losses.severity)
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


def _speeds(found: Mapping[Measure, float]) -> dict[str, float | None]:
    """The time of a step, or else the printed throughput."""
    speed = measures.speed_among(found)
    if speed is Measure.THROUGHPUT:
        return {"step_s": None, "throughput": _rounded(1 / found[speed])}
    return {"step_s": _rounded(found[speed]) if speed and speed is not Measure.WALL_TIME else None, "throughput": None}


def _launch(run: Run, trial: Trial) -> summary.Launch:
    training = trial.training
    return summary.Launch(
        outcome=trial.outcome,
        steps=training.step_count,
        ended_by_limit=training.cut,
        **_speeds(launches.job_figures(run.manifest, trial)),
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
        steps=statistics.median_low(each.seen for each in steps) if steps else 0,
        source=steps[0].source if steps else None,
        **_speeds(medians),
        first_step_s=_rounded(medians.get(Measure.FIRST_STEP)),
        gpu_bytes=round(medians[Measure.GPU_MEMORY]) if Measure.GPU_MEMORY in medians else None,
        host_bytes=round(medians[Measure.HOST_MEMORY]) if Measure.HOST_MEMORY in medians else None,
        loss=_loss(run, result),
        wall_s=_rounded(statistics.median(walls_s)) if walls_s else None,
        loaded_torch=any(loaded) if loaded else None,
        outputs=sorted({file.name for trial in trials for file in trial.training.outputs}),
        by_launch=[_launch(run, trial) for trial in result.trials],
    )


def figures(judgement: Judgement) -> list[summary.Workload]:
    """For each workload, the stacks that ran it."""
    run = judgement.run
    results = [stack.checks.get(check) for check in run.manifest.workloads for stack in judgement.stacks]
    return [_workload(run, result) for result in results if result and result.trials]


def speed(row: summary.Workload) -> str:
    if row.throughput:
        return f"a throughput of {row.throughput:.4g}"
    if row.step_s and row.source:
        return f"{units.show_seconds(row.step_s)} per {_STEPS[row.source]}"
    if not row.launches:
        return "every launch failed"
    if row.steps:
        return "too few steps to time"
    return f"no step seen, {units.show_seconds(row.wall_s)} in all" if row.wall_s else "no step seen"


def loss(row: summary.Workload) -> str:
    if not row.loss:
        return "no loss seen"
    if row.loss.not_finite:
        return f"loss {row.loss.not_finite}"
    text = f"last loss {row.loss.median[-1]:.4g}"
    return text if row.loss.drift is None else f"{text}, drift {row.loss.drift * 100:.3g}%"


def _parts(row: summary.Workload) -> Iterator[str]:
    yield speed(row)
    if row.first_step_s:
        yield f"the first after {units.show_seconds(row.first_step_s)}"
    if row.steps and row.wall_s:
        yield f"{units.show_seconds(row.wall_s)} in all"
    if row.gpu_bytes:
        yield f"{units.show_bytes(row.gpu_bytes)} on a GPU"
    if row.host_bytes:
        yield f"{units.show_bytes(row.host_bytes)} on the host"
    if row.launches or row.loss:
        yield loss(row)


def in_words(row: summary.Workload) -> str:
    return f"{row.check} on {row.stack}: {', '.join(_parts(row))}."


def _checks_where(rows: Sequence[summary.Workload], holds: Callable[[summary.Workload], bool]) -> str:
    """The workloads of which this holds on every stack."""
    rows = [row for row in rows if row.launches]
    checks = dict.fromkeys(row.check for row in rows)
    return wording.listed([check for check in checks if all(holds(row) for row in rows if row.check == check)])


def limits_of_the_answer(rows: Sequence[summary.Workload]) -> Iterator[str]:
    """What makes a verdict on a job weaker than it sounds."""
    if checks := _checks_where(rows, lambda row: row.loaded_torch is False):
        yield f"In {checks} no torch was seen, so only what it prints and how long it takes were judged."
    if checks := _checks_where(rows, lambda row: bool(row.loaded_torch and not row.steps)):
        yield f"In {checks} no step was seen, so its speed is that of the whole command."


def not_tested(judgement: Judgement) -> Iterator[str]:
    """What the run leaves open about each workload that ran."""
    run = judgement.run
    for check, entry in run.manifest.workloads.items():
        trials = [trial for stack in run.entries for trial in run.of(stack, check)]
        if trials and not losses.of(trials):
            yield f"The loss of {check}: none was seen."
            if not entry.outputs:
                yield f"The results of {check}: no file was named with --output."
        if any(trial.training.cut for trial in trials):
            yield f"The rest of {check}, which the time limit ended. --for sets it."
