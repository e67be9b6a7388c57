"""A candidate passes only where it has shown all that its baseline showed."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stackproof.config import Acceptance
from stackproof.report.summarise import summarise
from stackproof.report.words import reasons
from stackproof.store import Prepared, Skip, StackFacts, Trial, WorkloadEntry
from stackproof_suites.protocol import Curve, OutputFile, Per, Readings, Resource, Source, Steps, Training
from stackproof_suites.watch import step_log
from support.histories import MIB, bench, judged, trials

JOB = "workload/job"
FORMS = ["all_reduce", "all_reduce of bfloat16", "all_reduce with MAX"]


def showing(stack, check, shown, count=3):
    return [Trial(stack=stack, check=check, outcome="ok", ranks=2, shown=list(shown)) for _ in range(count)]


def footprints(stack, mib):
    readings = [Readings(what, Resource.HOST_MEMORY, Per.ONCE, [0, mib * MIB]) for what in ("a context", "a group")]
    return [Trial(stack=stack, check="memory/footprint", outcome="ok", ranks=2, readings=readings) for _ in range(3)]


def job(stack, step_s=0.1, level=1.0, text="same"):
    def launch(number):
        seconds = Curve([step_s * (1 + number / 1000)] * 39)
        training = Training(
            Steps(Source.OPTIMIZER, 40, 5.0, seconds),
            step_log.losses(Source.OPTIMIZER, [[level / step for step in range(1, 41)]]),
            gpu_bytes=100 * MIB,
            trained=True,
            torch=True,
            outputs=[OutputFile("out", text)],
        )
        return Trial(stack=stack, check=JOB, outcome="ok", ranks=1, round=number, training=training, shown=["a GPU"])

    return [launch(number) for number in range(10)]


def everything(stack, fault=None):
    made = [
        *showing(stack, "conform/all_reduce", FORMS[: -1 if fault == "lost" else None]),
        *showing(stack, "next-year/new-kind", ["a thing"]),
        *bench(stack, 1.5 if fault == "slow" else 1, sd=0.3 if fault == "noisy" else 0.005),
        *footprints(stack, 900 if fault == "heavy" else 100),
        *job(
            stack, 0.2 if fault == "slow job" else 0.1, 3 if fault == "drift" else 1, "x" if fault == "output" else "a"
        ),
        *trials(stack, "hazard/missing-rank", error=3),
    ]
    return [trial.model_copy(update={"shown": trial.shown or ["all_reduce"]}) for trial in made]


def outcome(candidate):
    judgement = judged(everything("old"), candidate, workloads={JOB: WorkloadEntry(command="job", outputs=["out"])})
    return judgement.stacks[1].verdict, judgement.exit_code


def without_training(**nothing):
    return lambda trial: trial.model_copy(update={"training": trial.training._replace(**nothing)})


REMOVALS = {
    "the trial": lambda trial: None,
    "what it showed": lambda trial: trial.model_copy(update={"shown": []}),
    "one thing that it showed": lambda trial: trial.model_copy(update={"shown": (trial.shown or [])[1:]}),
    "the record of that": lambda trial: trial.model_copy(update={"shown": None}),
    "its times": lambda trial: trial.model_copy(update={"samples": []}),
    "its large sizes": lambda trial: trial.model_copy(update={"samples": trial.samples[:2]}),
    "its readings": lambda trial: trial.model_copy(update={"readings": []}),
    "one reading": lambda trial: trial.model_copy(update={"readings": trial.readings[1:]}),
    "its steps": without_training(steps=None),
    "its losses": without_training(losses=None),
    "its GPU memory": without_training(gpu_bytes=None),
    "its outputs": without_training(outputs=[]),
}
CHECKS = list(dict.fromkeys(trial.check for trial in everything("new")))
FAULTS = (None, "noisy", "slow", "lost", "heavy", "slow job", "drift", "output")


def grade(verdict):
    """A finding and an incomplete run both fail the gate."""
    return {"pass": 2, "inconclusive": 1}.get(verdict, 0)


def test_the_whole_evidence_passes_and_each_fault_does_not():
    assert [grade(outcome(everything("new", fault))[0]) for fault in FAULTS] == [2, 1, 0, 0, 0, 0, 0, 0]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.sampled_from(FAULTS),
    st.lists(
        st.tuples(st.sampled_from(CHECKS), st.sampled_from(list(REMOVALS)), st.integers(0, 2)), min_size=1, max_size=3
    ),
)
def test_taking_evidence_away_from_a_candidate_never_improves_its_verdict(fault, removals):
    before = after = everything("new", fault)
    for check, name, spared in removals:
        # Whole launches go all together: with some of them left, a finding is rightly only a doubt.
        first = 0 if name == "the trial" else spared
        own = [trial for trial in after if trial.check == check]
        after = [trial for trial in after if trial.check != check] + own[:first]
        after += filter(None, map(REMOVALS[name], own[first:]))
    (verdict, code), (verdict_after, code_after) = outcome(before), outcome(after)
    assert grade(verdict_after) <= grade(verdict)
    assert code_after != 0 or code == 0
    # Of a hazard only the outcome is evidence.
    changed = [trial for trial in before if trial not in after and trial.outcome == "ok"]
    assert code_after != 0 or not changed


def said(*records, **options):
    judgement = judged(*records, **options)
    stack = judgement.stacks[1]
    return stack.verdict, judgement.exit_code, " ".join(map(reasons.text_of, stack.reasons))


def test_a_lost_type_or_reduction_regresses_and_a_gained_one_does_not():
    old, new = showing("old", "conform/all_reduce", FORMS), showing("new", "conform/all_reduce", FORMS[:1])
    assert said(old, new) == (
        "regresses",
        1,
        "conform/all_reduce runs without what it has on the baseline: all_reduce of bfloat16, all_reduce with MAX.",
    )
    assert said(old, new, stacks=("new", "old"))[:2] == ("pass", 0)


@pytest.mark.parametrize(("kind", "code"), [(None, 3), ("missing", 0)])
def test_a_check_that_only_the_baseline_can_run_is_incomplete_unless_accepted_as_missing(kind, code):
    both = [*trials("old", "conform/reduce", ok=1), *trials("new", "conform/reduce", ok=1)]
    skip = Skip(stack="new", check="team/ours", reason="our_kernels is not installed")
    rule = Acceptance(check="team/ours", kind=kind, reason="known")
    found = said(both, trials("old", "team/ours", ok=1), skip, accepted=[rule], started="2026-01-01")
    assert (found[:2], "our_kernels" in found[2]) == (("incomplete", code), True)


def test_a_benchmark_that_the_baseline_never_ran_has_no_figure_to_be_compared_with():
    both = [*trials("old", "conform/reduce", ok=1), *trials("new", "conform/reduce", ok=1)]
    other = [trial.model_copy(update={"check": "bench/all_gather"}) for trial in bench("new")]
    skip = Skip(stack="old", check="bench/all_gather", reason="no all_gather", cause="missing")
    assert said(both, other, skip)[:2] == ("incomplete", 3)


def test_a_lost_package_is_a_caveat_and_torchs_own_are_not():
    def built(stack, *packages):
        return StackFacts(stack=stack, prepared=Prepared(runtime="venv", target="python", packages=list(packages)))

    old = built("old", "torch==2.9.1", "nvidia-nccl-cu12==2.27.5", "Our_Kernels==1.0", "PyYAML==6")
    new = built("new", "torch==2.13.0", "nvidia-nccl-cu13==2.29.7", "pyyaml==6")
    summary = summarise(judged(old, new, bench("old"), bench("new")), Path("index.html"))
    assert summary.caveats == ["new lacks 1 package of the baseline's: our-kernels."]
