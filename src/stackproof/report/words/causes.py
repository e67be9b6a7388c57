"""The words for why a finding came about, and for the experiments that looked for its remedy."""

from dataclasses import replace

from stackproof.diagnose.catalogue import Diagnosis
from stackproof.diagnose.stack_diff import Pointer
from stackproof.judge.experiments import Cost, Experiment, failures
from stackproof.judge.explanation import Explanation
from stackproof.report import phrases
from stackproof.report.words import hardware
from stackproof.system import units
from stackproof_suites.protocol import Outcome

MOST_PAIRS_NAMED = 30


def _cost(cost: Cost) -> str:
    text = f"{cost.busbw_gb_s:g} GB/s at {units.show_bytes(cost.bytes)}"
    if not cost.ratio:
        return f"{text}, with no stack to compare it with"
    whose = "the baseline's" if cost.against == "baseline" else "the unchanged stack's"
    return f"{text}, {cost.ratio:.2f}x {whose} over {cost.launches} launches"


def experiment(tried: Experiment) -> str:
    """Say what a setting did, and what it costs."""
    if tried.time_ratio and not tried.failed:
        launches = "1 launch" if len(tried.changed) == 1 else f"{len(tried.changed)} launches"
        text = f"{tried.time_ratio:.2f}x the time, over {launches} each"
    else:
        text = f"failed {failures(tried.changed)} of {len(tried.changed)}"
        if tried.unchanged:
            text += f", against {failures(tried.unchanged)} of {len(tried.unchanged)} unchanged"
    return f"{text}; {_cost(tried.cost)}" if tried.cost else text


def cause(explanation: Explanation) -> Diagnosis:
    """Return the best cause, with the cure that showed it among its evidence."""
    cure = explanation.shown_by
    if not cure:
        return explanation.cause
    evidence = f"{cure.change.label} cures it: {experiment(cure)}."
    return replace(explanation.cause, evidence=(*explanation.cause.evidence, evidence))


def pointer(explanation: Explanation) -> Pointer | None:
    """Say where the rest of the run points: at its bad nodes or GPUs, or else where the other stacks do."""
    if explanation.bad_nodes:
        return Pointer("node", " ".join(f"Node {name} {does}." for name, does in explanation.bad_nodes))
    if explanation.bad_gpus:
        return Pointer("host", " ".join(map(hardware.evidence, explanation.bad_gpus)))
    return explanation.pointer


def pairs(explanation: Explanation) -> str | None:
    """Say which pairs of GPUs or of nodes show a failure on their own."""
    kind = "node" if any(pair.hosts for pair in explanation.pairs) else "GPU"
    tested = set()
    failing = set()
    for pair in explanation.pairs:
        if pair.time_us:  # this pair was tested for speed, and not for a failure
            continue
        names = tuple(map(str, pair.hosts or pair.members))
        tested.add(names)
        if pair.outcome != Outcome.OK:
            failing.add(names)

    if not tested:
        return None
    if not failing:
        return f"None of {len(tested)} pairs of {kind}s shows it alone."
    if failing == tested:
        return f"All {len(tested)} pairs of {kind}s that were tested show it."
    named = ", ".join("+".join(names) for names in sorted(failing)[:MOST_PAIRS_NAMED])
    text = f"{len(failing)} of {len(tested)} pairs of {kind}s show it: {named}."
    in_every_pair = set.intersection(*map(set, failing))
    if len(failing) > 1 and in_every_pair:
        text += f" {phrases.capitalised(kind)} {in_every_pair.pop()} is in all of them."
    return text
