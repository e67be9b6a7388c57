"""The words for GPUs and links, and for the starts on pairs that test them."""

from collections import Counter
from collections.abc import Sequence

from stackproof.judge import gpu_faults, rates
from stackproof.judge.gpu_faults import BadPart
from stackproof.judge.verdicts import Judgement
from stackproof.report import phrases, summary
from stackproof.report.words import tallies
from stackproof.store import GpuName
from stackproof_suites.protocol import Outcome


def _gpu(gpu: GpuName) -> str:
    return f"GPU {gpu.index} of {gpu.node}" if gpu.node else f"GPU {gpu.index}"


def name(part: BadPart) -> str:
    if len(part.gpus) == 1:
        return _gpu(part.gpus[0])
    first, second = part.gpus
    if first.node != second.node:
        return f"the link between {_gpu(first)} and {_gpu(second)}"
    return f"the link between GPUs {first.index} and {second.index}" + (f" of {first.node}" if first.node else "")


def named(parts: Sequence[BadPart]) -> str:
    return phrases.listed([name(part) for part in parts])


def evidence(part: BadPart) -> str:
    """Say what a GPU or a link did."""
    text = f"{phrases.capitalised(name(part))} failed in {part.failed} of {phrases.counted(part.starts, 'start')}"
    if part.failed_alone:
        return f"{text} on pairs, and then in {part.failed_alone} of {part.failed_alone} on its own."
    if len(part.stacks) == 1:
        return f"{text} on pairs, far more often than the others. Only one stack has tried it."
    return f"{text} on pairs: on every stack, and far more often than the others."


def _to_leave_out(parts: Sequence[BadPart]) -> list[GpuName]:
    """Return few GPUs without which no bad part is used."""
    gpus = []
    while parts:
        ((gpu, _),) = Counter(gpu for part in parts for gpu in reversed(part.gpus)).most_common(1)
        gpus.append(gpu)
        parts = [part for part in parts if gpu not in part.gpus]
    return gpus


def advice(parts: Sequence[BadPart]) -> str:
    """Say how to run without the bad parts."""
    gpus = _to_leave_out(parts)
    if nodes := list(dict.fromkeys(gpu.node for gpu in gpus if gpu.node)):
        return f"Repair it, or run again without {phrases.listed(nodes)}."
    return f"Repair it, or leave out GPU {', '.join(str(gpu.index) for gpu in gpus)} with --gpus."


def bad_gpus(part: BadPart) -> summary.BadGpus:
    nodes = [gpu.node for gpu in part.gpus if gpu.node]
    return summary.BadGpus(gpus=[gpu.index for gpu in part.gpus], nodes=nodes, name=name(part), reason=evidence(part))


def pair_starts(judgement: Judgement, stack: str) -> summary.PairStarts:
    """Count a stack's starts on pairs, without those on a GPU or a link that is at fault."""
    trials = gpu_faults.on_sound_parts(gpu_faults.starts_of(judgement.run, stack), judgement.bad_gpus)
    if not trials:
        return summary.PairStarts(trials=0, failures=0)
    failures = sum(trial.outcome is not Outcome.OK for trial in trials)
    return summary.PairStarts(
        trials=len(trials),
        failures=failures,
        bound=round(rates.interval(failures, len(trials))[1], 5),
        pairs=len({frozenset(trial.pair) for trial in trials}),
        text=tallies.describe(failures, len(trials)),
    )
