"""The experiments on a finding, and the tests of GPU pairs: the real ones on a virtual host."""

from stackproof.store import SettingChange
from support.virtual_host import Host, Stack, run

HANGS = ("init/rendezvous-file",)


def finding(candidate, only, gpus=2, budget_s=7200, **options):
    host = Host(3, gpus)
    judgement = run(host, Stack(), candidate, only=only, trials=8, experiment_budget=budget_s, **options)
    return judgement, judgement.stacks[1].explanation


def results(explanation):
    return [(each.change.label, each.result) for each in explanation.experiments]


def test_settings_are_tried_until_one_cures_a_hang_and_its_cost_is_measured():
    judgement, explanation = finding(Stack(hangs_in=HANGS, cured_by="NCCL_SHM_DISABLE"), HANGS)
    *others, cure = results(explanation)
    assert cure == ("NCCL_SHM_DISABLE=1", "verified")
    assert {result for _, result in others} == {"no cure"}
    assert len(explanation.remedy.costs) == 8
    assert judgement.stacks[1].verdict == "hangs"  # a cure changes no verdict


def test_the_users_settings_come_first_and_are_all_tried():
    tries = [SettingChange(env={name: "1"}) for name in ("MINE", "OTHER")]
    _, explanation = finding(Stack(hangs_in=HANGS, cured_by="MINE"), HANGS, tries=tries)
    assert results(explanation) == [("MINE=1", "verified"), ("OTHER=1", "no cure")]


def test_a_slowdown_is_cured_only_by_the_setting_that_ends_it():
    slow = Stack(slowdown={"bench/all_reduce": 1.5}, cured_by="MINE")
    tries = [SettingChange(env={name: "1"}) for name in ("OTHER", "MINE")]
    _, explanation = finding(slow, ["bench/all_reduce"], tries=tries)
    assert results(explanation) == [("OTHER=1", "no cure"), ("MINE=1", "verified")]
    assert 0.6 < explanation.remedy.time_ratio < 0.7


def test_pairs_of_gpus_find_the_one_that_is_in_every_hang():
    _, explanation = finding(Stack(hangs_in=HANGS, on_gpu="GPU-2"), HANGS, gpus=4)
    assert {pair.members for pair in explanation.pairs if pair.outcome == "hang"} == {(0, 2), (1, 2), (2, 3)}
    assert len(explanation.pairs) == 6


def test_experiments_end_with_their_budget_and_say_so():
    judgement, explanation = finding(Stack(hangs_in=HANGS, cured_by="NCCL_SHM_DISABLE"), HANGS, budget_s=20)
    assert explanation.remedy is None
    assert any("ran out of time" in note for note in judgement.run.notes)
