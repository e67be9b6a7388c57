"""How readings of memory are judged, confirmed and traced to a release."""

from pathlib import Path

import pytest

from stackproof.accelerators.nvidia import Gpu
from stackproof.bisection import probe
from stackproof.judge.memory import TOTAL
from stackproof.report import summarise
from stackproof.report.words import decision, reasons
from stackproof.store import Host as StoredHost
from stackproof.store import Trial
from stackproof_suites.harness.outcome import heaviest
from stackproof_suites.protocol import Per, Readings, Resource
from support.histories import MIB, judged
from support.virtual_host import Host, Stack, run

FOOTPRINT, LEAK = "memory/footprint", "memory/leak"


def trial(stack, check, readings):
    return Trial(stack=stack, check=check, outcome="ok", ranks=2, readings=[readings])


def footprints(stack, *mib, what="a communicator"):
    return [trial(stack, FOOTPRINT, Readings(what, Resource.GPU_MEMORY, Per.ONCE, [0, each * MIB])) for each in mib]


def leaks(stack, per_call, resource=Resource.HEAP):
    held = [100 * per_call * stretch for stretch in range(5)]
    return [trial(stack, LEAK, Readings("all_reduce", resource, Per.CALL, held, 100))] * 3


@pytest.mark.parametrize(
    ("held", "growth"),
    [
        ([0, 500, 1000, 1600], 5),
        ([0, 500, 900, 900], 0),  # a cache
        ([0, 0, 9000, 9000], 0),  # one jump
        ([900, 600, 300, 0], 0),
    ],
)
def test_only_growth_in_every_stretch_is_a_leak(held, growth):
    assert Readings("all_reduce", Resource.HEAP, Per.CALL, held, 100).growth == growth


def test_the_rank_that_grows_most_stands_for_all():
    ranks = [Readings("x", Resource.HEAP, Per.ONCE, [0, end], rank=rank) for rank, end in enumerate((1, 9, 2))]
    assert [each.rank for each in heaviest(ranks)] == [1]


@pytest.mark.parametrize(
    ("theirs", "ours", "verdict", "change"),
    [
        ([256] * 3, [384] * 3, "pass", "same"),  # just at the floor
        ([256] * 3, [386] * 3, "regresses", "worse"),
        ([1024] * 3, [256] * 3, "pass", "better"),
        ([256], [1024], "inconclusive", "inconclusive"),
        ([256] * 3, [1024, 256, 1024], "inconclusive", "inconclusive"),
        ([256] * 3, [1024, 256, 256], "pass", "same"),
        ([256] * 19 + [1024], [1024] * 19 + [256], "regresses", "worse"),
    ],
)
def test_a_footprint_counts_past_its_floor_and_in_enough_launches(theirs, ours, verdict, change):
    stack = judged(footprints("old", *theirs), footprints("new", *ours)).stacks[1]
    assert (stack.verdict, stack.checks[FOOTPRINT].change) == (verdict, change)


@pytest.mark.parametrize(
    ("theirs", "ours", "verdict"),
    [(0, 160, "regresses"), (0, 40, "pass"), (60000, 65000, "pass"), (60000, 90000, "regresses")],
)
def test_a_leak_counts_only_beyond_the_baselines(theirs, ours, verdict):
    assert [stack.verdict for stack in judged(leaks("old", theirs), leaks("new", ours)).stacks] == ["pass", verdict]


def steps(stack, **mib):
    readings = [Readings(what, Resource.GPU_MEMORY, Per.ONCE, [0, each * MIB]) for what, each in mib.items()]
    return [Trial(stack=stack, check=FOOTPRINT, outcome="ok", ranks=2, readings=readings)] * 3


@pytest.mark.parametrize(
    ("context", "communicator", "card_mib", "verdict"),
    [
        (300, 700, 16000, "pass"),  # memory has only moved
        (700, 500, 16000, "regresses"),  # no step is past the floor, but their sum is
        (700, 500, 80000, "pass"),
        (600, 900, 80000, "regresses"),
    ],
)
def test_the_total_decides_by_a_floor_that_grows_with_the_card(context, communicator, card_mib, verdict):
    host = StoredHost(gpus=[Gpu(0, "", "card", "580", card_mib, 0)])
    records = steps("old", context=600, communicator=400), steps("new", context=context, communicator=communicator)
    assert judged(*records, host=host).stacks[1].verdict == verdict


def test_with_no_figure_in_common_nothing_passes():
    stack = judged(footprints("old", 1, what="a context"), footprints("new", 1)).stacks[1]
    assert stack.verdict == "incomplete"


def test_a_finding_in_words_in_the_table_and_in_the_summary():
    records = footprints("old", 256, 256, 256), footprints("new", 1024, 1024, 1024), leaks("old", 0), leaks("new", 1)
    judgement = judged(*records, device="cuda")
    assert decision.sentence(judgement, judgement.stacks[1]) == (
        "Do not move to new: the GPU memory for all steps together is 1 GiB, against 256 MiB on the baseline, "
        "most of all for a communicator."
    )
    assert list(dict.fromkeys(use.what for use in summarise(judgement, Path()).memory if use.notable)) == [
        "a communicator",
        TOTAL,
    ]  # 1 byte is noise
    (row,) = (each for each in summarise(judgement, Path()).memory if each.change == "worse" and each.gates)
    assert (row.stack, row.amount, row.baseline_amount) == ("new", 1024 * MIB, 256 * MIB)


def test_a_rise_is_confirmed_on_just_the_stacks_that_it_concerns():
    judgement = run(Host(), Stack(), Stack(communicator_mib=1024), Stack(), only=[FOOTPRINT], trials=1)
    assert [stack.verdict for stack in judgement.stacks] == ["pass", "regresses", "pass"]
    assert [len(stack.checks[FOOTPRINT].trials) for stack in judgement.stacks] == [3, 3, 1]


def test_a_rise_that_the_budget_leaves_unconfirmed_names_the_command_that_settles_it():
    judgement = run(Host(), Stack(), Stack(communicator_mib=1024), only=[FOOTPRINT], budget=50)
    reason = judgement.stacks[1].reasons[0]
    assert (reason.verdict, "--only memory/footprint" in reason.settle) == ("inconclusive", True)
    assert reasons.text_of(reason).startswith("Memory looks worse")


@pytest.mark.parametrize(("mib", "answer"), [([1024] * 3, "bad"), ([256], "good"), ([1024], "skipped")])
def test_bisect_follows_the_figure_that_rose(mib, answer):
    good = footprints("old", 256, 256, 256)
    symptom = probe._symptom(*judged(good, footprints("new", 1024, 1024, 1024)).stacks)
    assert (symptom.kind, symptom.comparative) == ("takes more memory", True)
    assert probe._answer(symptom, judged(good, footprints("new", *mib)))[0] == answer
