"""The words for what each workload did on each stack."""

from collections.abc import Callable, Iterator, Sequence

from stackproof.judge import losses
from stackproof.judge.verdicts import Judgement
from stackproof.report import phrases, summary
from stackproof.system import units
from stackproof_suites.protocol import Source

_STEPS = {Source.OPTIMIZER: "optimizer step", Source.BACKWARD: "backward pass", Source.OUTPUT: "step, as printed"}


def _speed(row: summary.Workload) -> str:
    if row.throughput:
        return f"a throughput of {row.throughput:.4g}"
    if row.step_s and row.source:
        return f"{units.show_seconds(row.step_s)} per {_STEPS[row.source]}"
    if not row.launches:
        return "every launch failed"
    if row.steps:
        return "too few steps to time"
    return f"no step seen, {units.show_seconds(row.wall_s)} in all" if row.wall_s else "no step seen"


def _loss(row: summary.Workload) -> str:
    if not row.loss:
        return "no loss seen"
    if row.loss.not_finite:
        return f"loss {row.loss.not_finite}"
    text = f"last loss {row.loss.median[-1]:.4g}"
    return text if row.loss.drift is None else f"{text}, drift {row.loss.drift * 100:.3g}%"


def _parts(row: summary.Workload) -> Iterator[str]:
    yield _speed(row)
    if row.first_step_s:
        yield f"{units.show_seconds(row.first_step_s)} until the first step"
    if row.steps and row.wall_s:
        yield f"{units.show_seconds(row.wall_s)} in all"
    if row.gpu_bytes:
        yield f"peak GPU memory {units.show_bytes(row.gpu_bytes)}"
    if row.host_bytes:
        yield f"peak host memory {units.show_bytes(row.host_bytes)}"
    if row.launches or row.loss:
        yield _loss(row)


def worded(row: summary.Workload) -> summary.Workload:
    """Return a workload's figures together with their words."""
    text = f"{row.check} on {row.stack}: {', '.join(_parts(row))}."
    return row.model_copy(update={"text": text, "speed_text": _speed(row), "loss_text": _loss(row)})


def _checks_where(rows: Sequence[summary.Workload], holds: Callable[[summary.Workload], bool]) -> str:
    """Name the workloads of which this holds on every stack."""
    rows = [row for row in rows if row.launches]
    checks = dict.fromkeys(row.check for row in rows)
    return phrases.listed([check for check in checks if all(holds(row) for row in rows if row.check == check)])


def limits_of_the_answer(rows: Sequence[summary.Workload]) -> Iterator[str]:
    """Say what makes a verdict on a job weaker than it sounds."""
    if checks := _checks_where(rows, lambda row: row.loaded_torch is False):
        yield f"In {checks} no torch was seen, so only what it prints and how long it takes were judged."
    if checks := _checks_where(rows, lambda row: bool(row.loaded_torch and not row.steps)):
        yield f"In {checks} no step was seen, so its speed is that of the whole command."


def not_tested(judgement: Judgement) -> Iterator[str]:
    """Say what the run leaves open about each workload that ran."""
    run = judgement.run
    for check, entry in run.manifest.workloads.items():
        trials = [trial for stack in run.entries for trial in run.of(stack, check)]
        if trials and not losses.of(trials):
            yield f"The loss of {check}: none was seen."
            if not entry.outputs:
                yield f"The results of {check}: no file was named with --output."
        if not entry.checkpoint and any(trial.training.trained for trial in trials):
            yield f"Saving and resuming in {check}: no save was seen, as none was named with --checkpoint."
        if any(trial.training.cut for trial in trials):
            yield f"The rest of {check}, which the time limit ended. --for sets it."
